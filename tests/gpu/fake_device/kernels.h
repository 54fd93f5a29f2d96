// Part of accelerator.cpp. Operations run the CPU's kernels, later, on the current stream.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include "allocators.h"

namespace fake {
namespace {

Stream& stream_for(const at::Tensor& tensor) {
  return *from_torch(tensor.device()).current_stream();
}

// An address that the tensor's device has not mapped is a sticky error, though a real device would
// report it later.
void check_address(const at::Tensor& tensor) {
  if (tensor.is_cpu() || tensor.numel() == 0) {
    return;
  }
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  const auto range = find_range(tensor.data_ptr(), bytes);
  Device& device = from_torch(tensor.device());
  if (!range || (range->location != kHost && range->context != device.index)) {
    device.fail("an illegal memory access was encountered");
  }
}

// As on a GPU, queued work knows an address and does not keep its memory.
at::Tensor unowned(const at::Tensor& tensor) {
  check_address(tensor);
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

// CUDA has a kernel for each operator and dtype, and loads it at its first launch.
void prepare_kernel(Device& device, std::string name, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    name += std::string(" ") + c10::toString(tensor.scalar_type());
  }
  device.load_lazily(name);
  ++fake_counters.kernels;
}

void launch(Stream& stream, Work kernel, Clock::duration duration = {}) {
  const auto run = [kernel = std::move(kernel)] {
    const c10::InferenceMode takes_any_tensor;
    kernel();
  };
  stream.launch(run, duration);
}

bool needs_no_kernel(const at::Tensor& from, const at::Tensor& to) {
  const bool is_dense = (from.is_contiguous() && to.is_contiguous()) ||
                        (from.strides() == to.strides() && to.is_non_overlapping_and_dense());
  return is_dense && from.sizes() == to.sizes() && from.dtype() == to.dtype() &&
         from.is_conj() == to.is_conj() && from.is_neg() == to.is_neg();
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) {
    return to;
  }
  // As on CUDA, the source's stream copies, and a target on another device is ordered both ways.
  Stream& stream = stream_for(from.is_cpu() ? to : from);
  Stream& target = to.is_cpu() ? stream : stream_for(to);
  if (&target != &stream) {
    stream.wait(target.record());
  }
  if (needs_no_kernel(from, to)) {
    check_address(from);
    check_address(to);
    launch_copy(stream, to.data_ptr(), from.data_ptr(), to.nbytes());
  } else {
    prepare_kernel(stream.device, "aten::copy_", {to, from});
    launch(
        stream, [from = unowned(from), to = unowned(to)] { to.copy_(from); },
        account_for_copy(to.data_ptr(), from.data_ptr(), to.nbytes()));
  }
  if (&target != &stream) {
    target.wait(stream.record());
  }
  if (const at::Tensor& host = from.is_cpu() ? from : to; host.is_cpu()) {
    if (non_blocking && is_pinned(host.data_ptr())) {
      PinnedAllocator::get().record_stream(host.storage().data_ptr(), stream);
    } else {
      stream.synchronize();
    }
  }
  return to;
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &DeviceAllocator::get(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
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
  std::vector<at::Tensor> on_device;
  bool can_be_queued = true;
  for (size_t index = 0; index < count; ++index) {
    const c10::IValue& value = arguments[index];
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    if (alias != nullptr && alias->isWrite()) {
      written.push_back(value);
      can_be_queued &= value.isTensor() && value.toTensor().numel() > 0;
    }
    can_be_queued &= !value.isTensorList() && !value.isOptionalTensorList();
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_privateuseone()) {
      on_device.push_back(value.toTensor());
      TORCH_CHECK(on_device.back().device() == on_device.front().device(),
                  "Expected all tensors to be on the same device");
      on_cpu.push_back(unowned(value.toTensor()));
    } else {
      on_cpu.push_back(value);
    }
  }
  Stream& stream = on_device.empty() ? current_stream() : stream_for(on_device.front());
  // Reading one element is a copy.
  if (schema.name() != "aten::_local_scalar_dense") {
    prepare_kernel(stream.device, c10::toString(op.operator_name()), on_device);
  }
  if (!can_be_queued || written.empty() || written.size() != schema.returns().size()) {
    return at::native::cpu_fallback(op, stack);
  }
  launch(stream, [op, on_cpu]() mutable { op.callBoxed(on_cpu); });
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
