// One tensor of a call, presented to the engine as dense bytes.
#pragma once

#include <ATen/core/Tensor.h>
#include <bridge.h>

#include <memory>
#include <optional>

#include "base/refusal.h"

namespace ucc_rs {

class DeviceStream;

enum class Access { kRead, kWrite };

// A snapshot of where a tensor's elements are. It holds no reference to the tensor, so it can be
// used without the GIL, and the plan must keep the memory alive.
class Operand {
 public:
  // Refuses a tensor that is not ordinary memory of the CPU or of an accelerator, and an output
  // that overlaps itself.
  Operand(const at::Tensor& tensor, Argument argument, Access access);

  Argument argument() const { return argument_; }
  at::ScalarType type() const { return type_; }
  c10::Device device() const { return device_; }
  int64_t numel() const { return numel_; }

  // For bridge::find_overlaps(). The engine's call/overlap.rs explains `step` and `parts`.
  bridge::Operand to_bridge(size_t step = 0, size_t parts = 0) const;
  // Refuses an operand in which two elements share memory.
  void require_no_self_overlap() const;

  // Whether the engine works on a dense copy instead of the user's memory.
  bool staged() const { return staged_; }
  void set_staged(bool staged) { staged_ = staged; }
  void stage_as(at::ScalarType type);

  // In elements copied. The constant stands for the fixed cost of setting a copy up.
  int64_t staging_cost() const { return staged_ ? numel_ + 4096 : 0; }

  // These do nothing unless the operand is staged. On an accelerator they use the current stream.
  void allocate();
  // Has this thread load the kernels that start() and finish() will launch on `stream`.
  void warm_up(DeviceStream& stream, const std::optional<at::Scalar>& factor = std::nullopt) const;
  // Allocates the copy, and fills that of an input.
  void start(const std::optional<at::Scalar>& factor = std::nullopt);
  // Copies an output back, and frees the copy.
  void finish();
  void share_copy_of(const Operand& input) { copy_ = input.copy_; }

  // The elements, in the copy if there is one.
  bridge::Span span() const;

  // A new tensor over the user's memory, without their storage, autograd state or Python object.
  at::Tensor alias(at::ScalarType type) const;

 private:
  struct Layout {
    at::DimVector sizes;
    at::DimVector strides;
    bool conjugated;
    bool negated;
  };

  // The user's elements and the copy's, with equal shapes.
  std::pair<at::Tensor, at::Tensor> views() const;

  uint8_t* data_ = nullptr;
  int64_t numel_ = 0;
  // Null if the memory already holds the elements densely and in logical order.
  std::unique_ptr<Layout> layout_;
  at::Tensor copy_;
  Argument argument_;
  Access access_;
  c10::Device device_ = at::kCPU;
  at::ScalarType type_{};
  at::ScalarType copy_type_{};
  bool staged_ = false;
};

}  // namespace ucc_rs
