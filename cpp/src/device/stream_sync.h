// Orders one call's work on our stream with the user's streams, by events, as NCCL's backend does.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "device/stream.h"

namespace ucc_rs {

// Our stream waits for the user's event only when the call starts, not when it is posted. So it
// never holds an earlier call's work behind a later call's event, which could deadlock.
class StreamSync {
 public:
  using Storages = std::vector<c10::ivalue::Future::WeakStorage>;

  // Records an event on the current stream, and keeps the allocator from reusing the tensors'
  // memory before our stream is done with it. Refuses a stream that is being captured.
  StreamSync(DeviceStreamPtr stream, at::TensorList inputs, at::TensorList outputs);
  ~StreamSync();

  DeviceStream* device_stream() const { return stream_.get(); }
  c10::Stream stream() const { return stream_->stream(); }
  const Storages& storages() const { return storages_; }

  // All of the call's work is queued between these two. begin() may be repeated.
  void begin();
  void end();

  // Valid only after end().
  bool is_done() const;
  void block_current_stream() const;
  // Makes a stream current that has this call's result, and does not wait for later calls.
  EnteredStream enter_after_end() const;

 private:
  const DeviceStreamPtr stream_;
  Storages storages_;
  c10::Event ready_;
  c10::Event done_;
  bool has_begun_ = false;
};

// The device that a barrier names, if this process has started to use it.
std::optional<c10::Device> named_device(const c10d::BarrierOptions& opts);

}  // namespace ucc_rs
