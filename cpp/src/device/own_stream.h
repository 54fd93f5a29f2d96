// A stream that ucc_rs shares with nobody, where the vendor allows that.
#pragma once

#include <c10/core/Stream.h>

namespace ucc_rs {

// PyTorch's pool hands its 32 streams out in turn, to NCCL too, and our copies must not queue
// behind NCCL's kernels. So on NVIDIA's GPUs the driver makes the stream. Elsewhere it is the
// pool's.
class OwnStream {
 public:
  explicit OwnStream(c10::Device device);
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  // PyTorch's allocators remember a stream for ever, so it is kept for the next group.
  ~OwnStream();

  c10::Stream get() const { return stream_; }
  bool is_nvidia() const { return is_nvidia_; }

 private:
  c10::Stream stream_;
  bool is_nvidia_ = false;
};

// While it lives, this thread's queries and allocations void nobody's graph capture.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(bool is_nvidia);
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture();

 private:
  const bool is_nvidia_;
  const uint32_t former_mode_;
};

}  // namespace ucc_rs
