#include "sequencer.h"

#include <unistd.h>

#include <algorithm>

#include "pool.h"

namespace ucc_rs {
namespace {

// How long a callback may compute between two collectives and keep its turn. It is also how long
// one that waits for a later call stalls.
constexpr std::chrono::seconds kPatience{3};

}  // namespace

thread_local Sequencer::Turn Sequencer::current_{};

Sequencer::Sequencer(rust::Box<bridge::Team> team) : team_(std::move(team)), process_(getpid()) {}

// The entry that this thread's next one goes in front of.
Sequencer::Entries::iterator Sequencer::place() {
  return current_.sequencer == this ? current_.entry : entries_.end();
}

// In a forked child no turn will ever end, and the engine has the right error for the call.
bool Sequencer::may_post_now() {
  return entries_.empty() || getpid() != process_;
}

void Sequencer::start(Call& call, std::chrono::milliseconds timeout, bool blocking) {
  call.start(
      [&](size_t handle) { return team_->post(call.name(), handle, timeout.count(), blocking); });
}

uint64_t Sequencer::post(const std::shared_ptr<Call>& call, std::chrono::milliseconds timeout,
                         bool blocking) {
  std::unique_lock lock(mutex_);
  const uint64_t number = ++count_;
  if (may_post_now()) {
    start(*call, timeout, blocking);
  } else {
    entries_.insert(place(), {.kind = Entry::Kind::kPost, .call = call, .timeout = timeout});
    advance(std::move(lock));
  }
  return number;
}

void Sequencer::refuse(const char* name) {
  std::unique_lock lock(mutex_);
  ++count_;
  if (may_post_now()) {
    team_->refuse(name);
  } else {
    entries_.insert(place(), {.kind = Entry::Kind::kRefusal, .name = name});
    advance(std::move(lock));
  }
}

void Sequencer::reserve_turn(std::shared_ptr<Call> call) {
  std::unique_lock lock(mutex_);
  entries_.insert(place(), {.kind = Entry::Kind::kTurn, .call = std::move(call)});
  advance(std::move(lock));
}

void Sequencer::advance() {
  advance(std::unique_lock(mutex_));
}

void Sequencer::advance(std::unique_lock<std::mutex> lock) {
  // Destroyed after the unlock, as it may hold the last reference to a call.
  Entries done;
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (entry->kind == Entry::Kind::kPost) {
      start(*entry->call, entry->timeout, /*blocking=*/false);
      done.splice(done.end(), entries_, entry);
    } else if (entry->kind == Entry::Kind::kRefusal) {
      team_->refuse(entry->name);
      done.splice(done.end(), entries_, entry);
    } else {
      if (entry->kind == Entry::Kind::kTurn && entry->call->ended()) {
        entry->kind = Entry::Kind::kRunningTurn;
        last_activity_ = Clock::now();
        pool::submit([self = shared_from_this(), entry] { self->run_turn(entry); });
      }
      if (ordering_) {
        break;
      }
    }
  }
  if (!done.empty()) {
    last_activity_ = Clock::now();
  }
  if (entries_.empty()) {
    ordering_ = true;
  } else if (ordering_ && entries_.size() > 1 &&
             entries_.front().kind == Entry::Kind::kRunningTurn &&
             !std::exchange(watching_, true)) {
    pool::submit([self = shared_from_this()] { self->watch(); });
  }
  changed_.notify_all();
  lock.unlock();
}

void Sequencer::run_turn(Entries::iterator entry) {
  const std::shared_ptr<Call> call = entry->call;
  current_ = {this, entry};
  // The future catches what its callbacks throw.
  call->complete_future();
  current_ = {};
  std::unique_lock lock(mutex_);
  entries_.erase(entry);
  last_activity_ = Clock::now();
  advance(std::move(lock));
}

// Runs for as long as a callback holds anything back.
void Sequencer::watch() {
  std::unique_lock lock(mutex_);
  while (ordering_ && entries_.size() > 1 && entries_.front().kind == Entry::Kind::kRunningTurn) {
    const auto deadline = last_activity_.load() + kPatience;
    if (Clock::now() < deadline) {
      changed_.wait_until(lock, deadline);
    } else {
      ordering_ = false;
    }
  }
  watching_ = false;
  advance(std::move(lock));
}

void Sequencer::note_waiting_for_peers() {
  if (current_.sequencer != nullptr) {
    current_.sequencer->last_activity_ = Clock::now();
  }
}

bool Sequencer::drain(std::chrono::milliseconds limit) {
  if (getpid() == process_) {
    const auto is_held_back = [](const Entry& entry) { return entry.kind == Entry::Kind::kPost; };
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, limit,
                           [&] { return std::ranges::none_of(entries_, is_held_back); })) {
      return false;
    }
  }
  return team_->drain(limit.count());
}

}  // namespace ucc_rs
