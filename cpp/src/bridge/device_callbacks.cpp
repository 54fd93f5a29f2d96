#include "bridge/device_callbacks.h"

#include "base/attempt.h"

namespace ucc_rs {

const StreamTable kStreamCallbacks{
    .release = [](Queue* queue) noexcept { QueuePtr::reclaim(queue); },
    .device = [](Queue& queue, rust::String& name) noexcept { name = queue.device().str(); },
    .native_handle =
        [](Queue& queue, void*& handle, rust::String& error) noexcept {
          return attempt(error, [&] { handle = queue.stream().native_handle(); });
        },
    .allocate =
        [](Queue& queue, bool is_pinned, size_t bytes, void*& address, at::Tensor*& block,
           rust::String& error) noexcept {
          return attempt(error, [&] {
            block = new at::Tensor(queue.allocate(bytes, is_pinned));
            address = block->data_ptr();
          });
        },
    .free = [](at::Tensor* block) noexcept { delete block; },
    .copy =
        [](Queue& queue, const bridge::Span& to, bool to_device, const bridge::Span& from,
           bool from_device, rust::String& error) noexcept {
          return attempt(error, [&] { queue.copy(to, to_device, from, from_device); });
        },
    .reduce =
        [](Queue& queue, const bridge::Span* spans, size_t count, bridge::DType dtype,
           bridge::ReduceOp op, rust::String& error) noexcept {
          return attempt(error, [&] { queue.reduce(spans[0], {spans + 1, count - 1}, dtype, op); });
        },
    .mark =
        [](Queue& queue, uint64_t& mark, rust::String& error) noexcept {
          return attempt(error, [&] { mark = queue.mark(); });
        },
    .has_passed =
        [](Queue& queue, uint64_t mark, bool& has_passed, rust::String& error) noexcept {
          return attempt(error, [&] { has_passed = queue.has_passed(mark); });
        },
};

}  // namespace ucc_rs
