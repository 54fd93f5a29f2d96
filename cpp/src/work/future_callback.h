// Runs a future's callbacks, and knows which one a thread is in. The engine decides their order.
//
// A callback holds a reservation: a position in the order of the group's collectives. An "unseen"
// callback (see docs/callbacks.md) was attached without our knowledge, from C++ for example.
#pragma once

#include <bridge.h>
#include <c10/macros/Macros.h>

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

// Whether that is outside any callback.
inline bool is_program(bridge::Caller caller) {
  return caller.callback == 0 && !caller.follows_message && !caller.is_foreign;
}

// Says that Python has attached a callback to a future that is not ours.
void note_foreign_callback();

// A callback that holds a reservation, from now until its body has returned. The
// last reference is never dropped under a lock.
class FutureCallback : public std::enable_shared_from_this<FutureCallback> {
 public:
  // If not `is_seen`, `body` completes the root's future, and so runs its unseen callbacks.
  FutureCallback(const FutureRoot& root, bool is_seen, std::function<void()> body);

  // Call exactly one of these: to run the body on this thread, or on the pool when its turn comes.
  // If its turn comes at once, one that `prefers_here` spares the switch of threads, unless a
  // foreign callback could then run here and wait for this very thread.
  void run();
  void run_in_turn(bool prefers_here = false);

  // The engine calls this, under its locks, when that turn has come.
  void submit() noexcept;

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
  C10_DISABLE_COPY_AND_ASSIGN(CallerScope);

  // For a Python callback of a future that is not ours. It keeps this thread's reservation.
  static CallerScope foreign();

 private:
  const bridge::Caller outer_caller_;
  const bridge::Reservation* const outer_reservation_;
};

// Held while a callback completes a future. On another rank that future's C++ callbacks may
// run inline where they are attached, so they must not count as this callback.
class UnseenScope {
 public:
  // A Python callback that runs meanwhile turns it off again.
  explicit UnseenScope(bool runs_unseen = true);
  ~UnseenScope();
  C10_DISABLE_COPY_AND_ASSIGN(UnseenScope);

 private:
  std::optional<CallerScope> as_program_;
  bool was_unseen_ = false;
};

// Held around a wait, without the GIL. `awaited` is null unless a collective must end first.
class WaitScope {
 public:
  explicit WaitScope(const FutureRoot* awaited, bool has_limit = false);
  ~WaitScope();
  C10_DISABLE_COPY_AND_ASSIGN(WaitScope);

 private:
  const bridge::Reservation* reservation_ = nullptr;
};

}  // namespace ucc_rs
