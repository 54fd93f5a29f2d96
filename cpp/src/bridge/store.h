// PyTorch's store for the bootstrap, with calls that a timeout or Ctrl-C can end.
#pragma once

#include <bridge.h>

#include <chrono>
#include <exception>
#include <functional>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/interpreter.h"

namespace ucc_rs {

// A TCPStore call never returns while the store's host is stopped, and no signal ends it. So each
// call runs on a thread of its own, which owns all that it uses and is detached if stuck.
class InterruptibleStore {
 public:
  // `timeout` counts from now, for all calls together.
  InterruptibleStore(c10::intrusive_ptr<c10d::Store> store, std::chrono::milliseconds timeout)
      : store_(std::move(store)), timeout_(timeout) {}

  // These throw what the store throws, or if it does not reply. get() is false if `key` is unset.
  void write(const rust::String& key, const rust::Vec<uint8_t>& value, bool appends);
  bool get(const rust::String& key, rust::Vec<uint8_t>& value);

  bool is_interrupted() noexcept { return interruption_.check(); }
  const std::exception_ptr& interruption() const { return interruption_.raised(); }

 private:
  // `request` may outlive this call.
  void call(std::function<void(c10d::Store&)> request);

  const c10::intrusive_ptr<c10d::Store> store_;
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  const std::chrono::milliseconds timeout_;
  Interruption interruption_;
  bool is_stuck_ = false;
};

}  // namespace ucc_rs
