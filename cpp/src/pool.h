// Threads for what may take the GIL or block: completing futures and releasing tensors.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

namespace ucc_rs::pool {

// Neither of these blocks, runs or destroys its argument on the calling thread, so both are safe
// under an engine lock. A job never waits for another job to end: the pool grows instead.
void submit(std::function<void()> job);
void release(std::shared_ptr<void> object);

// Ends every thread once the queue is empty, and waits at most `limit` for that. The caller must
// not hold the GIL.
void retire(std::chrono::milliseconds limit);

// Retires the pool for good. Later jobs are never run, as the interpreter is going away.
void stop(std::chrono::milliseconds limit);

}  // namespace ucc_rs::pool
