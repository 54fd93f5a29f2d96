#include "tensors/operand.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "base/dtype.h"
#include "base/plain_aten.h"
#include "device/stream.h"

namespace ucc_rs {

Operand::Operand(const at::Tensor& tensor, Argument argument, Access access)
    : argument_(argument), access_(access) {
  UCC_RS_REQUIRE(tensor.defined(), argument, " is undefined. Pass a tensor.");
  device_ = tensor.device();
  UCC_RS_REQUIRE(!device_.is_meta(), argument, " is on meta, and has no data. Pass a real tensor.");
  UCC_RS_REQUIRE(tensor.layout() == at::kStrided, argument, " has the layout ", tensor.layout(),
                 ", but only all_reduce takes sparse tensors, and only in COO layout. Convert it "
                 "with to_dense().");
  UCC_RS_REQUIRE(!tensor.is_nested() && tensor.has_storage(), argument,
                 " is nested or has no storage. Pass an ordinary dense tensor.");
  type_ = copy_type_ = tensor.scalar_type();
  numel_ = tensor.numel();
  if (numel_ == 0) {
    return;
  }

  size_t extent = numel_ * tensor.itemsize();
  if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg()) {
    layout_ = std::make_unique<Layout>(Layout{at::DimVector(tensor.sizes()),
                                              at::DimVector(tensor.strides()), tensor.is_conj(),
                                              tensor.is_neg()});
    staged_ = true;
    extent = at::detail::computeStorageNbytes(layout_->sizes, layout_->strides, tensor.itemsize());
  }

  const at::Storage& storage = tensor.storage();
  const size_t offset = tensor.storage_offset() * tensor.itemsize();
  UCC_RS_REQUIRE(storage.data() != nullptr && offset + extent <= storage.nbytes(), argument,
                 " reaches past its storage, which was freed or resized. Allocate it again.");
  // Asking for mutable data gives a copy-on-write tensor memory of its own.
  void* base =
      access == Access::kWrite ? storage.mutable_data() : const_cast<void*>(storage.data());
  data_ = static_cast<uint8_t*>(base) + offset;
  if (access == Access::kWrite) {
    require_no_self_overlap();
  }
}

void Operand::stage_as(at::ScalarType type) {
  copy_type_ = type;
  staged_ = true;
}

void Operand::allocate() {
  if (staged_ && numel_ > 0 && !copy_.defined()) {
    const PlainAten guard;
    copy_ = at::empty({numel_ * static_cast<int64_t>(c10::elementSize(copy_type_))},
                      at::TensorOptions(at::kByte).device(device_));
  }
}

void Operand::warm_up(DeviceStream& stream, const std::optional<at::Scalar>& factor) const {
  const bool is_conjugated = layout_ && layout_->conjugated,
             is_negated = layout_ && layout_->negated;
  if (!staged_ || !stream.is_first({static_cast<int64_t>(type_), static_cast<int64_t>(copy_type_),
                                    access_ == Access::kRead, layout_ != nullptr, is_conjugated,
                                    is_negated, factor.has_value()})) {
    return;
  }
  const PlainAten guard;
  const std::unique_ptr<StreamMemory> scratch(
      stream.allocate(3 * c10::elementSize(type_), /*is_pinned=*/false));
  const int64_t stride = layout_ ? 2 : 1;
  const at::Tensor tensor = view_of(scratch->data(), {2}, at::IntArrayRef(stride), type_, device_);
  tensor._set_conj(is_conjugated);
  tensor._set_neg(is_negated);
  Operand sample(tensor, argument_, access_);
  sample.stage_as(copy_type_);
  sample.start(factor);
  sample.finish();
}

void Operand::start(const std::optional<at::Scalar>& factor) {
  allocate();
  if (copy_.defined() && access_ == Access::kRead) {
    const PlainAten guard;
    const auto [user, copy] = views();
    copy.copy_(user);
    if (factor) {
      view_of(copy.data_ptr(), {numel_}, std::nullopt, copy_type_, device_).mul_(*factor);
    }
  }
}

void Operand::finish() {
  if (copy_.defined() && access_ == Access::kWrite) {
    const PlainAten guard;
    const auto [user, copy] = views();
    user.copy_(copy);
  }
  copy_.reset();
}

bridge::Span Operand::span() const {
  uint8_t* data = copy_.defined() ? static_cast<uint8_t*>(copy_.data_ptr()) : data_;
  return {data, numel_ * c10::elementSize(copy_type_)};
}

bridge::Operand Operand::to_bridge(size_t step, size_t parts) const {
  return {.address = reinterpret_cast<size_t>(data_),
          .element_size = c10::elementSize(type_) * (layout_ ? 1 : numel_),
          .sizes = layout_ ? layout_->sizes.data() : nullptr,
          .strides = layout_ ? layout_->strides.data() : nullptr,
          .dims = layout_ ? layout_->sizes.size() : 0,
          .is_output = access_ == Access::kWrite,
          .is_staged = staged_,
          .step = step,
          .parts = parts};
}

void Operand::require_no_self_overlap() const {
  if (!layout_) {
    return;
  }
  bridge::Operand output = to_bridge();
  output.is_output = true;
  UCC_RS_REQUIRE(bridge::find_overlaps(&output, 1, /*rank=*/0) < 0, argument_,
                 " overlaps itself, as an expanded view does, so it cannot hold a result. Pass a "
                 "clone() of it.");
}

at::Tensor Operand::alias(at::ScalarType type) const {
  if (!layout_) {
    return view_of(data_, {numel_}, std::nullopt, type, device_);
  }
  at::Tensor tensor =
      view_of(data_, layout_->sizes, at::IntArrayRef(layout_->strides), type, device_);
  tensor._set_conj(layout_->conjugated);
  tensor._set_neg(layout_->negated);
  return tensor;
}

std::pair<at::Tensor, at::Tensor> Operand::views() const {
  const bool bitwise =
      copy_type_ == type_ && !(layout_ && (layout_->conjugated || layout_->negated));
  at::Tensor user = alias(bitwise ? bitwise_type(type_) : type_);
  at::Tensor copy = view_of(copy_.data_ptr(), user.sizes(), std::nullopt,
                            bitwise ? user.scalar_type() : copy_type_, device_);
  return {std::move(user), std::move(copy)};
}

}  // namespace ucc_rs
