#include "pool.h"

#include <pthread.h>

#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

namespace ucc_rs::pool {
namespace {

// Long enough for a thread to survive from one training step to the next.
constexpr std::chrono::seconds kIdleLifetime{2};

struct State {
  std::mutex mutex;
  std::condition_variable work_arrived;
  std::condition_variable thread_ended;
  std::deque<std::function<void()>> jobs;
  std::vector<std::shared_ptr<void>> released;
  // Each thread that ends joins the one that ended before it.
  std::optional<pthread_t> last_ended;
  int threads = 0;
  // Threads that are starting or waiting, and so will look at the queue.
  int available = 0;
  int retirers = 0;
  bool releasing = false;
  bool stopped = false;
};

thread_local bool is_pool_thread = false;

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

// Keeps one thread available while jobs wait. The mutex is held.
void staff(State& pool) {
  if (pool.jobs.empty() || pool.stopped) {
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

void* serve(void* shared) {
  State& pool = *static_cast<State*>(shared);
  is_pool_thread = true;
  pthread_setname_np(pthread_self(), "ucc_rs-futures");
  std::unique_lock lock(pool.mutex);
  while (true) {
    pool.work_arrived.wait_for(lock, kIdleLifetime, [&] {
      return !pool.jobs.empty() || pool.retirers > 0 || pool.stopped;
    });
    --pool.available;
    if (pool.jobs.empty() || pool.stopped) {
      break;
    }
    auto job = std::exchange(pool.jobs.front(), nullptr);
    pool.jobs.pop_front();
    staff(pool);
    lock.unlock();
    run_job(std::move(job));
    lock.lock();
    ++pool.available;
  }
  --pool.threads;
  const auto previous = std::exchange(pool.last_ended, pthread_self());
  pool.thread_ended.notify_all();
  lock.unlock();
  if (previous) {
    pthread_join(*previous, nullptr);
  }
  return nullptr;
}

// One job releases everything, or a burst would start a thread for each object that awaits the GIL.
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
  staff(pool);
}

void release(std::shared_ptr<void> object) {
  State& pool = state();
  const std::lock_guard lock(pool.mutex);
  pool.released.push_back(std::move(object));
  if (!std::exchange(pool.releasing, true)) {
    pool.jobs.emplace_back([&pool] { release_all(pool); });
    staff(pool);
  }
}

void retire(std::chrono::milliseconds limit) {
  State& pool = state();
  std::unique_lock lock(pool.mutex);
  ++pool.retirers;
  pool.work_arrived.notify_all();
  pool.thread_ended.wait_for(lock, limit, [&] { return pool.threads <= (is_pool_thread ? 1 : 0); });
  --pool.retirers;
  const auto last = std::exchange(pool.last_ended, std::nullopt);
  lock.unlock();
  if (last) {
    pthread_join(*last, nullptr);
  }
}

void stop(std::chrono::milliseconds limit) {
  retire(limit);
  State& pool = state();
  const std::lock_guard lock(pool.mutex);
  pool.stopped = true;
  pool.work_arrived.notify_all();
}

}  // namespace ucc_rs::pool
