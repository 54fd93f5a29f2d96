#include "device/stream.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "device/reduce.h"

namespace ucc_rs {
namespace {

at::Tensor elements_of(bridge::Span span, at::ScalarType type, c10::Device device) {
  const auto count = static_cast<int64_t>(span.bytes / c10::elementSize(type));
  return view_of(span.data, {count}, std::nullopt, type, device);
}

}  // namespace

at::Tensor view_of(void* data, at::IntArrayRef sizes, at::OptionalIntArrayRef strides,
                   at::ScalarType type, c10::Device device) {
  return at::for_blob(data, sizes)
      .strides(strides)
      .options(at::TensorOptions(type).device(device))
      .target_device(device)
      .make_tensor();
}

// A reduction's kernel should not wait behind the user's, since a peer waits for it.
Queue::Queue(c10::Device device)
    : stream_(c10::impl::VirtualGuardImpl(device.type())
                  .getStreamFromGlobalPool(device, /*isHighPriority=*/true)) {}

Queue::~Queue() {
  for (c10::Event& mark : marks_) {
    discard(std::move(mark));
  }
}

void Queue::discard(c10::Event event) const noexcept {
  try {
    const auto guard = enter_device();
    const c10::Event destroyed = std::move(event);
  } catch (const std::exception&) {
    // The runtime is shutting down, and takes its events with it.
  }
}

at::Tensor Queue::allocate(size_t bytes, bool is_pinned) const {
  const PlainAten plain;
  const c10::StreamGuard guard(stream_);
  const auto on_device = at::TensorOptions(at::kByte).device(device());
  if (!is_pinned) {
    return at::empty({static_cast<int64_t>(bytes)}, on_device);
  }
  at::Tensor pinned =
      at::empty({static_cast<int64_t>(bytes)}, at::TensorOptions(at::kByte).pinned_memory(true));
  // A copy is the only way to tell the pinned allocator that a stream uses a block.
  at::empty({1}, on_device).copy_(pinned.narrow(0, 0, 1), /*non_blocking=*/true);
  return pinned;
}

void Queue::copy(bridge::Span to, bool to_device, bridge::Span from, bool from_device) const {
  const PlainAten plain;
  const c10::StreamGuard guard(stream_);
  elements_of(to, at::kByte, to_device ? device() : at::kCPU)
      .copy_(elements_of(from, at::kByte, from_device ? device() : at::kCPU),
             /*non_blocking=*/true);
}

void Queue::reduce(bridge::Span output, c10::ArrayRef<bridge::Span> inputs, bridge::DType dtype,
                   bridge::ReduceOp op) const {
  const PlainAten plain;
  const c10::StreamGuard guard(stream_);
  const at::ScalarType type = arithmetic_type(dtype);
  std::vector<at::Tensor> terms;
  for (const bridge::Span& input : inputs) {
    terms.push_back(elements_of(input, type, device()));
  }
  const bool is_bool = dtype == bridge::DType::Bool;
  reduce_in_order(elements_of(output, type, device()), terms, is_bool ? op_on_bools(op) : op);
}

uint64_t Queue::mark() {
  const std::lock_guard lock(mutex_);
  const auto guard = enter_device();
  retire_marks();
  c10::Event event(device().type());
  event.record(stream_);
  marks_.push_back(std::move(event));
  return passed_ + marks_.size();
}

bool Queue::has_passed(uint64_t mark) {
  const std::lock_guard lock(mutex_);
  if (mark > passed_) {
    const auto guard = enter_device();
    retire_marks();
  }
  return mark <= passed_;
}

void Queue::retire_marks() {
  for (; !marks_.empty() && marks_.front().query(); ++passed_) {
    marks_.pop_front();
  }
}

QueuePtr Queues::get(c10::Device device, Use use) {
  const std::lock_guard lock(mutex_);
  QueuePtr& queue = queues_[{device.type(), device.index(), use}];
  if (!queue) {
    queue = c10::make_intrusive<Queue>(device);
  }
  last_device_ = device;
  return queue;
}

std::optional<c10::Device> Queues::last_device() {
  const std::lock_guard lock(mutex_);
  return last_device_;
}

}  // namespace ucc_rs
