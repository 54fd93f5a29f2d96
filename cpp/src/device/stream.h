// Our streams on an accelerator. They use only what PyTorch offers for every vendor.
#pragma once

#include <ATen/core/Tensor.h>
#include <bridge.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/intrusive_ptr.h>

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "base/plain_aten.h"

namespace ucc_rs {

// A stream on which the engine queues work. Nothing here waits for the device or takes the GIL.
class Queue final : public c10::intrusive_ptr_target {
 public:
  explicit Queue(c10::Device device);
  ~Queue() override;

  c10::Stream stream() const { return stream_; }
  c10::Device device() const { return stream_.device(); }

  // Encloses every use of an event. Without it, PyTorch 2.11 would go back to the thread's own GPU
  // afterwards, and so make a context on GPU 0 for our threads.
  c10::DeviceGuard enter_device() const { return c10::DeviceGuard(device()); }
  void discard(c10::Event event) const noexcept;

  // Bytes that may be dropped while this stream still has work for them.
  at::Tensor allocate(size_t bytes, bool is_pinned) const;
  void copy(bridge::Span to, bool to_device, bridge::Span from, bool from_device) const;
  void reduce(bridge::Span output, c10::ArrayRef<bridge::Span> inputs, bridge::DType dtype,
              bridge::ReduceOp op) const;

  // Numbers the point behind all that is queued.
  uint64_t mark();
  bool has_passed(uint64_t mark);

 private:
  void retire_marks();

  const c10::Stream stream_;
  std::mutex mutex_;
  uint64_t passed_ = 0;
  // The marks after `passed_`, oldest first.
  std::deque<c10::Event> marks_;
};

using QueuePtr = c10::intrusive_ptr<Queue>;

// One group's queues. Sends and receives have their own, so that they overlap everything else.
class Queues {
 public:
  enum class Use { kCollectives, kSends, kReceives };

  QueuePtr get(c10::Device device, Use use);
  std::optional<c10::Device> last_device();

 private:
  std::mutex mutex_;
  std::map<std::tuple<c10::DeviceType, c10::DeviceIndex, Use>, QueuePtr> queues_;
  std::optional<c10::Device> last_device_;
};

// A tensor over memory that something else keeps alive.
at::Tensor view_of(void* data, at::IntArrayRef sizes, at::OptionalIntArrayRef strides,
                   at::ScalarType type, c10::Device device);

}  // namespace ucc_rs
