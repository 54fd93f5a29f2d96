// Threads for what may take the GIL or block: completing futures and releasing tensors.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

namespace ucc_rs::pool {

// Neither of these blocks, runs or destroys its argument on the calling thread, so both are safe
// under an engine lock. Jobs start in order. The pool grows only if the last to start is blocked,
// so a job may wait for a later one.
void submit(std::function<void()> job);
void release(std::shared_ptr<void> object);

bool has_this_thread();

// Says that the calling thread is about to wait. The pool would find that out by itself, but later.
void note_blocked();

// Ends every thread once the queue is empty, and waits at most `limit` for that. The caller must
// not hold the GIL.
void join_threads(std::chrono::milliseconds limit);

// Joins the threads for good. Later jobs are never run, as the interpreter is going away.
void stop(std::chrono::milliseconds limit);

}  // namespace ucc_rs::pool
