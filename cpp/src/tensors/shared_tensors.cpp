#include "tensors/shared_tensors.h"

#include <ATen/EmptyTensor.h>
#include <bridge.h>
#include <c10/core/CPUAllocator.h>

namespace ucc_rs {
namespace {

class SharedAllocator final : public c10::Allocator {
 public:
  explicit SharedAllocator(Lifetime lifetime) : lifetime_(lifetime) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bridge::allocate_shared(bytes, lifetime_ == Lifetime::kTransient);
    if (data == nullptr) {
      return c10::GetCPUAllocator()->allocate(bytes);
    }
    c10::profiledCPUMemoryReporter().New(data, bytes);
    // Copy-on-write storage needs the data to be its own context.
    return {data, data, &release, at::kCPU};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    bridge::free_shared(static_cast<uint8_t*>(data));
  }

  const Lifetime lifetime_;
};

}  // namespace

at::Tensor shared_empty(at::IntArrayRef sizes, at::ScalarType type, Lifetime lifetime) {
  // Never destroyed, since a storage keeps its allocator for resizing.
  static auto* const lasting = new SharedAllocator(Lifetime::kLasting);
  static auto* const transient = new SharedAllocator(Lifetime::kTransient);
  return at::detail::empty_generic(sizes, lifetime == Lifetime::kLasting ? lasting : transient,
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), type, std::nullopt);
}

}  // namespace ucc_rs
