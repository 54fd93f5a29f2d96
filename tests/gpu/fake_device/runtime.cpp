#include "runtime.h"

#include <sys/mman.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace fake {
namespace {

constexpr size_t kMemory = size_t{64} << 30;
constexpr size_t kPage = 64 << 10;
// How long an idle stream takes to start, so that the host is always ahead of it.
constexpr std::chrono::microseconds kLateness{200};

struct Memory {
  static char* map(int protection) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* start = mmap(nullptr, kMemory, protection, flags, -1, 0);
    return start != MAP_FAILED ? static_cast<char*>(start) : (std::abort(), nullptr);
  }

  char* const real = map(PROT_READ | PROT_WRITE);
  char* const seen = std::getenv("FAKE_UNIFIED_MEMORY") != nullptr ? real : map(PROT_NONE);
  std::atomic<size_t> used = 0;
};

Memory& memory() {
  static Memory memory;
  return memory;
}

}  // namespace

void* reserve(size_t bytes) {
  const size_t whole = (bytes + kPage - 1) / kPage * kPage;
  const size_t at = memory().used.fetch_add(whole);
  return at + whole <= kMemory ? memory().seen + at : (std::abort(), nullptr);
}

bool is_device_address(const void* address) {
  return address >= memory().seen && address < memory().seen + kMemory;
}

void* backing(const void* address) {
  return is_device_address(address)
             ? memory().real + (static_cast<const char*>(address) - memory().seen)
             : const_cast<void*>(address);
}

void Event::signal() {
  const std::lock_guard lock(mutex_);
  has_happened_ = true;
  changed_.notify_all();
}

void Event::await() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_happened(); });
}

struct Stream::Queue {
  Queue() { std::thread(&Queue::run, this).detach(); }

  void run() {
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    for (;;) {
      std::unique_lock lock(mutex);
      const bool was_idle = tasks.empty();
      changed.wait(lock, [&] { return !tasks.empty(); });
      const auto task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      if (was_idle) {
        std::this_thread::sleep_for(kLateness);
      }
      task();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> tasks;
};

Stream& Stream::get(int64_t id) {
  static auto* const streams = new Stream[kStreams];
  return streams[id];
}

void Stream::synchronize_all() {
  for (int64_t id = 0; id < kStreams; ++id) {
    if (get(id).queue_ != nullptr) {
      get(id).synchronize();
    }
  }
}

void Stream::launch(std::function<void()> task) {
  if (queue_ == nullptr) {
    static std::mutex making;
    static Queue* last = nullptr;
    const char* connections = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    const bool shares = connections != nullptr && std::string_view(connections) == "1";
    const std::lock_guard lock(making);
    if (queue_ == nullptr) {
      queue_ = last = shares && last != nullptr ? last : new Queue;
    }
  }
  Queue& queue = *queue_;
  const std::lock_guard lock(queue.mutex);
  queue.tasks.push_back(std::move(task));
  queue.changed.notify_one();
}

EventPtr Stream::record() {
  auto event = std::make_shared<Event>();
  launch([event] { event->signal(); });
  return event;
}

}  // namespace fake
