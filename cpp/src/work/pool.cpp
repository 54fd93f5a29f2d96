#include "work/pool.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <deque>
#include <fstream>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/interpreter.h"

namespace ucc_rs::pool {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough for a thread to survive from one training step to the next.
constexpr std::chrono::seconds kIdleLifetime{2};

// How long jobs wait behind the newest running one before the pool checks whether that is blocked.
constexpr std::chrono::milliseconds kWatchTime{1};

// This many jobs may run at once even if none is blocked, so a busy one holds up no other group.
constexpr int kMinParallelJobs = 4;

// All jobs may sleep briefly on one lock, such as malloc's while it trims a large heap, and more
// threads would not help. So this many further threads are each added only after the longer time.
constexpr int kSlowlyAddedJobs = 12;
constexpr std::chrono::milliseconds kLongWatchTime{25};

// A job may also wait by spinning. So it counts as blocked if no job has started or ended for this
// long, times the number that are running.
constexpr std::chrono::milliseconds kSpinTime{250};

struct Thread {
  long id;
  clockid_t cpu_clock;
};

struct State {
  std::mutex mutex;
  std::condition_variable work_arrived;
  std::condition_variable thread_ended;
  std::deque<std::function<void()>> jobs;
  std::vector<std::shared_ptr<void>> released;
  // Each thread that ends joins the one that ended before it.
  std::optional<pthread_t> last_ended;
  // The thread that started the last job, until that has ended or blocks.
  const Thread* newest = nullptr;
  uint64_t started_jobs = 0;
  Clock::time_point last_progress;
  int running_jobs = 0;
  int threads = 0;
  // Threads that are starting or waiting, and so will look at the queue.
  int available = 0;
  int joiners = 0;
  // Whether a thread is checking whether `newest` is blocked.
  bool watching = false;
  bool releasing = false;
  bool stopped = false;
};

// Null outside the pool.
thread_local const Thread* this_thread = nullptr;

// Never destroyed, because a thread may outlive static destructors. A forked child has none of the
// threads, and starts afresh.
State& state() {
  static State* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new State; });
    return new State;
  }();
  return *current;
}

void* serve(void* shared);

// While jobs wait, keeps one thread to start them or to watch the newest job. The mutex is held.
void ensure_thread(State& pool) {
  if (pool.jobs.empty() || pool.stopped || (pool.newest && pool.watching)) {
    return;
  }
  pthread_t thread;
  if (pool.available > 0) {
    pool.work_arrived.notify_one();
  } else if (pthread_create(&thread, nullptr, serve, &pool) == 0) {
    ++pool.threads;
    ++pool.available;
  } else if (pool.threads == 0) {
    std::fputs("ucc_rs: cannot start a thread to complete futures. Raise `ulimit -u`.\n", stderr);
  }
}

void run_job(std::function<void()> job) {
  try {
    job();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ucc_rs: a callback failed: %s\n", error.what());
  }
}

int64_t cpu_nanoseconds(const Thread& thread) {
  timespec time{};
  clock_gettime(thread.cpu_clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// True also while it waits for a core.
bool is_runnable(const Thread& thread) {
  std::string stat;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread.id) + "/stat"), stat);
  return stat.find(") R ") != std::string::npos;
}

// Watches the newest job for a moment, and tells whether the next job must start beside it.
bool newest_is_blocked(State& pool, std::unique_lock<std::mutex>& lock) {
  const Thread newest = *pool.newest;
  const uint64_t job = pool.started_jobs;
  const int64_t cpu_before = cpu_nanoseconds(newest);
  ++pool.available;
  const int extra_jobs = pool.running_jobs - kMinParallelJobs;
  const auto time = extra_jobs >= 0 && extra_jobs < kSlowlyAddedJobs ? kLongWatchTime : kWatchTime;
  pool.work_arrived.wait_for(lock, time, [&] { return !pool.newest || pool.stopped; });
  --pool.available;
  if (!pool.newest || pool.started_jobs != job || pool.running_jobs < kMinParallelJobs) {
    return pool.started_jobs == job;
  }
  lock.unlock();
  // A thread that waits for the GIL is not blocked. If it did, it has been woken by now.
  cycle_gil();
  const bool sleeps = !is_runnable(newest) && cpu_nanoseconds(newest) == cpu_before;
  lock.lock();
  return pool.started_jobs == job &&
         (sleeps || Clock::now() - pool.last_progress >= kSpinTime * pool.running_jobs);
}

