// What PyTorch wants run when a group fails, such as the Flight Recorder's dump.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <mutex>

#include "interpreter.h"

namespace ucc_rs {

class AbortHooks {
 public:
  void add(int64_t id, std::function<void()> hook) {
    const std::lock_guard lock(mutex_);
    hooks_[id].swap(hook);
  }

  void remove(int64_t id) {
    // Destroyed after the unlock, because that may take the GIL.
    Hooks::node_type removed;
    const std::lock_guard lock(mutex_);
    removed = hooks_.extract(id);
  }

  // Every thread that is about to raise runs the hooks, so that none ends the process in the middle
  // of a dump. PyTorch requires hooks to bear that.
  void run() {
    const WithoutGil released;
    std::unique_lock lock(mutex_);
    const Hooks hooks = hooks_;
    lock.unlock();
    for (const auto& [id, hook] : hooks) {
      try {
        hook();
      } catch (const std::exception& error) {
        std::fprintf(stderr, "ucc_rs: an abort hook failed: %s\n", error.what());
      }
    }
  }

 private:
  using Hooks = std::map<int64_t, std::function<void()>>;

  std::mutex mutex_;
  Hooks hooks_;
};

}  // namespace ucc_rs
