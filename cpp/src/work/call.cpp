#include "work/call.h"

#include <ATen/core/jit_type.h>
#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "base/exceptions.h"
#include "base/interpreter.h"
#include "work/pool.h"

namespace ucc_rs {
namespace {

std::atomic<int> interrupted_calls = 0;

int64_t work_result(bridge::Failure failure) {
  using c10d::WorkResult;
  const WorkResult result = failure == bridge::Failure::None      ? WorkResult::SUCCESS
                            : failure == bridge::Failure::Timeout ? WorkResult::TIMEOUT
                                                                  : WorkResult::COMM_ERROR;
  return static_cast<int64_t>(result);
}

}  // namespace

FuturePtr completed_result_future(bridge::Failure failure) {
  const auto make = [&] {
    auto result_future = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
    result_future->markCompleted(work_result(failure));
    return result_future;
  };
  if (failure != bridge::Failure::None) {
    return make();
  }
  // The Flight Recorder asks after every call, so all that succeeded share one future.
  static const FuturePtr* const success = new FuturePtr(make());
  return *success;
}

void RetainedPlan::release_plan() noexcept {
  pool::release(std::move(slot_));
  delete this;
}

Call::~Call() {
  if (retained_) {
    *retained_ = std::move(plan_);
  }
}

RetainedPlan* Call::retain_plan() {
  retained_ = std::make_shared<std::unique_ptr<Plan>>();
  return new RetainedPlan(retained_);
}

void Call::end(bridge::Failure failure, const rust::String& message, int sender) noexcept {
  // Also after a failure, since what was queued until then still writes into the tensors.
  const auto device_error =
      plan_->stream_sync() ? catch_exception([&] { plan_->stream_sync()->end(); }) : std::nullopt;
  const bool is_in_place = resize_guard_.release();
  if (stopwatch_) {
    stopwatch_->stop();
  }
  std::unique_lock lock(mutex_);
  failure_ = failure;
  sender_ = sender;
  if (failure_ != bridge::Failure::None) {
    message_ = std::string(message);
  } else if (device_error) {
    failure_ = bridge::Failure::Other;
    message_ = c10::str(name_, ": ", std::string(*device_error));
  } else if (!is_in_place) {
    failure_ = bridge::Failure::Other;
    message_ = c10::str(name_,
                        ": the storage of a tensor was given other memory while the call was "
                        "pending, so the result is void. Wait for the call first.");
  }
  ended_.store(true, std::memory_order_release);
  if (interrupted_) {
    --interrupted_calls;
  }
  must_notify_ = profiled_ || future_ || result_future_;

  // A thread in wait() calls notify() itself, which saves waking another.
  const bool needs_thread = must_notify_ && waiters_ == 0;
  if (!needs_thread && (!detached_ || waiters_ > 0)) {
    // Not the last reference: neither the Work nor a waiter gives up its own without the mutex.
    engine_reference_.reset();
    return;
  }
  auto self = std::move(engine_reference_);
  lock.unlock();
  if (needs_thread) {
    pool::submit([self = std::move(self)] { self->notify(); });
  } else {
    pool::release(std::move(self));
  }
}

float Call::duration() const {
  TORCH_CHECK(stopwatch_, "This ", name_, kNotTimed);
  TORCH_CHECK(ended(), "This ", name_,
              " has not completed. Call wait() before asking for its duration.");
  return stopwatch_->milliseconds();
}

void Call::detach() {
  const std::lock_guard lock(mutex_);
  detached_ = true;
}

// Must run before the user can see that the call has ended. The user may stop the profiler next,
// which crashes if another thread is still writing its record.
void Call::record_end() {
  if (profiled_) {
    const WithoutGil released;
    std::call_once(end_recorded_, [&] { std::exchange(on_end_, nullptr)(); });
  }
}

// Completes the profiler's event and the futures. A thread that `may_block` waits for them anyway.
void Call::notify(bool may_block) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(must_notify_, false)) {
    return;
  }
  const FuturePtr result_future = result_future_;
  const bool future_is_pending = future_is_pending_;
  const auto completion = std::move(completion_);
  const bool prefers_here = may_block && future_asker_ == std::this_thread::get_id();
  lock.unlock();

  record_end();
  // This thread may be waiting inside a callback. The callbacks that it runs here are not that one.
  const CallerScope scope(bridge::Caller{});
  if (result_future) {
    result_future->markCompleted(work_result(failure_));
  }
  if (completion) {
    completion->run_in_turn(prefers_here);
  } else if (future_is_pending) {
    complete_future();
  }
}

bool Call::test() {
  if (!ended() && !(*request_)->test()) {
    return false;
  }
  require_ended();
  record_end();
  if (plan_->stream_sync() != nullptr && !plan_->stream_sync()->is_done()) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  return !future_ || future_->completed();
}

void Call::start_timeout() {
  if (!ended()) {
    (*request_)->start_timeout();
  }
}

