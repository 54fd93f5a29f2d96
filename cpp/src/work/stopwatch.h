// Times a group's calls, for Work::getDuration.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>

namespace ucc_rs {

// Follows the name of a call.
constexpr const char* kNotTimed =
    " was not timed. Call _enable_collectives_timing() on its group before the call.";

class Stopwatch {
 public:
  using Clock = std::chrono::steady_clock;
  // When the latest of a group's collectives ended, and so when the next one's turn came.
  using LastEnd = std::shared_ptr<std::atomic<Clock::time_point>>;

  // `last_end` is null for a message, which waits for no turn.
  explicit Stopwatch(LastEnd last_end) : last_end_(std::move(last_end)) {}

  void stop() {
    const Clock::time_point now = Clock::now();
    duration_ = now - (last_end_ ? std::max(posted_, last_end_->exchange(now)) : posted_);
  }

  float milliseconds() const { return duration_.count(); }

 private:
  const LastEnd last_end_;
  const Clock::time_point posted_ = Clock::now();
  std::chrono::duration<float, std::milli> duration_{};
};

}  // namespace ucc_rs
