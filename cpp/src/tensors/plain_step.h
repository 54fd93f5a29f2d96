// A blocking collective that needs no plan, which would cost more than a short call's exchange.
#pragma once

#include <ATen/core/Tensor.h>
#include <bridge.h>

#include <optional>

#include "base/dtype.h"

namespace ucc_rs {

// Holds a step only if its tensors are dense, on the CPU, apart, of one dtype and of fitting sizes.
// It refuses nothing: any other call goes to a DensePlan, which has the errors.
class PlainStep {
 public:
  // `output` is `input` in a call that has one tensor. Null stands for an op that is not plain.
  PlainStep(bridge::Kind kind, const at::Tensor& input, const at::Tensor& output,
            std::optional<bridge::ReduceOp> op, int64_t root, int rank, int size) {
    using bridge::Kind;
    const bool has_one = kind == Kind::AllReduce || kind == Kind::Broadcast;
    if (!op || root < 0 || root >= size || !is_dense(input) || !is_dense(output) ||
        input.dtype() != output.dtype() || c10::isFloat8Type(input.scalar_type())) {
      return;
    }
    const size_t input_parts = kind == Kind::ReduceScatter || kind == Kind::AllToAll ? size : 0;
    const size_t output_parts = kind == Kind::AllGather || kind == Kind::AllToAll ? size : 0;
    const bool fits =
        kind == Kind::AllToAll
            ? input.dim() > 0 && input.size(0) % size == 0 && input.sizes() == output.sizes()
            : input.numel() * std::max<size_t>(output_parts, 1) ==
                  output.numel() * std::max<size_t>(input_parts, 1);
    if (!fits) {
      return;
    }
    // The output comes first, because asking to write may move the tensor's memory.
    spans_[1] = span(output, /*writes=*/kind != Kind::Broadcast || root != rank);
    spans_[0] = has_one ? spans_[1] : span(input, /*writes=*/false);
    const auto precedes = [](bridge::Span a, bridge::Span b) { return a.data + a.bytes <= b.data; };
    if (!has_one && !precedes(spans_[0], spans_[1]) && !precedes(spans_[1], spans_[0])) {
      return;
    }
    storages_[0] = input.storage();
    storages_[1] = has_one ? at::Storage() : output.storage();
    const bridge::DType dtype = engine_dtype(input.scalar_type());
    step_ = {.kind = kind,
             .dtype = dtype,
             .declared = dtype,
             .op = *op,
             .remaining = 0,
             .root = static_cast<size_t>(root),
             .spans = spans_,
             .inputs = {.span_count = 1, .parts = input_parts, .counts = nullptr},
             .outputs = {.span_count = 1, .parts = output_parts, .counts = nullptr}};
  }
  C10_DISABLE_COPY_AND_ASSIGN(PlainStep);

  const std::optional<bridge::Step>& step() const { return step_; }

 private:
  static bool is_dense(const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
           !tensor.is_nested() && tensor.has_storage() && tensor.numel() > 0 &&
           tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
           tensor.storage().data() != nullptr &&
           (tensor.storage_offset() + tensor.numel()) * tensor.itemsize() <=
               tensor.storage().nbytes();
  }

  static bridge::Span span(const at::Tensor& tensor, bool writes) {
    const at::Storage& storage = tensor.storage();
    void* base = writes ? storage.mutable_data() : const_cast<void*>(storage.data());
    return {static_cast<uint8_t*>(base) + tensor.storage_offset() * tensor.itemsize(),
            tensor.numel() * tensor.itemsize()};
  }

  bridge::Span spans_[2];
  // Keep the memory alive even if another thread points a tensor at another storage.
  at::Storage storages_[2];
  std::optional<bridge::Step> step_;
};

}  // namespace ucc_rs