bool Call::wait(std::optional<std::chrono::milliseconds> limit) {
  if (!limit) {
    start_timeout();
  }
  if (!ended() && !drive(limit)) {
    return false;
  }
  record_end();
  if (plan_->stream_sync() != nullptr) {
    plan_->stream_sync()->block_current_stream();
  }
  std::unique_lock lock(mutex_);
  const bool must_notify = must_notify_;
  const FuturePtr future = future_;
  lock.unlock();
  if (must_notify) {
    notify(/*may_block=*/!limit && is_program(current_caller()));
  }
  // Users read the future's value straight after wait().
  if (future && !future->completed()) {
    await_future(*future);
  }
  return true;
}

// The future may be waiting for its turn, behind a callback that waits for peers.
void Call::await_future(c10::ivalue::Future& future) {
  const WithoutGil released;
  const WaitScope scope(awaited_root().get());
  const auto has_turn = [&] {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kWaitSlice, [&] { return completing_future_; });
  };
  while (!has_turn() && !future.completed()) {
    check_signals();
  }
  future.wait();
}

bool Call::any_interrupted() {
  return interrupted_calls > 0;
}

bool Call::drive(std::optional<std::chrono::milliseconds> limit) {
  using Clock = std::chrono::steady_clock;
  const WithoutGil released;
  const WaitScope scope(awaited_root().get(), limit.has_value());
  std::unique_lock lock(mutex_);
  ++waiters_;
  lock.unlock();
  bool saw_end = false;
  // end() leaves notify() to a waiter. One that gives up passes that on to the pool.
  const auto leave = c10::make_scope_exit([&] {
    lock.lock();
    if (--waiters_ == 0 && must_notify_ && !saw_end) {
      pool::submit([self = shared_from_this()] { self->notify(); });
    }
  });
  const auto began = limit ? Clock::now() : Clock::time_point();
  auto slice = std::min(kWaitSlice, limit.value_or(kWaitSlice));
  while (!(*request_)->wait(std::chrono::nanoseconds(slice).count())) {
    try {
      check_signals();
    } catch (const std::exception&) {
      const std::lock_guard relocked(mutex_);
      if (!ended() && !std::exchange(interrupted_, true)) {
        ++interrupted_calls;
      }
      throw;
    }
    if (limit) {
      const auto spent = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - began);
      if (spent >= *limit) {
        return false;
      }
      slice = std::min(kWaitSlice, *limit - spent);
    }
  }
  require_ended();
  saw_end = true;
  return true;
}

// In a forked child the engine fails the parent's requests without calling end().
void Call::require_ended() const {
  TORCH_CHECK_WITH(DistBackendError, ended(), std::string((*request_)->error()));
}

std::exception_ptr Call::error() const {
  return failed() ? std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, message_)) : nullptr;
}

RootPtr Call::future_root() const {
  return team_ ? std::make_shared<FutureRoot>(team_->future_root(**request_), poster_) : nullptr;
}

// Only a callback's wait needs it.
RootPtr Call::awaited_root() const {
  return current_caller().callback != 0 ? future_root() : nullptr;
}

FuturePtr Call::future() {
  start_timeout();
  // Destroyed after the unlock, if it is not needed after all.
  std::shared_ptr<FutureCallback> completion;
  // test() hands a small receive to the progress thread, as the user may never wait for it.
  // Only Python's callbacks post collectives, so only a caller with the GIL makes a reservation.
  // That spares DDP's built-in reducer a switch of threads between its buckets.
  if (!ended() && !(*request_)->test() && team_ && holds_gil()) {
    completion =
        std::make_shared<FutureCallback>(*future_root(), /*is_seen=*/false,
                                         [self = shared_from_this()] { self->complete_future(); });
  }
  std::unique_lock lock(mutex_);
  if (future_) {
    return future_;
  }
  future_ = c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(),
      plan_->stream_sync() != nullptr ? std::vector{plan_->device()} : std::vector<c10::Device>());
  if (ended()) {
    lock.unlock();
    complete_future();
  } else {
    future_is_pending_ = true;
    completion_ = std::move(completion);
    future_asker_ = std::this_thread::get_id();
  }
  return future_;
}

void Call::complete_future() {
  record_end();
  std::unique_lock lock(mutex_);
  completing_future_ = true;
  lock.unlock();
  changed_.notify_all();
  if (failed()) {
    future_->setError(error());
  } else if (const StreamSync* sync = plan_->stream_sync()) {
    // The future records its event on the current stream, if it has a storage on that device.
    const auto guard = sync->enter_after_end();
    future_->markCompleted(c10::IValue(plan_->value()), sync->storages());
  } else {
    future_->markCompleted(c10::IValue(plan_->value()));
  }
}

FuturePtr Call::result_future() {
  if (!ended()) {
    const std::lock_guard lock(mutex_);
    if (!ended()) {
      if (!result_future_) {
        result_future_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
      }
      return result_future_;
    }
  }
  return completed_result_future(failure_);
}

}  // namespace ucc_rs