// Returns true when this thread should start the first job, or false when it should end.
bool await_job(State& pool, std::unique_lock<std::mutex>& lock) {
  const auto deadline = Clock::now() + kIdleLifetime;
  while (!pool.stopped) {
    if (!pool.jobs.empty() && !pool.newest) {
      return true;
    }
    if (!pool.jobs.empty() && !std::exchange(pool.watching, true)) {
      const bool is_blocked = newest_is_blocked(pool, lock);
      pool.watching = false;
      if (is_blocked && !pool.jobs.empty() && !pool.stopped) {
        return true;
      }
    } else if (pool.joiners > 0 || Clock::now() >= deadline) {
      break;
    } else {
      ++pool.available;
      pool.work_arrived.wait_until(lock, deadline);
      --pool.available;
    }
  }
  return false;
}

void* serve(void* shared) {
  State& pool = *static_cast<State*>(shared);
  Thread self{.id = syscall(SYS_gettid), .cpu_clock = {}};
  pthread_getcpuclockid(pthread_self(), &self.cpu_clock);
  this_thread = &self;
  pthread_setname_np(pthread_self(), "ucc_rs-futures");
  std::unique_lock lock(pool.mutex);
  --pool.available;
  while (await_job(pool, lock)) {
    auto job = std::exchange(pool.jobs.front(), nullptr);
    pool.jobs.pop_front();
    pool.newest = &self;
    pool.last_progress = Clock::now();
    ++pool.started_jobs;
    ++pool.running_jobs;
    ensure_thread(pool);
    lock.unlock();
    run_job(std::move(job));
    lock.lock();
    --pool.running_jobs;
    pool.last_progress = Clock::now();
    if (pool.newest == &self) {
      pool.newest = nullptr;
    }
  }
  this_thread = nullptr;
  --pool.threads;
  const auto previous = std::exchange(pool.last_ended, pthread_self());
  pool.thread_ended.notify_all();
  lock.unlock();
  if (previous) {
    pthread_join(*previous, nullptr);
  }
  return nullptr;
}

// One job releases everything, as a burst of objects would otherwise hold up the futures behind it.
void release_all(State& pool) {
  std::unique_lock lock(pool.mutex);
  while (!pool.released.empty() && !pool.stopped) {
    auto objects = std::exchange(pool.released, {});
    lock.unlock();
    objects.clear();
    lock.lock();
  }
  pool.releasing = false;
}

}  // namespace

void submit(std::function<void()> job) {
  State& pool = state();
  const std::lock_guard lock(pool.mutex);
  pool.jobs.push_back(std::move(job));
  ensure_thread(pool);
}

void release(std::shared_ptr<void> object) {
  State& pool = state();
  const std::lock_guard lock(pool.mutex);
  pool.released.push_back(std::move(object));
  if (!std::exchange(pool.releasing, true)) {
    pool.jobs.emplace_back([&pool] { release_all(pool); });
    ensure_thread(pool);
  }
}

bool has_this_thread() {
  return this_thread != nullptr;
}

void note_blocked() {
  if (this_thread == nullptr) {
    return;
  }
  State& pool = state();
  const std::lock_guard lock(pool.mutex);
  if (pool.newest == this_thread) {
    pool.newest = nullptr;
    ensure_thread(pool);
  }
}

void join_threads(std::chrono::milliseconds limit) {
  State& pool = state();
  std::unique_lock lock(pool.mutex);
  ++pool.joiners;
  pool.work_arrived.notify_all();
  pool.thread_ended.wait_for(lock, limit, [&] { return pool.threads <= (this_thread ? 1 : 0); });
  --pool.joiners;
  const auto last = std::exchange(pool.last_ended, std::nullopt);
  lock.unlock();
  if (last) {
    pthread_join(*last, nullptr);
  }
}

void stop(std::chrono::milliseconds limit) {
  join_threads(limit);
  State& pool = state();
  const std::lock_guard lock(pool.mutex);
  pool.stopped = true;
  pool.work_arrived.notify_all();
}

}  // namespace ucc_rs::pool
