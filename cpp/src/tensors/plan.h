// What a call does, and the memory that it does it in.
#pragma once

#include <ATen/core/Tensor.h>
#include <bridge.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>

#include "device/stream_sync.h"

namespace ucc_rs {

// A plan is built on the posting thread and destroyed outside the engine. In between, the engine
// calls its methods under a lock or on a thread of its own, where nothing may take the GIL.
// Dropping a reference to a user's tensor or storage can take it, so next_step(), start() and
// finish() must not.
class Plan {
 public:
  virtual ~Plan() = default;

  // The arrays that the step points to stay valid until this is called again.
  virtual bridge::Step next_step() = 0;

  // The call's only step, if that works on the user's memory on the CPU and leaves nothing to
  // finish. Asking does not count as next_step().
  virtual std::optional<bridge::Step> direct_step() { return std::nullopt; }

  // Stages a message on an accelerator, or a long strided send.
  virtual void start() {}

  // All data has arrived: leaves the results in the user's tensors.
  virtual void finish() = 0;

  // Whether the method that the engine calls next is too slow to run under its lock. On an
  // accelerator none is, since they only queue work.
  bool has_long_work() const { return device_.is_cpu() && next_cost() > kLongWork; }

  // What the profiler shows.
  at::TensorList inputs() const { return inputs_; }

  at::TensorList results() const { return results_; }

  // The value of the call's future: its results, or those chunks of the only one.
  std::vector<at::Tensor> value() const {
    return value_chunks_ == 0 ? results().vec() : results_.front().detach().chunk(value_chunks_);
  }
  void chunk_value(int64_t chunks) { value_chunks_ = chunks; }

  c10::Device device() const { return device_; }

  // Null unless the call is on an accelerator.
  StreamSync* stream_sync() const { return stream_sync_.get(); }
  void run_on(DeviceStreamPtr stream) {
    stream_sync_ = std::make_unique<StreamSync>(std::move(stream), inputs_, results_);
  }

 protected:
  // While the result lives, ATen queues on the call's stream, after the user's earlier work.
  std::unique_ptr<EnteredStream> enter_stream() const {
    if (!stream_sync_) {
      return nullptr;
    }
    stream_sync_->begin();
    return std::make_unique<EnteredStream>(stream_sync_->stream(),
                                           stream_sync_->device_stream()->is_nvidia());
  }

  // The cost of the method that the engine calls next, in elements of a strided copy.
  virtual int64_t next_cost() const = 0;

  c10::Device device_ = at::kCPU;
  c10::SmallVector<at::Tensor, 1> inputs_;
  c10::SmallVector<at::Tensor, 1> results_;

 private:
  // A millisecond or two. Handing the work to another thread costs a tenth of that.
  static constexpr int64_t kLongWork = 1 << 18;

  std::unique_ptr<StreamSync> stream_sync_;
  int64_t value_chunks_ = 0;
};

}  // namespace ucc_rs
