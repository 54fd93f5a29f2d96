#include "bridge/store_caller.h"

#include <pthread.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <optional>

#include "base/interpreter.h"

namespace ucc_rs {
namespace {

// A call gets this long even if the group's time is up, as the error's details come from the store.
constexpr std::chrono::milliseconds kLastAnswer{1000};

std::chrono::milliseconds since(std::chrono::steady_clock::time_point then) {
  return std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - then);
}

}  // namespace

struct StoreCaller::Desk {
  void serve() {
    pthread_setname_np(pthread_self(), "ucc_rs-store");
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return task || is_closed; });
      if (!task) {
        return;
      }
      auto taken = std::exchange(task, std::nullopt);
      lock.unlock();
      (*taken)(*store);
      lock.lock();
    }
  }

  c10::intrusive_ptr<c10d::Store> store;
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<std::packaged_task<void(c10d::Store&)>> task;
  bool is_closed = false;
};

StoreCaller::StoreCaller(c10::intrusive_ptr<c10d::Store> store, std::chrono::milliseconds timeout)
    : desk_(std::make_shared<Desk>()), timeout_(timeout) {
  desk_->store = std::move(store);
  try {
    thread_ = std::thread([desk = desk_] { desk->serve(); });
  } catch (const std::system_error&) {
    // The calls then run on the caller's thread, so that the others still hear from this rank.
  }
}

StoreCaller::~StoreCaller() {
  if (!thread_.joinable()) {
    return;
  }
  std::unique_lock lock(desk_->mutex);
  desk_->is_closed = true;
  lock.unlock();
  desk_->changed.notify_one();
  if (is_stuck_) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void StoreCaller::call(Request request) {
  if (!thread_.joinable()) {
    return request(*desk_->store);
  }
  if (!is_stuck_) {
    std::unique_lock lock(desk_->mutex);
    auto answer = desk_->task.emplace(std::move(request)).get_future();
    lock.unlock();
    desk_->changed.notify_one();
    const auto asked = std::chrono::steady_clock::now();
    while (!is_stuck_) {
      if (answer.wait_for(kWaitSlice) == std::future_status::ready) {
        return answer.get();
      }
      is_stuck_ = is_interrupted() || (since(began_) >= timeout_ && since(asked) >= kLastAnswer);
    }
  }
  throw std::runtime_error(c10::str("it did not answer within the group's timeout of ",
                                    timeout_.count(), " ms, so its host is stopped or cut off"));
}

bool StoreCaller::is_interrupted() noexcept {
  try {
    if (!interruption_) {
      check_signals();
    }
  } catch (...) {
    interruption_ = std::current_exception();
  }
  return interruption_ != nullptr;
}

}  // namespace ucc_rs
