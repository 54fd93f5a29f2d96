// Gives a group's collectives the same order on every rank, even when callbacks post some.
#pragma once

#include <bridge.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>

#include "call.h"

namespace ucc_rs {

// DDP hooks such as PowerSGD post collectives from a future's callback, while the main thread posts
// the next bucket's. Left to race, the ranks would pair up different calls. NCCL is safe because it
// runs callbacks at once, and this class gives the same order without blocking anyone: asking for a
// future reserves a turn, what its callbacks post goes in at that turn, and whatever else is posted
// meanwhile is held back until they return.
//
// A callback may also wait for a call that is held back behind it. So once one has been silent for
// a few seconds, everything is let through in the order of arrival.
//
// `mutex_` is taken with the GIL held, and held while entering the engine.
class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  explicit Sequencer(rust::Box<bridge::Team> team);

  const bridge::Team& team() const { return *team_; }

  // The number of collectives posted or refused so far.
  uint64_t count() const { return count_.load(std::memory_order_relaxed); }

  // Returns the call's number. A negative `timeout` stands for the group's.
  uint64_t post(const std::shared_ptr<Call>& call, std::chrono::milliseconds timeout,
                bool blocking);
  void refuse(const char* name);

  // Completes the call's future on the pool, once it has ended and its turn has come.
  void reserve_turn(std::shared_ptr<Call> call);

  // Does what has become possible since a call with a turn ended.
  void advance();

  // Waits at most `limit` for all calls to end, those held back included.
  bool drain(std::chrono::milliseconds limit);

  // If this thread is running callbacks, records that they are not stuck behind their own turn.
  static void note_waiting_for_peers();

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    enum class Kind { kPost, kRefusal, kTurn, kRunningTurn };

    Kind kind;
    std::shared_ptr<Call> call = nullptr;
    const char* name = nullptr;
    std::chrono::milliseconds timeout{};
  };
  using Entries = std::list<Entry>;

  struct Turn {
    Sequencer* sequencer;
    Entries::iterator entry;
  };

  Entries::iterator place();
  bool may_post_now();
  void start(Call& call, std::chrono::milliseconds timeout, bool blocking);
  void advance(std::unique_lock<std::mutex> lock);
  void run_turn(Entries::iterator entry);
  void watch();

  // The turn whose callbacks this thread is running.
  static thread_local Turn current_;

  const rust::Box<bridge::Team> team_;
  const int process_;
  std::atomic<uint64_t> count_ = 0;
  std::atomic<Clock::time_point> last_activity_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Entries entries_;
  bool ordering_ = true;
  bool watching_ = false;
};

}  // namespace ucc_rs
