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
#include <set>

#include "base/plain_aten.h"
#include "device/own_stream.h"

namespace ucc_rs {

// Device or pinned memory that Rust owns until it calls free().
class StreamMemory {
 public:
  explicit StreamMemory(at::Tensor bytes) : bytes_(std::move(bytes)) {}

  uint8_t* data() const { return static_cast<uint8_t*>(bytes_.data_ptr()); }
  void free() { delete this; }

 private:
  const at::Tensor bytes_;
};

// A device or a stream made current, and the capture mode that our calls need.
template <typename Guard>
class Entered {
 public:
  template <typename Target>
  Entered(Target target, bool is_nvidia) : relaxed_(is_nvidia), guard_(target) {}

 private:
  RelaxedCapture relaxed_;
  Guard guard_;
};

using EnteredStream = Entered<c10::StreamGuard>;

// A stream on which the engine queues work. Nothing here waits for the device or takes the GIL.
class DeviceStream final : public c10::intrusive_ptr_target {
 public:
  explicit DeviceStream(c10::Device device) : stream_(device), future_stream_(device) {}
  ~DeviceStream() override;

  c10::Stream stream() const { return stream_.get(); }
  bool is_nvidia() const { return stream_.is_nvidia(); }
  c10::Device device() const { return stream().device(); }
  rust::String device_name() const { return device().str(); }
  size_t native_handle() const { return reinterpret_cast<size_t>(stream().native_handle()); }

  // Rust counts its references with these.
  void retain() { c10::raw::intrusive_ptr::incref(this); }
  void release() { c10::raw::intrusive_ptr::decref(this); }

  // Must be held around every use of an event. Without it, PyTorch 2.11 would go back to the
  // thread's own GPU afterwards, and so make a context on GPU 0 for our threads.
  Entered<c10::DeviceGuard> enter_device() const { return {device(), is_nvidia()}; }
  // While the result lives, ATen queues on this stream.
  EnteredStream enter() const { return {stream(), is_nvidia()}; }
  void destroy_event(c10::Event event) const noexcept;

  // The memory may be freed while this stream still has work for it.
  StreamMemory* allocate(size_t bytes, bool is_pinned) const;
  void empty_cache() const;
  void copy(bridge::Span to, bool to_device, bridge::Span from, bool from_device) const;
  // In reduce.cpp. The first span is the output, which may also be one of the inputs after it.
  void reduce(const bridge::Span* spans, size_t len, bridge::DType dtype,
              bridge::ReduceOp op) const;
  // Also in reduce.cpp. Has the kernels of such a reduction loaded, and its temporaries cached, by
  // this thread. Either would otherwise hold up a thread of ours, and all who launch beside it.
  void warm_up_reduce(size_t bytes, int ranks, bridge::DType dtype, bridge::ReduceOp op);

  // True the first time that it is asked about `key`.
  bool is_first(std::vector<int64_t> key);

  // A second stream, on which a future can follow one call and not those after it.
  c10::Stream future_stream() const { return future_stream_.get(); }

  // Events are numbered from 1. is_complete() tells whether the device has reached one.
  uint64_t record_event();
  bool is_complete(uint64_t event);

 private:
  void drop_completed_events();

  // Making one allocates, so both are made by the thread that posts the first call.
  const OwnStream stream_, future_stream_;
  std::mutex mutex_;
  std::set<std::vector<int64_t>> seen_;
  uint64_t completed_ = 0;
  // The events after `completed_`, oldest first.
  std::deque<c10::Event> events_;
};

using DeviceStreamPtr = c10::intrusive_ptr<DeviceStream>;

// One group's streams. Sends and receives have their own, so that they overlap everything else.
class GroupStreams {
 public:
  enum class Use { kCollectives, kSends, kReceives };

  DeviceStreamPtr get(c10::Device device, Use use);
  std::optional<c10::Device> last_device();

 private:
  std::mutex mutex_;
  std::map<std::tuple<c10::DeviceType, c10::DeviceIndex, Use>, DeviceStreamPtr> streams_;
  std::optional<c10::Device> last_device_;
};

// Tensors over memory that something else keeps alive.
at::Tensor elements_of(bridge::Span span, at::ScalarType type, c10::Device device);
at::Tensor view_of(void* data, at::IntArrayRef sizes, at::OptionalIntArrayRef strides,
                   at::ScalarType type, c10::Device device);

}  // namespace ucc_rs
