// The hardware of a GPU that does not exist: contexts, and streams whose queues are threads.
// accelerator.cpp gives it to PyTorch, and driver.cpp passes it off as NVIDIA's.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace fake {

using Clock = std::chrono::steady_clock;

// The values are CUresult's, which driver.cpp checks.
enum Status { kSuccess = 0, kIllegalAddress = 700, kUnsafeDuringCapture = 900 };

struct Error : std::runtime_error {
  Error(Status status, const std::string& what)
      : std::runtime_error("fake device error: " + what), status(status) {}
  Status status;
};

// harness/fake_gpu.py mirrors this, and says what each one counts.
struct Counters {
  std::atomic<uint64_t> kernels, pool_launches, contexts, bindings, synchronizations;
  std::atomic<uint64_t> device_to_host, host_to_device, within_device, between_devices;
};

extern "C" Counters fake_counters;

// Whether FAKE_DRIVER_FAULT is `name`.
bool has_fault(const std::string& name);

// The values are CUstreamCaptureMode's.
enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };
CaptureMode exchange_capture_mode(CaptureMode mode);
bool is_any_thread_capturing();
// Throws, and invalidates the capture, if one forbids this thread its "potentially unsafe" calls.
void check_capture_allows(const std::string& call);

class Device;
class Queue;

class Event {
 public:
  explicit Event(Device& device) : device_(device) {}

  bool query();
  void synchronize();

 private:
  friend class Stream;
  void signal(Clock::time_point time);
  Clock::time_point await();

  Device& device_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<bool> has_happened_ = false;
  Clock::time_point time_;
};

using EventPtr = std::shared_ptr<Event>;
using Work = std::function<void()>;

// Every call but `run_behind` waits for the context lock, and then, holding it, for room in the
// launch queue.
class Stream {
 public:
  // PyTorch's ids: the default stream, then its pool for each priority. Any other is an address.
  static constexpr int64_t kPerPriority = 32, kFirstHighPriority = 1 + kPerPriority;
  static constexpr int64_t kNumbered = kFirstHighPriority + kPerPriority;

  Stream(Device& device, int64_t id) : device(device), id(id) {}
  explicit Stream(Device& device) : Stream(device, reinterpret_cast<int64_t>(this)) {}

  // A kernel or a copy. With a `duration`, it takes that long however fast `work` runs.
  void launch(Work work, Clock::duration duration = {});
  // The same for another library's kernel, which is left out of `pool_launches`.
  void launch_foreign(Work work);
  void wait_until(std::function<bool()> condition);
  void wait(EventPtr event);
  EventPtr record();
  void synchronize();
  // For the fake's own checks, which a real device would not run: takes no lock, entry or time.
  void run_behind(Work work);

  void begin_capture();
  // The call that invalidated the capture, or nothing.
  std::string end_capture();
  bool is_capturing() const { return is_capturing_; }

  Device& device;
  const int64_t id;

 private:
  Queue& queue();
  // The function gets the time at which its entry starts, and returns that at which it ends.
  void submit(std::function<Clock::time_point(Clock::time_point)> entry);

  std::once_flag has_queue_;
  Queue* queue_ = nullptr;
  std::atomic<bool> is_capturing_ = false;
};

// A device with its primary context. FAKE_DEVICE_COUNT says how many there are.
class Device {
 public:
  static constexpr int kMost = 8;
  static int count();
  static Device& get(int index);

  // What PyTorch's runtime holds for the calling thread. The driver's current context is kept
  // apart, so that no caller can rely on PyTorch having bound it.
  static Device*& current();
  Stream*& current_stream();

  Stream& stream(int64_t id);
  Stream& next_pool_stream(bool is_high_priority);

  void create_context();
  bool has_context() const { return has_context_; }
  // Takes the context lock, and throws the sticky error if there is one.
  std::unique_lock<std::mutex> lock();
  // Sets the sticky error, and throws it.
  [[noreturn]] void fail(const std::string& what);

  void synchronize();
  // Holds the context lock until the device is idle, as allocating, freeing and loading do.
  void synchronize_implicitly(const std::string& cause);
  void load_lazily(const std::string& kernel);

  const int index;
  // How many large slabs PyTorch's allocator would give back if its cache were emptied.
  std::atomic<int> cached_slabs = 0;

 private:
  friend class Stream;
  explicit Device(int index);
  Queue& next_queue();
  std::vector<Queue*> queues();

  std::mutex context_lock_;
  std::atomic<bool> has_context_ = false;
  std::atomic<const Error*> sticky_error_ = nullptr;
  std::array<Stream*, Stream::kNumbered> streams_;
  std::atomic<int64_t> taken_from_pool_[2] = {};

  std::mutex mutex_;  // Guards what follows, and is never held while waiting.
  std::vector<Queue*> queues_;
  size_t streams_with_queue_ = 0;
  std::set<std::string> loaded_;
};

inline Stream& current_stream() {
  return *Device::current()->current_stream();
}

// The causes of the implicit synchronizations on threads other than the main one, one a line.
std::string background_synchronizations();
// Sleeps between polls, because the ranks of a test share a few cores.
void poll_until(const std::function<bool()>& condition);

}  // namespace fake
