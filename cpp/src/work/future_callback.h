// Runs a future's callbacks, and knows which one a thread is in. The engine decides their order.
#pragma once

#include <bridge.h>

#include <functional>
#include <memory>
#include <optional>

namespace ucc_rs {

// The collective that a future follows, directly or down a chain.
struct FutureRoot {
  rust::Box<bridge::FutureRoot> call;
  bridge::Caller poster;
};
using RootPtr = std::shared_ptr<const FutureRoot>;

// The code that this thread is running.
bridge::Caller current_caller();

// A callback that has a place among the collectives, from now until its body has returned. The
// last reference is never dropped under a lock.
class FutureCallback : public std::enable_shared_from_this<FutureCallback> {
 public:
  // The body of one that is not `is_seen` completes the root's future.
  FutureCallback(const FutureRoot& root, bool is_seen, std::function<void()> body);

  // One of these is called, once. The second uses the pool.
  void run();
  void run_in_turn();

  // Called by the engine, under its locks.
  void start();

 private:
  void run_body();

  std::function<void()> body_;
  std::optional<rust::Box<bridge::Reservation>> reservation_;
  std::shared_ptr<FutureCallback> engine_reference_;
};

// While this lives, what the thread posts comes from `caller`.
class CallerScope {
 public:
  explicit CallerScope(bridge::Caller caller, const bridge::Reservation* reservation = nullptr);
  ~CallerScope();
  CallerScope(const CallerScope&) = delete;
  CallerScope& operator=(const CallerScope&) = delete;

 private:
  const bridge::Caller outer_caller_;
  const bridge::Reservation* const outer_reservation_;
};

// Encloses completing a future within a callback. On another rank that future's C++ callbacks may
// run inline where they are attached, so they must not count as this callback.
class UnseenScope {
 public:
  // A Python callback that runs meanwhile turns it off again.
  explicit UnseenScope(bool runs_unseen = true);
  ~UnseenScope();
  UnseenScope(const UnseenScope&) = delete;
  UnseenScope& operator=(const UnseenScope&) = delete;

 private:
  std::optional<CallerScope> as_program_;
  bool was_unseen_ = false;
};

// Encloses a Python callback of a future that is not ours. It keeps this thread's place.
class ForeignScope {
 public:
  ForeignScope();

 private:
  const UnseenScope unseen_{false};
  const CallerScope caller_;
};

// Encloses a wait, without the GIL. `awaited` is the collective that must end first, if it is one.
class WaitScope {
 public:
  explicit WaitScope(const FutureRoot* awaited, bool has_limit = false);
  ~WaitScope();
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;

 private:
  const bridge::Reservation* reservation_ = nullptr;
};

}  // namespace ucc_rs
