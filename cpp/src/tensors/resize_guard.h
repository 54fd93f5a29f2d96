// Keeps the storages of a pending call from being resized.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

namespace ucc_rs {

// A call knows its tensors by their addresses, and resizing a storage frees its memory at once. No
// later check could make that safe: the allocator may give the same address back, and a receive
// would already have written into whatever is there. So the resize itself is made to raise.
//
// It holds no reference, and so never takes the GIL. The plan keeps the storages alive.
class ResizeGuard {
 public:
  ResizeGuard() = default;
  ResizeGuard(const ResizeGuard&) = delete;
  ResizeGuard& operator=(const ResizeGuard&) = delete;
  ~ResizeGuard() { release(); }

  void hold(at::TensorList tensors);

  // False if a storage has been given other memory all the same, as share_memory_() does.
  bool release() noexcept;

 private:
  struct Held {
    c10::StorageImpl* storage;
    const void* data;
  };

  c10::SmallVector<Held, 2> held_;
};

}  // namespace ucc_rs
