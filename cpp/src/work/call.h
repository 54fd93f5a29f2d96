// One call in flight, shared between the engine and the user's Work.
#pragma once

#include <ATen/core/ivalue.h>
#include <bridge.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "tensors/plan.h"
#include "work/future_callback.h"

namespace ucc_rs {

using TeamPtr = std::shared_ptr<const bridge::Team>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// Destroying a call releases the user's tensors, which may take the GIL. So the last reference is
// never dropped under a lock: it goes with the Work if that outlives the call, and else to the
// pool.
//
// end() takes `mutex_` under an engine lock. Whoever holds `mutex_` therefore neither enters the
// engine nor takes the GIL.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // `team` is null for point-to-point calls, which have no place in the group's order.
  Call(const char* name, std::unique_ptr<Plan> plan, TeamPtr team)
      : name_(name), plan_(std::move(plan)), team_(std::move(team)), poster_(current_caller()) {}

  const char* name() const { return name_; }
  Plan& plan() const { return *plan_; }

  // Runs once the call has ended, outside the engine. Set before posting.
  void on_end(std::function<void()> callback) {
    on_end_ = std::move(callback);
    profiled_ = true;
  }

  // Hands the call to the engine: `post` takes the call's handle and returns its request.
  template <typename Post>
  void start(const Post& post) {
    engine_reference_ = shared_from_this();
    request_.emplace(post(reinterpret_cast<size_t>(this)));
  }

  // Called by the engine, exactly once.
  void end(const bridge::Status& status);

  // The Work is gone.
  void abandon();

  // Both drive progress. wait() returns false if `limit` ran out. On an accelerator, test() asks
  // whether the device has the result, and wait() only orders the current stream after it.
  bool test();
  bool wait(std::optional<std::chrono::milliseconds> limit);

  // Whether a call of this process is still pending although Ctrl-C ended a wait for it.
  static bool any_interrupted();

  bool ended() const { return ended_.load(std::memory_order_acquire); }
  bool failed() const { return ended() && failure_ != bridge::Failure::None; }
  // Null unless the call has failed.
  std::exception_ptr error() const;
  // Negative unless a receive has succeeded.
  int sender() const { return ended() ? sender_ : -1; }

  // The future of the result tensors, and that of a c10d::WorkResult.
  FuturePtr future();
  FuturePtr verdict();

  // Null for a point-to-point call.
  RootPtr future_root() const;

 private:
  void complete_future();
  RootPtr awaited_root() const;
  bool drive(std::optional<std::chrono::milliseconds> limit);
  void note_interruption();
  void await_future(c10::ivalue::Future& future);
  void require_ended() const;
  void record_end();
  void settle();
  int64_t work_result() const;

  const char* const name_;
  const std::unique_ptr<Plan> plan_;
  const TeamPtr team_;
  const bridge::Caller poster_;
  std::shared_ptr<Call> engine_reference_;

  // Set before the call starts.
  bool profiled_ = false;
  std::function<void()> on_end_;
  std::once_flag end_recorded_;

  // Set before anyone but the engine knows of the call.
  std::optional<rust::Box<bridge::Request>> request_;

  // The flag publishes the fields below it, which then never change.
  std::atomic<bool> ended_ = false;
  bridge::Failure failure_ = bridge::Failure::None;
  int sender_ = -1;
  std::string message_;

  std::mutex mutex_;
  std::condition_variable changed_;
  FuturePtr future_;
  FuturePtr verdict_;
  int waiters_ = 0;
  // Whether the future was asked for before the call ended, and if it has a place, what completes
  // it.
  bool owes_future_ = false;
  std::shared_ptr<FutureCallback> completion_;
  // Something is left for settle() to do.
  bool unsettled_ = false;
  bool abandoned_ = false;
  bool interrupted_ = false;
  bool completing_future_ = false;
};

}  // namespace ucc_rs
