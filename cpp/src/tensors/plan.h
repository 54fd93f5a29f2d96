// What a call does, and the memory that it does it in.
#pragma once

#include <ATen/core/Tensor.h>
#include <bridge.h>
#include <c10/util/SmallVector.h>

#include <memory>

#include "device/stream_order.h"

namespace ucc_rs {

// A plan is built on the posting thread and destroyed outside the engine. In between, the engine
// calls next_step() and finish() under its lock or on its staging thread, where nothing may take
// the GIL. Dropping a reference to a user's tensor or storage can take it, so those two never do.
class Plan {
 public:
  using Tensors = c10::SmallVector<at::Tensor, 1>;

  virtual ~Plan() = default;

  // The spans that the step points to stay valid until the next call.
  virtual bridge::Step next_step() = 0;

  // A message on an accelerator has been matched, or a send that has long work is to be staged.
  virtual void start() {}

  // All data has arrived: leaves the results in the user's tensors.
  virtual void finish() = 0;

  // Whether what is due next is too slow to run under the engine's lock.
  // On an accelerator it only queues work.
  bool has_long_work() const { return device_.is_cpu() && next_cost() > kLongWork; }

  // What the profiler shows.
  const Tensors& inputs() const { return inputs_; }

  // The value of the call's future.
  const Tensors& results() const { return results_; }

  c10::Device device() const { return device_; }

  // Null unless the call is on an accelerator.
  StreamOrder* order() const { return order_.get(); }
  void place_on(QueuePtr queue) {
    order_ = std::make_unique<StreamOrder>(std::move(queue), inputs_, results_);
  }

  // While the result lives, what ATen does for this call follows the user's earlier work.
  std::unique_ptr<c10::StreamGuard> enter_queue() const {
    if (!order_) {
      return nullptr;
    }
    order_->begin();
    return std::make_unique<c10::StreamGuard>(order_->queue()->stream());
  }

 protected:
  // About what that costs, in elements of a strided copy.
  virtual int64_t next_cost() const = 0;

  c10::Device device_ = at::kCPU;
  Tensors inputs_;
  Tensors results_;

 private:
  // A millisecond or two. Handing the work to another thread costs a tenth of that.
  static constexpr int64_t kLongWork = 1 << 18;

  std::unique_ptr<StreamOrder> order_;
};

}  // namespace ucc_rs
