// How backends begin and end.
#include <c10/util/hash.h>

#include <algorithm>
#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "backend/backend.h"
#include "base/interpreter.h"
#include "bridge/store.h"
#include "work/future_callback.h"
#include "work/pool.h"

namespace ucc_rs {
namespace {

using std::chrono::milliseconds;

// torch.distributed.distributed_c10d.SHRINK_ABORT
constexpr int kShrinkAbort = 1;

// How long running callbacks get to return.
constexpr milliseconds kCallbackGrace{1000};

TeamPtr form_team(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                  GroupOptions& options) {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size, "Rank ", rank, " is not in a group of ", size, ".");
  const auto& ranks = options.global_ranks_in_group;
  const auto former_ranks = std::exchange(options.former_ranks, {});
  bridge::Spec spec{.name = rust::String::lossy(options.group_name),
                    .rank = static_cast<size_t>(rank),
                    .size = static_cast<size_t>(size),
                    .global_ranks = {ranks.data(), ranks.size()},
                    .former_ranks = {former_ranks.data(), former_ranks.size()},
                    .timeout_ms = options.timeout.count(),
                    .engine = options.engine.value_or(""),
                    .overrides_deterministic = options.deterministic.has_value(),
                    .deterministic = options.deterministic.value_or(false)};
  auto failure = bridge::Failure::Other;
  const WithoutGil released;
  InterruptibleStore interruptible(store, options.timeout);
  try {
    auto team = bridge::form_team(spec, interruptible, failure);
    if (!interruptible.interruption()) {
      const auto owner = std::make_shared<rust::Box<bridge::Team>>(std::move(team));
      return {owner, &**owner};
    }
  } catch (const rust::Error& error) {
    if (!interruptible.interruption()) {
      TORCH_CHECK_VALUE(failure != bridge::Failure::Invalid, error.what());
      C10_THROW_ERROR(DistBackendError, error.what());
    }
  }
  std::rethrow_exception(interruptible.interruption());
}

}  // namespace

Backend::Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                 c10::intrusive_ptr<GroupOptions> options)
    : c10d::Backend(rank, size),
      store_(std::move(store)),
      options_(std::move(options)),
      team_(form_team(store_, rank, size, *options_)) {
  init();
}

Backend::~Backend() {
  try {
    team().close_after_grace(current_caller());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ucc_rs: closing a group failed: %s\n", error.what());
  }
}

void Backend::shutdown() {
  const WithoutGil released;
  try {
    // A `finally` clause that destroys the group must not wait again for what Ctrl-C gave up on.
    while (!team().drain(kWaitSlice.count(), current_caller()) && !Call::any_interrupted()) {
      check_signals();
    }
  } catch (const std::exception&) {
    team().close();
    throw;
  }
  if (team().close()) {
    pool::join_threads(kCallbackGrace);
  }
}

void Backend::abort() {
  const WithoutGil released;
  team().abort();
}

void Backend::finalize() {
  note_exit();
  const bool has_failed = has_uncaught_exception();
  const WithoutGil released;
  bridge::close_open_teams(has_failed, current_caller());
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
      c10::make_intrusive<Backend>(store, static_cast<int>(member - ranks.begin()),
                                   static_cast<int>(ranks.size()), std::move(options));
  split_store_ = store;
  split_child_ = child;
  return child;
}

// It makes no call on this group, so it does not matter what state that or the excluded ranks are
// in.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                                  const c10::intrusive_ptr<Options>& opts) {
  const std::set<int64_t> leaving(excluded.begin(), excluded.end());
  for (const int64_t rank : leaving) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_ && rank != rank_, "`ranks_to_exclude` holds ", rank,
                      ". Pass ranks of the group, 0 to ", size_ - 1, ", other than the caller's.");
  }
  const auto* own = dynamic_cast<const GroupOptions*>(opts.get());
  auto options = (own != nullptr ? *own : *options_).copy();
  const bool sets_timeout = opts && opts->timeout != GroupOptions().timeout;
  options->timeout = sets_timeout ? opts->timeout : options_->timeout;
  options->group_name = c10::str(label(), " without ", c10::Join(", ", leaving));

  // PyTorch numbers the ranks of a shrunk world anew, and errors follow it.
  const auto& global_ranks = options_->global_ranks_in_group;
  const bool renumbers = global_ranks.empty() || pg_desc_ == "default_pg";
  for (int rank = 0; rank < size_; ++rank) {
    if (!leaving.contains(rank)) {
      options->former_ranks.push_back(global_ranks.empty() ? rank : global_ranks[rank]);
    }
  }
  options->global_ranks_in_group.clear();
  if (!renumbers) {
    options->global_ranks_in_group.assign(options->former_ranks.begin(),
                                          options->former_ranks.end());
  }
  if ((flags & kShrinkAbort) != 0) {
    abort();
  }
  // Ranks that exclude different ranks get different prefixes, and so cannot form a wrong group.
  const std::string prefix = "shrink/" + c10::sha1(c10::Join(",", leaving)).str();
  const auto before = std::distance(leaving.begin(), leaving.lower_bound(rank_));
  return c10::make_intrusive<Backend>(c10::make_intrusive<c10d::PrefixStore>(prefix, store_),
                                      rank_ - static_cast<int>(before),
                                      size_ - static_cast<int>(leaving.size()), std::move(options));
}

}  // namespace ucc_rs
