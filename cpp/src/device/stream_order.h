// Places one call on an accelerator between the user's streams, as NCCL's backend does.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "device/stream.h"

namespace ucc_rs {

// Our stream waits for an event only once the call's turn has come, so it waits only for work that
// was queued before. That is what keeps streams from deadlocking.
class StreamOrder {
 public:
  using Storages = std::vector<c10::ivalue::Future::WeakStorage>;

  // Notes where the current stream is, and keeps the allocator from reusing the tensors' memory
  // before our stream is done with it. Refuses a stream that is being captured.
  StreamOrder(QueuePtr queue, at::TensorList inputs, at::TensorList outputs);
  ~StreamOrder();

  const QueuePtr& queue() const { return queue_; }
  const Storages& storages() const { return storages_; }

  // These two enclose all that is queued for the call. begin() may be repeated.
  void begin();
  void end();

  // These two follow end().
  bool is_done() const;
  void hold_current_stream() const;

 private:
  const QueuePtr queue_;
  Storages storages_;
  c10::Event ready_;
  c10::Event done_;
  bool has_begun_ = false;
};

// The device that a barrier names, if this process has started to use it.
std::optional<c10::Device> named_device(const c10d::BarrierOptions& opts);

}  // namespace ucc_rs
