// Makes a forming group's store calls in a way that can be given up.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace ucc_rs {

// A TCPStore call never returns while the store's host is stopped, and no signal ends it. So the
// calls run on a thread of their own, which is left behind if it is stuck. It owns all it uses.
class StoreCaller {
 public:
  using Request = std::function<void(c10d::Store&)>;

  // `timeout` counts from now, for all calls together.
  StoreCaller(c10::intrusive_ptr<c10d::Store> store, std::chrono::milliseconds timeout);
  ~StoreCaller();
  StoreCaller(const StoreCaller&) = delete;
  StoreCaller& operator=(const StoreCaller&) = delete;

  // Throws what the store throws, or if it is silent. `request` may outlive this call.
  void call(Request request);

  // Runs Python's signal handlers, and tells whether one has raised, now or before.
  bool is_interrupted() noexcept;
  // What that handler raised, to be thrown once Rust has returned.
  std::exception_ptr interruption() const { return interruption_; }

 private:
  struct Desk;

  const std::shared_ptr<Desk> desk_;
  const std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  const std::chrono::milliseconds timeout_;
  std::thread thread_;
  std::exception_ptr interruption_ = nullptr;
  bool is_stuck_ = false;
};

}  // namespace ucc_rs
