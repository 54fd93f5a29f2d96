#include "work/call.h"

#include <ATen/core/jit_type.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "base/attempt.h"
#include "base/interpreter.h"
#include "work/pool.h"

namespace ucc_rs {
namespace {

std::atomic<int> interrupted_calls = 0;

FuturePtr completed_verdict(int64_t result) {
  auto verdict = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  verdict->markCompleted(result);
  return verdict;
}

}  // namespace

void Call::end(const bridge::Status& status) {
  // Also after a failure, since what was queued until then still writes into the tensors.
  rust::String device_error;
  const bool is_ordered = !plan_->order() || attempt(device_error, [&] { plan_->order()->end(); });
  std::unique_lock lock(mutex_);
  failure_ = status.failure;
  sender_ = static_cast<int>(status.sender);
  if (failure_ != bridge::Failure::None) {
    message_ = std::string(status.message);
  } else if (!is_ordered) {
    failure_ = bridge::Failure::Other;
    message_ = c10::str(name_, ": ", std::string(device_error));
  }
  ended_.store(true, std::memory_order_release);
  if (interrupted_) {
    --interrupted_calls;
  }
  unsettled_ = profiled_ || future_ || verdict_;

  // A thread in wait() settles the call itself, which saves waking another.
  const bool needs_thread = unsettled_ && waiters_ == 0;
  if (!needs_thread && !abandoned_) {
    // Not the last reference: the Work cannot give up its own without the mutex.
    engine_reference_.reset();
    return;
  }
  auto self = std::move(engine_reference_);
  lock.unlock();
  if (needs_thread) {
    pool::submit([self = std::move(self)] { self->settle(); });
  } else {
    pool::release(std::move(self));
  }
}

void Call::abandon() {
  const std::lock_guard lock(mutex_);
  abandoned_ = true;
}

// Whoever lets the user see the end comes through here first. The user may stop the profiler next,
// which crashes if another thread is still writing its record.
void Call::record_end() {
  if (profiled_) {
    const WithoutGil released;
    std::call_once(end_recorded_, [&] { std::exchange(on_end_, nullptr)(); });
  }
}

void Call::settle() {
  std::unique_lock lock(mutex_);
  if (!std::exchange(unsettled_, false)) {
    return;
  }
  const FuturePtr verdict = verdict_;
  const bool owes_future = owes_future_;
  const auto completion = std::move(completion_);
  lock.unlock();

  record_end();
  // A thread that waits within one callback may get here, and run others.
  const CallerScope scope(bridge::Caller{});
  if (verdict) {
    verdict->markCompleted(work_result());
  }
  if (completion) {
    completion->run_in_turn();
  } else if (owes_future) {
    complete_future();
  }
}

bool Call::test() {
  if (!ended() && !(*request_)->test()) {
    return false;
  }
  require_ended();
  record_end();
  if (plan_->order() != nullptr && !plan_->order()->is_done()) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  return !future_ || future_->completed();
}

bool Call::wait(std::optional<std::chrono::milliseconds> limit) {
  if (!ended() && !drive(limit)) {
    return false;
  }
  record_end();
  if (plan_->order() != nullptr) {
    plan_->order()->hold_current_stream();
  }
  std::unique_lock lock(mutex_);
  const bool unsettled = unsettled_;
  const FuturePtr future = future_;
  lock.unlock();
  if (unsettled) {
    settle();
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

void Call::note_interruption() {
  const std::lock_guard lock(mutex_);
  if (!ended() && !std::exchange(interrupted_, true)) {
    ++interrupted_calls;
  }
}

bool Call::any_interrupted() {
  return interrupted_calls > 0;
}

bool Call::drive(std::optional<std::chrono::milliseconds> limit) {
  struct Waiter {
    explicit Waiter(Call& call) : call(call) {
      const std::lock_guard lock(call.mutex_);
      ++call.waiters_;
    }
    // A waiter that leaves early may have been counted on by an end() that it did not see.
    ~Waiter() {
      const std::lock_guard lock(call.mutex_);
      if (--call.waiters_ == 0 && call.unsettled_ && !saw_end) {
        pool::submit([self = call.shared_from_this()] { self->settle(); });
      }
    }
    Call& call;
    bool saw_end = false;
  };

  using Clock = std::chrono::steady_clock;
  const WithoutGil released;
  const WaitScope scope(awaited_root().get(), limit.has_value());
  Waiter waiter(*this);
  const auto began = limit ? Clock::now() : Clock::time_point();
  auto slice = std::min(kWaitSlice, limit.value_or(kWaitSlice));
  while (!(*request_)->wait(std::chrono::nanoseconds(slice).count())) {
    try {
      check_signals();
    } catch (const std::exception&) {
      note_interruption();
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
  waiter.saw_end = true;
  return true;
}

// In a forked child the engine fails the parent's requests without calling end().
void Call::require_ended() const {
  TORCH_CHECK_WITH(DistBackendError, ended(), std::string((*request_)->error()));
}

std::exception_ptr Call::error() const {
  if (!failed()) {
    return nullptr;
  }
  return std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, message_));
}

int64_t Call::work_result() const {
  using c10d::WorkResult;
  const WorkResult result = failure_ == bridge::Failure::None      ? WorkResult::SUCCESS
                            : failure_ == bridge::Failure::Timeout ? WorkResult::TIMEOUT
                                                                   : WorkResult::COMM_ERROR;
  return static_cast<int64_t>(result);
}

RootPtr Call::future_root() const {
  return team_ ? std::make_shared<FutureRoot>(team_->future_root(**request_), poster_) : nullptr;
}

// Only a callback's wait needs it.
RootPtr Call::awaited_root() const {
  return current_caller().callback != 0 ? future_root() : nullptr;
}

FuturePtr Call::future() {
  // Destroyed after the unlock, if it is not needed after all.
  std::shared_ptr<FutureCallback> completion;
  // Nobody may ever wait, and asking is what hands a small receive to the background thread.
  // Callbacks that post collectives come from Python. DDP's built-in reducer, which asks without
  // the GIL, is spared the wait for a thread between its buckets.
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
      plan_->order() != nullptr ? std::vector{plan_->device()} : std::vector<c10::Device>());
  if (ended()) {
    lock.unlock();
    complete_future();
  } else {
    owes_future_ = true;
    completion_ = std::move(completion);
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
  } else if (const StreamOrder* order = plan_->order()) {
    // The future records its event on the current stream, if it has a storage on that device.
    const c10::StreamGuard guard(order->queue()->stream());
    future_->markCompleted(c10::IValue(at::TensorList(plan_->results())), order->storages());
  } else {
    future_->markCompleted(c10::IValue(at::TensorList(plan_->results())));
  }
}

FuturePtr Call::verdict() {
  if (!ended()) {
    const std::lock_guard lock(mutex_);
    if (!ended()) {
      if (!verdict_) {
        verdict_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
      }
      return verdict_;
    }
  }
  if (failed()) {
    return completed_verdict(work_result());
  }
  // The Flight Recorder asks after every call, so all that succeeded share one answer.
  static const FuturePtr* const success = new FuturePtr(completed_verdict(work_result()));
  return *success;
}

}  // namespace ucc_rs
