// Part of runtime.cpp. One hardware queue, which runs the entries of its streams in turn.
#pragma once

#include <sys/prctl.h>

#include <csignal>
#include <deque>
#include <thread>

#include "runtime.h"

namespace fake {

// It keeps a clock of its own. An entry starts when the last one was due to end, not when this
// thread woke up, so a run of timed entries oversleeps only once.
class Queue {
 public:
  struct Entry {
    std::function<Clock::time_point(Clock::time_point)> run;
    bool takes_room;
    Clock::time_point queued = Clock::now();
  };

  Queue() { std::thread(&Queue::run, this).detach(); }

  void push(Entry entry) {
    std::unique_lock lock(mutex_);
    if (entry.takes_room) {
      finished_one_.wait(lock, [&] { return room_ > 0; });
      --room_;
    }
    entries_.push_back(std::move(entry));
    ++pushed_;
    pushed_one_.notify_one();
  }

  // Waits for the entries that are there now.
  void drain() {
    std::unique_lock lock(mutex_);
    finished_one_.wait(lock, [&, last = pushed_] { return finished_ >= last; });
  }

 private:
  // How long an idle queue takes to start, so that the host is always ahead of it.
  static constexpr std::chrono::microseconds kLateness{200};

  void run() {
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    prctl(PR_SET_TIMERSLACK, 1);  // The default lets each sleep run 50 microseconds over.
    Clock::time_point clock;
    std::unique_lock lock(mutex_);
    for (;;) {
      const bool was_idle = entries_.empty();
      pushed_one_.wait(lock, [&] { return !entries_.empty(); });
      Entry entry = std::move(entries_.front());
      entries_.pop_front();
      lock.unlock();
      if (was_idle) {
        std::this_thread::sleep_for(kLateness);
      }
      clock = std::exchange(entry.run, nullptr)(std::max(clock, entry.queued));
      lock.lock();
      room_ += entry.takes_room;
      ++finished_;
      finished_one_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable pushed_one_, finished_one_;
  std::deque<Entry> entries_;
  uint64_t pushed_ = 0, finished_ = 0;
  int room_ = 1024;
};

}  // namespace fake
