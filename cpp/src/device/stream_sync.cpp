#include "device/stream_sync.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/refusal.h"
#include "base/torch_versions.h"

namespace ucc_rs {
namespace {

bool is_capturing(const c10::impl::VirtualGuardImpl& runtime, c10::Stream stream, bool is_nvidia) {
  return (is_nvidia && bridge::is_capturing(reinterpret_cast<size_t>(stream.native_handle()))) ||
         reports_capture(runtime, stream);
}

}  // namespace

StreamSync::StreamSync(DeviceStreamPtr stream, at::TensorList inputs, at::TensorList outputs)
    : stream_(std::move(stream)),
      ready_(stream_->device().type()),
      done_(stream_->device().type()) {
  const auto guard = stream_->enter_device();
  const c10::impl::VirtualGuardImpl runtime(stream_->device().type());
  const c10::Stream current = runtime.getStream(stream_->device());
  UCC_RS_REQUIRE(!is_capturing(runtime, current, stream_->is_nvidia()),
                 "the current stream is being captured into a CUDA graph, and ucc_rs matches calls "
                 "on the host, which a graph cannot replay. Make the call outside the capture, or "
                 "give this group to NCCL.");
  for (const at::TensorList tensors : {inputs, outputs}) {
    for (const at::Tensor& tensor : tensors) {
      runtime.recordDataPtrOnStream(tensor.storage().data_ptr(), this->stream());
      storages_.push_back(tensor.storage().getWeakStorageImpl());
    }
  }
  ready_.record(current);
}

StreamSync::~StreamSync() {
  stream_->destroy_event(std::move(ready_));
  stream_->destroy_event(std::move(done_));
}

void StreamSync::begin() {
  if (!std::exchange(has_begun_, true)) {
    const auto guard = stream_->enter_device();
    ready_.block(stream());
  }
}

void StreamSync::end() {
  if (has_begun_) {
    const auto guard = stream_->enter_device();
    done_.record(stream());
  }
}

bool StreamSync::is_done() const {
  const auto guard = stream_->enter_device();
  return done_.query();
}

EnteredStream StreamSync::enter_after_end() const {
  const c10::Stream stream = stream_->future_stream();
  {
    const auto guard = stream_->enter_device();
    done_.block(stream);
  }
  return {stream, stream_->is_nvidia()};
}

void StreamSync::block_current_stream() const {
  const auto guard = stream_->enter_device();
  done_.block(c10::impl::VirtualGuardImpl(stream_->device().type()).getStream(stream_->device()));
}

// The allocator is asked first, because any question to the runtime would load its driver.
std::optional<c10::Device> named_device(const c10d::BarrierOptions& opts) {
  const auto& device = opts.device;
  if (!device || device->is_cpu() || device->type() != at::getAccelerator()) {
    return std::nullopt;
  }
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device->type()));
  if (allocator == nullptr || !allocator->initialized()) {
    return std::nullopt;
  }
  const c10::impl::VirtualGuardImpl runtime(device->type());
  const c10::Device named = device->has_index() ? *device : runtime.getDevice();
  const bool is_used =
      named.index() < runtime.deviceCount() && at::globalContext()
                                                   .getAcceleratorHooksInterface(named.type())
                                                   .hasPrimaryContext(named.index());
  return is_used ? std::optional(named) : std::nullopt;
}

}  // namespace ucc_rs
