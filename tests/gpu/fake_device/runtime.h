// The hardware of a GPU that does not exist: memory that the CPU cannot touch, and streams that
// are threads. accelerator.cpp gives it to PyTorch, and driver.cpp passes it off as NVIDIA's.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace fake {

// Reserves device addresses, which are never given out again.
void* reserve(size_t bytes);
bool is_device_address(const void* address);
// Where the streams reach an address. With FAKE_UNIFIED_MEMORY set, the CPU may use either.
void* backing(const void* address);

class Event {
 public:
  void signal();
  void await();
  bool has_happened() const { return has_happened_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> has_happened_ = false;
};

using EventPtr = std::shared_ptr<Event>;

class Stream {
 public:
  // With CUDA_DEVICE_MAX_CONNECTIONS=1, all streams share one queue, and so wait for each other.
  static Stream& get(int64_t id);
  static void synchronize_all();

  void launch(std::function<void()> task);
  EventPtr record();
  void synchronize() { record()->await(); }

  std::atomic<bool> is_capturing = false;

 private:
  struct Queue;
  std::atomic<Queue*> queue_ = nullptr;
};

constexpr int64_t kStreams = 64;

}  // namespace fake
