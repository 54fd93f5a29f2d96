// What tests call through harness/fake_gpu.py, and the all_reduce that stands in for NCCL's.
#include <algorithm>

#include "memory.h"

namespace fake {
namespace {

// One rank's part of a file that all ranks map. Rounds take the two buffers in turn, because a
// rank may start the next round while a peer still reads this one.
struct Contribution {
  static constexpr size_t kMostElements = 1024;
  std::atomic<uint64_t> rounds_joined;
  float buffers[2][kMostElements];
};

// An exception cannot pass through ctypes, so its text is the result. Null is success.
const char* error_of(const Work& body) {
  thread_local std::string text;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}

void sum_with_peers(float* data, size_t count, Contribution* all, int rank, int size) {
  const uint64_t round = all[rank].rounds_joined + 1;
  std::copy_n(data, count, all[rank].buffers[round % 2]);
  all[rank].rounds_joined = round;
  std::fill_n(data, count, 0);
  for (const Contribution* peer = all; peer < all + size; ++peer) {
    poll_until([&] { return peer->rounds_joined >= round; });
    std::transform(data, data + count, peer->buffers[round % 2], data, std::plus());
  }
}

}  // namespace

extern "C" {

size_t fake_foreign_bytes_per_rank() {
  return sizeof(Contribution);
}

// As ProcessGroupNCCL does for a blocking call, with `is_high_priority_stream`.
const char* fake_foreign_all_reduce(void* data, size_t count, void* shared, int rank, int size) {
  return error_of([&] {
    if (count > Contribution::kMostElements) {
      throw std::invalid_argument("the tensor is too long for the foreign all_reduce");
    }
    static Stream& stream = Device::current()->next_pool_stream(/*is_high_priority=*/true);
    stream.wait(current_stream().record());
    stream.launch_foreign([=, data = reinterpret_cast<float*>(backing(data))] {
      sum_with_peers(data, count, static_cast<Contribution*>(shared), rank, size);
    });
    current_stream().wait(stream.record());
  });
}

const char* fake_timed_kernel(int64_t microseconds) {
  return error_of([&] { current_stream().launch([] {}, std::chrono::microseconds(microseconds)); });
}

const char* fake_first_launch() {
  return error_of([] {
    Device::current()->synchronize_implicitly("loading a new kernel");
    current_stream().launch([] {});
  });
}

const char* fake_wait_for_word(const std::atomic<uint32_t>* word, uint32_t value) {
  return error_of([&] { current_stream().wait_until([=] { return *word >= value; }); });
}

void fake_begin_capture() {
  current_stream().begin_capture();
}

const char* fake_end_capture() {
  return error_of([] {
    if (const std::string call = current_stream().end_capture(); !call.empty()) {
      throw Error(kUnsafeDuringCapture, "the capture was invalidated by " + call);
    }
  });
}

void fake_set_copy_rates(double within_device, double between_devices, double with_host) {
  set_copy_rates(within_device, between_devices, with_host);
}

const char* fake_background_synchronizations() {
  thread_local std::string text;
  return (text = background_synchronizations()).c_str();
}

size_t fake_kernels() {
  return fake_counters.kernels;
}

}  // extern "C"

}  // namespace fake
