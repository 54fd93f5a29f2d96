#include "device/own_stream.h"

#include <ATen/ops/empty.h>
#include <bridge.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/plain_aten.h"

namespace ucc_rs {
namespace {

std::mutex spare_streams_mutex;
auto& spare_streams = *new std::vector<c10::Stream>;

std::optional<c10::Stream> take_spare_stream(c10::Device device) {
  const std::lock_guard lock(spare_streams_mutex);
  const auto found = std::ranges::find(spare_streams, device, &c10::Stream::device);
  if (found == spare_streams.end()) {
    return std::nullopt;
  }
  const c10::Stream stream = *found;
  spare_streams.erase(found);
  return stream;
}

// Nothing if the device is not NVIDIA's.
std::optional<c10::Stream> create_stream(c10::Device device) {
  const PlainAten plain;
  const RelaxedCapture relaxed(/*is_nvidia=*/true);
  const at::Tensor sample = at::empty({1}, at::TensorOptions(at::kByte).device(device));
  const auto address = reinterpret_cast<size_t>(sample.data_ptr());
  if (!bridge::is_cuda_memory(address)) {
    return std::nullopt;
  }
  // The id of an external stream is its handle. That spares the shim a link to libc10_cuda.
  const size_t handle = bridge::create_stream(address);
  const c10::Stream stream(c10::Stream::UNSAFE, device, static_cast<c10::StreamId>(handle));
  TORCH_CHECK(reinterpret_cast<size_t>(stream.native_handle()) == handle,
              "this PyTorch numbers external streams in a way that ucc_rs does not know. Please "
              "report its version.");
  return stream;
}

}  // namespace

// A reduction's kernel should not wait behind the user's, since a peer waits for it. So the stream
// has a high priority either way.
OwnStream::OwnStream(c10::Device device) : stream_(c10::Stream::DEFAULT, device) {
  const c10::DeviceGuard guard(device);
  auto own = take_spare_stream(device);
  if (!own) {
    own = create_stream(device);
  }
  is_nvidia_ = own.has_value();
  stream_ = own ? *own
                : c10::impl::VirtualGuardImpl(device.type())
                      .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

OwnStream::~OwnStream() {
  if (is_nvidia_) {
    const std::lock_guard lock(spare_streams_mutex);
    spare_streams.push_back(stream_);
  }
}

RelaxedCapture::RelaxedCapture(bool is_nvidia)
    : is_nvidia_(is_nvidia), former_mode_(is_nvidia ? bridge::relax_capture_mode() : 0) {}

RelaxedCapture::~RelaxedCapture() {
  if (is_nvidia_) {
    bridge::restore_capture_mode(former_mode_);
  }
}

}  // namespace ucc_rs
