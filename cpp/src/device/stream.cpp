#include "device/stream.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>

namespace ucc_rs {

at::Tensor elements_of(bridge::Span span, at::ScalarType type, c10::Device device) {
  const auto count = static_cast<int64_t>(span.bytes / c10::elementSize(type));
  return view_of(span.data, {count}, std::nullopt, type, device);
}

at::Tensor view_of(void* data, at::IntArrayRef sizes, at::OptionalIntArrayRef strides,
                   at::ScalarType type, c10::Device device) {
  return at::for_blob(data, sizes)
      .strides(strides)
      .options(at::TensorOptions(type).device(device))
      .target_device(device)
      .make_tensor();
}

DeviceStream::~DeviceStream() {
  for (c10::Event& event : events_) {
    destroy_event(std::move(event));
  }
}

void DeviceStream::destroy_event(c10::Event event) const noexcept {
  try {
    const auto guard = enter_device();
    const c10::Event destroyed = std::move(event);
  } catch (const std::exception&) {
    // The runtime is shutting down, and takes its events with it.
  }
}

StreamMemory* DeviceStream::allocate(size_t bytes, bool is_pinned) const {
  const PlainAten plain;
  const auto guard = enter();
  const at::TensorOptions on_host(at::kByte), on_device = on_host.device(device());
  at::Tensor memory =
      at::empty({static_cast<int64_t>(bytes)}, is_pinned ? on_host.pinned_memory(true) : on_device);
  if (is_pinned) {
    // A copy is the only way to tell the pinned allocator that a stream uses a block.
    at::empty({1}, on_device).copy_(memory.narrow(0, 0, 1), /*non_blocking=*/true);
  }
  return new StreamMemory(std::move(memory));
}

void DeviceStream::empty_cache() const {
  const auto guard = enter_device();
  if (auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device().type()))) {
    allocator->emptyCache();
  }
}

bool DeviceStream::is_first(std::vector<int64_t> key) {
  const std::lock_guard lock(mutex_);
  return seen_.insert(std::move(key)).second;
}

void DeviceStream::copy(bridge::Span to, bool to_device, bridge::Span from,
                        bool from_device) const {
  const PlainAten plain;
  const auto guard = enter();
  elements_of(to, at::kByte, to_device ? device() : at::kCPU)
      .copy_(elements_of(from, at::kByte, from_device ? device() : at::kCPU),
             /*non_blocking=*/true);
}

uint64_t DeviceStream::record_event() {
  const std::lock_guard lock(mutex_);
  const auto guard = enter_device();
  drop_completed_events();
  c10::Event event(device().type());
  event.record(stream());
  events_.push_back(std::move(event));
  return completed_ + events_.size();
}

bool DeviceStream::is_complete(uint64_t event) {
  const std::lock_guard lock(mutex_);
  if (event > completed_) {
    const auto guard = enter_device();
    drop_completed_events();
  }
  return event <= completed_;
}

void DeviceStream::drop_completed_events() {
  for (; !events_.empty() && events_.front().query(); ++completed_) {
    events_.pop_front();
  }
}

DeviceStreamPtr GroupStreams::get(c10::Device device, Use use) {
  const std::lock_guard lock(mutex_);
  DeviceStreamPtr& stream = streams_[{device.type(), device.index(), use}];
  if (!stream) {
    stream = c10::make_intrusive<DeviceStream>(device);
  }
  last_device_ = device;
  return stream;
}

std::optional<c10::Device> GroupStreams::last_device() {
  const std::lock_guard lock(mutex_);
  return last_device_;
}

}  // namespace ucc_rs
