// How backends begin and end.
#include <pthread.h>

#include <algorithm>
#include <set>

#include "backend.h"
#include "callbacks.h"
#include "interpreter.h"
#include "pool.h"

namespace ucc_rs {
namespace {

using std::chrono::milliseconds;

// How long pending calls get when the user has not shut the group down. It trades a prompt exit
// against delivering a last isend to a slow receiver.
constexpr milliseconds kExitGrace{2000};

// How long running callbacks get to return.
constexpr milliseconds kCallbackGrace{1000};

// The teams that are not closed yet.
struct OpenTeams {
  std::mutex mutex;
  std::set<std::shared_ptr<Sequencer>> teams;
};

// Never destroyed, as backends may outlive static destructors. A forked child owns no team.
OpenTeams& open_teams() {
  static OpenTeams* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new OpenTeams; });
    return new OpenTeams;
  }();
  return *current;
}

std::shared_ptr<Sequencer> form(c10d::Store& store, int rank, int size,
                                const GroupOptions& options) {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size, "Rank ", rank, " is not in a group of ", size, ".");
  bridge::Spec spec{.name = rust::String::lossy(options.group_name),
                    .rank = static_cast<size_t>(rank),
                    .size = static_cast<size_t>(size),
                    .global_ranks = {},
                    .timeout_ms = options.timeout.count(),
                    .engine = options.engine.value_or(""),
                    .overrides_deterministic = options.deterministic.has_value(),
                    .deterministic = options.deterministic.value_or(false)};
  for (const uint64_t global_rank : options.global_ranks_in_group) {
    spec.global_ranks.push_back(global_rank);
  }
  Rendezvous rendezvous{store};
  auto failure = bridge::Failure::Other;
  const WithoutGil released;
  try {
    auto team =
        bridge::form_team(spec, callback_table(), reinterpret_cast<size_t>(&rendezvous), failure);
    if (!rendezvous.interruption) {
      return std::make_shared<Sequencer>(std::move(team));
    }
  } catch (const rust::Error& error) {
    if (!rendezvous.interruption) {
      TORCH_CHECK_VALUE(failure != bridge::Failure::Invalid, error.what());
      C10_THROW_ERROR(DistBackendError, error.what());
    }
  }
  std::rethrow_exception(rendezvous.interruption);
}

}  // namespace

Backend::Backend(c10d::Store& store, int rank, int size, c10::intrusive_ptr<GroupOptions> options)
    : c10d::Backend(rank, size),
      options_(std::move(options)),
      sequencer_(form(store, rank, size, *options_)) {
  init();
  OpenTeams& open = open_teams();
  const std::lock_guard lock(open.mutex);
  open.teams.insert(sequencer_);
}

Backend::~Backend() {
  try {
    sequencer_->drain(kExitGrace);
    close();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ucc_rs: closing a group failed: %s\n", error.what());
  }
}

bool Backend::close() {
  team().close();
  OpenTeams& open = open_teams();
  const std::lock_guard lock(open.mutex);
  return open.teams.erase(sequencer_) > 0 && open.teams.empty();
}

void Backend::shutdown() {
  const WithoutGil released;
  try {
    while (!sequencer_->drain(kWaitSlice)) {
      check_signals();
    }
  } catch (const std::exception&) {
    close();
    throw;
  }
  if (close()) {
    pool::retire(kCallbackGrace);
  }
}

void Backend::abort() {
  const WithoutGil released;
  team().abort();
}

void Backend::finalize() {
  const WithoutGil released;
  OpenTeams& open = open_teams();
  std::unique_lock lock(open.mutex);
  const auto teams = std::exchange(open.teams, {});
  lock.unlock();

  const auto deadline = std::chrono::steady_clock::now() + kExitGrace;
  for (const auto& sequencer : teams) {
    const auto left = std::chrono::floor<milliseconds>(deadline - std::chrono::steady_clock::now());
    sequencer->drain(std::max(left, milliseconds(0)));
  }
  for (const auto& sequencer : teams) {
    sequencer->team().close();
  }
  pool::stop(kCallbackGrace);
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& opts) {
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "`split_ranks` holds ", rank,
                      ", which is out of range. Pass ranks of the parent group, 0 to ", size_ - 1,
                      ".");
  }
  const auto member = std::ranges::find(ranks, rank_);
  if (member == ranks.end()) {
    return nullptr;
  }
  const WithoutGil released;
  const std::lock_guard lock(split_mutex_);
  if (auto child = split_child_.lock(); child && split_store_.lock() == store) {
    return child;
  }

  // In a group of several backends, `opts` may be meant for another one.
  const auto* own = dynamic_cast<const GroupOptions*>(opts.get());
  auto options = (own != nullptr ? *own : *options_).copy();
  if (opts) {
    options->timeout = opts->timeout;
    options->group_name = opts->group_name;
    options->group_desc = opts->group_desc;
  }
  const auto& global_ranks = options_->global_ranks_in_group;
  options->global_ranks_in_group.clear();
  for (const int rank : ranks) {
    options->global_ranks_in_group.push_back(global_ranks.empty() ? rank : global_ranks[rank]);
  }
  c10::intrusive_ptr<c10d::Backend> child =
      c10::make_intrusive<Backend>(*store, static_cast<int>(member - ranks.begin()),
                                   static_cast<int>(ranks.size()), std::move(options));
  split_store_ = store;
  split_child_ = child;
  return child;
}

}  // namespace ucc_rs
