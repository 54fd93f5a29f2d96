// Part of accelerator.cpp. Operations run the CPU's kernels, later, on the current stream.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

namespace fake {
namespace {

std::atomic<size_t> kernels = 0;

// As on a GPU, queued work knows an address and does not keep its memory.
at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.device().type() != kType) {
    return tensor;
  }
  const auto options = tensor.options().device(at::kCPU);
  at::Tensor alias =
      at::from_blob(backing(tensor.data_ptr()), tensor.sizes(), tensor.strides(), options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    alias.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return alias;
}

void launch(std::function<void()> kernel) {
  current_stream().launch([kernel = std::move(kernel)] {
    const c10::InferenceMode takes_any_tensor;
    kernel();
  });
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const auto unowned = [](const at::Tensor& tensor) {
    if (!tensor.is_cpu()) {
      return on_host(tensor);
    }
    PinnedAllocator::get().note_copy(tensor);
    at::Tensor alias =
        at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
  };
  if (to.numel() == 0) {
    return to;
  }
  launch([from = unowned(from), to = unowned(to)] { to.copy_(from); });
  const at::Tensor& host = from.is_cpu() ? from : to;
  if (host.is_cpu() && !(non_blocking && PinnedAllocator::get().holds(host.data_ptr()))) {
    current_stream().synchronize();
  }
  return to;
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &DeviceAllocator::get(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &DeviceAllocator::get(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(type));
}

// Only an empty tensor grows, so there is nothing to keep.
const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat>) {
  if (c10::multiply_integers(sizes) > tensor.numel()) {
    TORCH_CHECK(tensor.numel() == 0, "the fake device cannot grow a tensor that has elements");
    const at::Tensor larger = at::empty(sizes, tensor.options());
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(larger.storage());
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  return fake::copy(from, to.sizes() == from.sizes() ? to : fake::resize(to, from.sizes(), {}),
                    false);
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  DeviceAllocator::get().recordStream(tensor.storage().data_ptr(), stream);
}

// An operation that only fills tensors which exist is queued. Any other must wait for its result,
// since only that tells the shape.
void run_any(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size();
  const auto arguments = torch::jit::last(*stack, count);
  c10::Stack on_cpu;
  std::vector<c10::IValue> written;
  bool can_be_queued = true;
  for (size_t index = 0; index < count; ++index) {
    const c10::IValue& value = arguments[index];
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    if (alias != nullptr && alias->isWrite()) {
      written.push_back(value);
      can_be_queued &= value.isTensor() && value.toTensor().numel() > 0;
    }
    can_be_queued &= !value.isTensorList() && !value.isOptionalTensorList();
    on_cpu.push_back(value.isTensor() ? on_host(value.toTensor()) : value);
  }
  ++kernels;
  if (!can_be_queued || written.empty() || written.size() != schema.returns().size()) {
    return at::native::cpu_fallback(op, stack);
  }
  launch([op, on_cpu]() mutable { op.callBoxed(on_cpu); });
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), written.begin(), written.end());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_any>());
}

}  // namespace
}  // namespace fake
