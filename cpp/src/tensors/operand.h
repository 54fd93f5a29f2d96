// One tensor of a call, presented to the engine as dense bytes.
#pragma once

#include <ATen/core/Tensor.h>
#include <bridge.h>

#include <memory>
#include <optional>

#include "base/refusal.h"

namespace ucc_rs {

enum class Access { kRead, kWrite };

// A snapshot of where a tensor's elements are. It holds no reference to the tensor, so it can be
// used without the GIL, and the plan must keep the memory alive.
class Operand {
 public:
  struct Layout {
    at::DimVector sizes;
    at::DimVector strides;
    bool conjugated;
    bool negated;
  };

  // Refuses a tensor that is not ordinary memory of the CPU or of an accelerator.
  Operand(const at::Tensor& tensor, Argument argument, Access access);

  Argument argument() const { return argument_; }
  at::ScalarType type() const { return type_; }
  c10::Device device() const { return device_; }
  int64_t numel() const { return numel_; }

  // The range of addresses that the user's elements lie in.
  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data_); }
  uintptr_t end() const { return begin() + extent_; }

  // Null if the memory already holds the elements densely and in logical order.
  const Layout* layout() const { return layout_.get(); }

  // Whether the engine works on a dense copy instead of the user's memory.
  bool staged() const { return staged_; }
  void stage() { staged_ = true; }
  void stage_as(at::ScalarType type);

  // The elements of the copy, and about as many as could be copied while it is set up.
  int64_t staging_cost() const { return staged_ ? numel_ + 4096 : 0; }

  // These do nothing unless the operand is staged. On an accelerator they use the current stream.
  void allocate();
  void copy_in(const std::optional<at::Scalar>& factor = std::nullopt);
  void copy_out();
  void share_copy_of(const Operand& input) { copy_ = input.copy_; }
  void drop_copy() { copy_.reset(); }

  // `count` elements from `first` on, in the copy if there is one.
  bridge::Span span(int64_t first, int64_t count) const;
  bridge::Span span() const { return span(0, numel_); }

  // A tensor over the user's memory that shares nothing else with theirs.
  at::Tensor alias(at::ScalarType type) const;

 private:
  // The user's elements and the copy's, with equal shapes.
  std::pair<at::Tensor, at::Tensor> both() const;

  uint8_t* data_ = nullptr;
  int64_t numel_ = 0;
  size_t extent_ = 0;
  std::unique_ptr<Layout> layout_;
  at::Tensor copy_;
  Argument argument_;
  c10::Device device_ = at::kCPU;
  at::ScalarType type_{};
  at::ScalarType copy_type_{};
  bool staged_ = false;
};

}  // namespace ucc_rs
