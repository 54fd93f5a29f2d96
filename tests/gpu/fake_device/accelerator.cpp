// The fake GPU as PyTorch's PrivateUse1 device: streams, events and allocators that behave as
// CUDA's do. It includes its other parts, because PyTorch's headers take long to parse.
#include <ATen/ATen.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "allocators.h"
#include "kernels.h"

namespace fake {
namespace {

c10::Stream to_torch(const Stream& stream) {
  return c10::Stream(c10::Stream::UNSAFE, to_torch(stream.device), stream.id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static EventPtr& event(void* handle) { return *static_cast<EventPtr*>(handle); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return Device::count(); }
  c10::Device getDevice() const override { return to_torch(*Device::current()); }
  c10::Device exchangeDevice(c10::Device next) const override {
    const c10::Device before = getDevice();
    if (next != before) {
      setDevice(next);
    }
    return before;
  }
  void setDevice(c10::Device next) const override {
    uncheckedSetDevice(next);
    Device::current()->create_context();
  }
  // Guards restore the device through this, for which PyTorch makes no context.
  void uncheckedSetDevice(c10::Device next) const noexcept override {
    Device::current() = &from_torch(next);
  }

  c10::Stream getStream(c10::Device device) const override {
    return to_torch(*from_torch(device).current_stream());
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return to_torch(from_torch(device).stream(0));
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_high_priority) const override {
    return to_torch(from_torch(device).next_pool_stream(is_high_priority));
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    Stream& stream = from_torch(next);
    return to_torch(*std::exchange(stream.device.current_stream(), &stream));
  }
  void* getStreamNativeHandle(c10::Stream on) const override { return &from_torch(on); }
  void synchronizeStream(const c10::Stream& on) const override { from_torch(on).synchronize(); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    from_torch(c10::Device(kType, index)).synchronize();
  }

  void record(void** handle, const c10::Stream& on, c10::DeviceIndex index,
              c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == on.device_index(), "the event is another device's");
    EventPtr recorded = from_torch(on).record();
    if (*handle == nullptr) {
      *handle = new EventPtr;
    }
    event(*handle) = std::move(recorded);
  }
  // Only ucc_rs creates streams, or asks the pool for a high priority through PyTorch.
  void block(void* handle, const c10::Stream& on) const override {
    const bool is_ours = on.id() >= Stream::kFirstHighPriority;
    if (handle != nullptr && sabotage != (is_ours ? kOurStreamsNeverWait : kUserStreamsNeverWait)) {
      from_torch(on).wait(event(handle));
    }
  }
  // PyTorch sets no device for these two, so CUDA makes a context on the thread's current one.
  bool queryEvent(void* handle) const override {
    if (handle == nullptr) {
      return true;
    }
    Device::current()->create_context();
    return event(handle)->query();
  }
  void synchronizeEvent(void* handle) const override {
    if (handle != nullptr) {
      Device::current()->create_context();
      event(handle)->synchronize();
    }
  }
  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override {
    delete static_cast<EventPtr*>(handle);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& on) const override {
    DeviceAllocator::get().recordStream(data, on);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return Device::get(index).has_context();
  }
  c10::DeviceIndex deviceCount() const override { return Device::count(); }
  c10::DeviceIndex getCurrentDevice() const override { return Device::current()->index; }
  at::Device getDeviceFromPtr(void* data) const override {
    const auto range = find_range(data);
    TORCH_CHECK(range, "the pointer is not registered with any fake device");
    return to_torch(Device::get(range->context));
  }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = DeviceAllocator::get().allocate(bytes);
    if (const size_t kept = std::min(bytes, storage.nbytes())) {
      launch_copy(current_stream(), data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

[[maybe_unused]] const bool is_registered = [] {
  c10::SetAllocator(kType, &DeviceAllocator::get());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace
}  // namespace fake

extern "C" void fake_sabotage(int kind) {
  fake::sabotage = kind;
}
