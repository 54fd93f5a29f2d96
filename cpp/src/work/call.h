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
#include <thread>

#include "tensors/plan.h"
#include "tensors/resize_guard.h"
#include "work/future_callback.h"
#include "work/stopwatch.h"

namespace ucc_rs {

using TeamPtr = std::shared_ptr<const bridge::Team>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// A finished future of the c10d::WorkResult that stands for `failure`.
FuturePtr completed_result_future(bridge::Failure failure);

// Keeps a plan's memory beyond its call, while the network may still read it.
class RetainedPlan {
 public:
  using Slot = std::shared_ptr<std::unique_ptr<Plan>>;
  explicit RetainedPlan(Slot slot) : slot_(std::move(slot)) {}

  // Deletes this. It is safe under an engine lock.
  void release_plan() noexcept;

 private:
  Slot slot_;
};

// Destroying a call releases the user's tensors, which may take the GIL. So the last reference is
// never dropped under a lock: it goes with the Work if that outlives the call, and else to the
// pool.
//
// end() takes `mutex_` under an engine lock. Whoever holds `mutex_` therefore neither enters the
// engine nor takes the GIL.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // `team` is null for point-to-point calls, which are not ordered with the collectives.
  Call(const char* name, std::unique_ptr<Plan> plan, TeamPtr team)
      : name_(name), plan_(std::move(plan)), team_(std::move(team)), poster_(current_caller()) {}
  ~Call();

  const char* name() const { return name_; }
  const Plan& plan() const { return *plan_; }

  // Runs once the call has ended, outside the engine. Set before posting.
  void on_end(std::function<void()> callback) {
    on_end_ = std::move(callback);
    profiled_ = true;
  }

  // Until the call ends. Set before posting, by any call whose caller goes on meanwhile.
  void forbid_resizing() {
    resize_guard_.hold(plan_->inputs());
    resize_guard_.hold(plan_->results());
  }

  // For a message, before posting: see the engine's Owner::follows_gloo. Its timeout then starts
  // with a wait that has no limit of its own, or when its future is asked for.
  void follow_gloo() { follows_gloo_ = true; }

  // Set before posting.
  void time(Stopwatch::LastEnd last_end) { stopwatch_.emplace(std::move(last_end)); }
  // In milliseconds. Throws unless the call was timed, and has ended.
  float duration() const;

  // Hands the call to the engine: `post` takes the call's handle and returns its request.
  template <typename Post>
  void start(const Post& post) {
    const StreamSync* sync = plan_->stream_sync();
    engine_reference_ = shared_from_this();
    request_.emplace(
        post({this, plan_.get(), sync ? sync->device_stream() : nullptr, poster_, follows_gloo_}));
  }

  // Called by the engine, at most once and before end().
  RetainedPlan* retain_plan();

  // Called by the engine, exactly once. `sender` is negative unless a receive has succeeded.
  void end(bridge::Failure failure, const rust::String& message, int sender) noexcept;

  // Called when the Work is destroyed, after which the engine holds the last reference.
  void detach();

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
  FuturePtr result_future();

  // Null for a point-to-point call.
  RootPtr future_root() const;

 private:
  void start_timeout();
  void complete_future();
  RootPtr awaited_root() const;
  bool drive(std::optional<std::chrono::milliseconds> limit);
  void await_future(c10::ivalue::Future& future);
  void require_ended() const;
  void record_end();
  void notify(bool may_block = false);

  const char* const name_;
  std::unique_ptr<Plan> plan_;
  ResizeGuard resize_guard_;
  // Where the plan goes when the call is destroyed, if it has been retained.
  RetainedPlan::Slot retained_;
  const TeamPtr team_;
  const bridge::Caller poster_;
  std::shared_ptr<Call> engine_reference_;

  // Set before the call starts.
  bool follows_gloo_ = false;
  bool profiled_ = false;
  std::optional<Stopwatch> stopwatch_;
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
  FuturePtr result_future_;
  int waiters_ = 0;
  // The future was asked for before the call ended. `completion_`, if set, completes it in order
  // with the group's callbacks.
  bool future_is_pending_ = false;
  std::shared_ptr<FutureCallback> completion_;
  std::thread::id future_asker_;
  // The call has ended, and its profiler event or its futures have yet to be completed.
  bool must_notify_ = false;
  bool detached_ = false;
  bool interrupted_ = false;
  bool completing_future_ = false;
};

}  // namespace ucc_rs
