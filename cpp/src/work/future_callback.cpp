#include "work/future_callback.h"

#include <atomic>
#include <utility>

#include "base/interpreter.h"
#include "work/pool.h"

namespace ucc_rs {
namespace {

thread_local bridge::Caller running_caller{};
// Null unless `running_caller` is a callback with a reservation.
thread_local const bridge::Reservation* running_reservation = nullptr;
// The callback that this thread is making ready and would run itself, until its turn has come.
thread_local const FutureCallback* wanted_here = nullptr;
std::atomic<bool> has_foreign_callbacks = false;

}  // namespace

void note_foreign_callback() {
  has_foreign_callbacks = true;
}

bridge::Caller current_caller() {
  return running_caller;
}

FutureCallback::FutureCallback(const FutureRoot& root, bool is_seen, std::function<void()> body)
    : body_(std::move(body)), reservation_(root.call->reserve(is_seen, running_caller)) {}

void FutureCallback::run() {
  (*reservation_)->start();
  run_body();
}

void FutureCallback::run_in_turn(bool prefers_here) {
  engine_reference_ = shared_from_this();
  prefers_here &= !has_foreign_callbacks;
  wanted_here = prefers_here ? this : nullptr;
  (*reservation_)->ready(*this);
  if (std::exchange(wanted_here, nullptr) == nullptr && prefers_here) {
    std::exchange(engine_reference_, nullptr)->run_body();
  }
}

void FutureCallback::submit() noexcept {
  if (wanted_here == this) {
    wanted_here = nullptr;
    return;
  }
  pool::submit([self = std::move(engine_reference_)] { self->run_body(); });
}

void FutureCallback::run_body() {
  // The reservation is dropped first, since destroying the body may wait for the GIL.
  const auto body = std::exchange(body_, nullptr);
  const auto reservation = std::move(*reservation_);
  const CallerScope scope(
      {.callback = reservation->id(), .follows_message = false, .is_foreign = false},
      &*reservation);
  body();
}

CallerScope::CallerScope(bridge::Caller caller, const bridge::Reservation* reservation)
    : outer_caller_(std::exchange(running_caller, caller)),
      outer_reservation_(std::exchange(running_reservation, reservation)) {}

CallerScope::~CallerScope() {
  running_caller = outer_caller_;
  running_reservation = outer_reservation_;
}

UnseenScope::UnseenScope(bool runs_unseen) {
  if (running_reservation != nullptr) {
    was_unseen_ = running_reservation->set_runs_unseen(runs_unseen);
  } else {
    as_program_.emplace(bridge::Caller{});
  }
}

UnseenScope::~UnseenScope() {
  if (!as_program_) {
    running_reservation->set_runs_unseen(was_unseen_);
  }
}

CallerScope CallerScope::foreign() {
  return CallerScope(
      {.callback = running_caller.callback, .follows_message = false, .is_foreign = true},
      running_reservation);
}

WaitScope::WaitScope(const FutureRoot* awaited, bool has_limit) {
  pool::note_blocked();
  if (running_reservation != nullptr && awaited != nullptr &&
      awaited->poster.callback != running_caller.callback) {
    running_reservation->begin_wait(*awaited->call, has_limit);
    reservation_ = running_reservation;
  }
}

WaitScope::~WaitScope() {
  if (reservation_ != nullptr) {
    reservation_->end_wait();
  }
  // The exiting thread joins the pool's threads, so they must not hang.
  if (!pool::has_this_thread()) {
    hang_if_exiting();
  }
}

}  // namespace ucc_rs
