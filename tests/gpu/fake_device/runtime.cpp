#include "runtime.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "queue.h"

namespace fake {

Counters fake_counters;

namespace {

// Nothing here is ever destroyed, because the queues run until the process ends.
std::mutex notes_mutex;
auto& background_causes = *new std::string;
auto& invalidating_call = *new std::string;

std::atomic<int> captures = 0;
thread_local bool is_capturing_here = false;
thread_local CaptureMode capture_mode = kGlobal;

int number_in(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::atoi(text) : otherwise;
}

}  // namespace

bool has_fault(const std::string& name) {
  const char* fault = std::getenv("FAKE_DRIVER_FAULT");
  return fault != nullptr && name == fault;
}

void poll_until(const std::function<bool()>& condition) {
  while (!condition()) {
    std::this_thread::sleep_for(std::chrono::microseconds(150));
  }
}

std::string background_synchronizations() {
  const std::lock_guard lock(notes_mutex);
  return background_causes;
}

CaptureMode exchange_capture_mode(CaptureMode mode) {
  return std::exchange(capture_mode, mode);
}

bool is_any_thread_capturing() {
  return captures > 0;
}

void check_capture_allows(const std::string& call) {
  if (capture_mode == kGlobal ? captures > 0 : capture_mode == kThreadLocal && is_capturing_here) {
    const std::lock_guard lock(notes_mutex);
    invalidating_call = call + (is_capturing_here ? " on its own thread" : " on another thread");
    throw Error(kUnsafeDuringCapture, call + " is not permitted when a stream is capturing");
  }
}

bool Event::query() {
  check_capture_allows("an event query");
  const auto lock = device_.lock();
  return has_happened_;
}

void Event::synchronize() {
  check_capture_allows("an event synchronization");
  device_.lock();
  await();
}

void Event::signal(Clock::time_point time) {
  const std::lock_guard lock(mutex_);
  time_ = time;
  has_happened_ = true;
  changed_.notify_all();
}

Clock::time_point Event::await() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_happened_.load(); });
  return time_;
}

Queue& Stream::queue() {
  std::call_once(has_queue_, [&] { queue_ = &device.next_queue(); });
  return *queue_;
}

void Stream::submit(std::function<Clock::time_point(Clock::time_point)> entry) {
  const auto lock = device.lock();
  queue().push({std::move(entry), /*takes_room=*/true});
}

void Stream::launch(Work work, Clock::duration duration) {
  fake_counters.pool_launches += id > 0 && id < kNumbered;
  submit([work = std::move(work), duration](Clock::time_point start) {
    const auto before = Clock::now();
    work();
    if (duration == duration.zero()) {
      return start + (Clock::now() - before);
    }
    std::this_thread::sleep_until(start + duration);
    return start + duration;
  });
}

void Stream::launch_foreign(Work work) {
  submit([work = std::move(work)](Clock::time_point) {
    work();
    return Clock::now();
  });
}

void Stream::wait_until(std::function<bool()> condition) {
  submit([condition = std::move(condition)](Clock::time_point start) {
    if (condition()) {
      return start;
    }
    poll_until(condition);
    return Clock::now();
  });
}

void Stream::wait(EventPtr event) {
  submit([event](Clock::time_point start) { return std::max(start, event->await()); });
}

EventPtr Stream::record() {
  auto event = std::make_shared<Event>(device);
  submit([event](Clock::time_point start) {
    event->signal(start);
    return start;
  });
  return event;
}

void Stream::synchronize() {
  check_capture_allows("a stream synchronization");
  device.lock();
  queue().drain();
}

void Stream::run_behind(Work work) {
  const auto entry = [work = std::move(work)](Clock::time_point start) {
    work();
    return start;
  };
  queue().push({entry, /*takes_room=*/false});
}

void Stream::begin_capture() {
  is_capturing_ = is_capturing_here = true;
  ++captures;
}

std::string Stream::end_capture() {
  --captures;
  is_capturing_ = is_capturing_here = false;
  const std::lock_guard lock(notes_mutex);
  return std::exchange(invalidating_call, {});
}

Device::Device(int index) : index(index) {
  for (int64_t id = 0; id < Stream::kNumbered; ++id) {
    streams_[id] = new Stream(*this, id);
  }
}

int Device::count() {
  static const int count = std::clamp(number_in("FAKE_DEVICE_COUNT", 1), 1, kMost);
  return count;
}

Device& Device::get(int index) {
  static const auto devices = [] {
    std::array<Device*, kMost> made{};
    for (int each = 0; each < count(); ++each) {
      made[each] = new Device(each);
    }
    return made;
  }();
  if (index < 0 || index >= count()) {
    throw std::out_of_range("there is no fake device " + std::to_string(index));
  }
  return *devices[index];
}

Device*& Device::current() {
  thread_local Device* device = &get(0);
  return device;
}

Stream*& Device::current_stream() {
  thread_local std::array<Stream*, kMost> streams{};
  if (streams[index] == nullptr) {
    streams[index] = streams_[0];
  }
  return streams[index];
}

Stream& Device::stream(int64_t id) {
  Stream& found = id < Stream::kNumbered ? *streams_[id] : *reinterpret_cast<Stream*>(id);
  if (&found.device != this) {
    throw std::invalid_argument("the stream belongs to another fake device");
  }
  return found;
}

Stream& Device::next_pool_stream(bool is_high_priority) {
  const int64_t turn = taken_from_pool_[is_high_priority]++ % Stream::kPerPriority;
  return stream((is_high_priority ? Stream::kFirstHighPriority : 1) + turn);
}

void Device::create_context() {
  if (!has_context_ && !has_context_.exchange(true)) {
    ++fake_counters.contexts;
  }
}

std::unique_lock<std::mutex> Device::lock() {
  create_context();
  if (const Error* error = sticky_error_) {
    throw *error;
  }
  return std::unique_lock(context_lock_);
}

void Device::fail(const std::string& what) {
  sticky_error_ = new Error(kIllegalAddress, what);
  throw *sticky_error_;
}

void Device::synchronize() {
  check_capture_allows("a device synchronization");
  lock();
  std::ranges::for_each(queues(), &Queue::drain);
}

void Device::synchronize_implicitly(const std::string& cause) {
  ++fake_counters.synchronizations;
  if (gettid() != getpid()) {
    const std::lock_guard lock(notes_mutex);
    background_causes += cause + "\n";
  }
  const auto held = lock();
  std::ranges::for_each(queues(), &Queue::drain);
}

void Device::load_lazily(const std::string& kernel) {
  std::unique_lock lock(mutex_);
  if (loaded_.insert(kernel).second) {
    lock.unlock();
    synchronize_implicitly("loading " + kernel);
  }
}

// Streams take the hardware queues in turn, and those that share one wait for each other.
Queue& Device::next_queue() {
  static const size_t connections = std::max(number_in("CUDA_DEVICE_MAX_CONNECTIONS", 8), 1);
  const std::lock_guard lock(mutex_);
  if (queues_.size() < connections) {
    queues_.push_back(new Queue);
  }
  return *queues_[streams_with_queue_++ % connections];
}

std::vector<Queue*> Device::queues() {
  const std::lock_guard lock(mutex_);
  return queues_;
}

}  // namespace fake
