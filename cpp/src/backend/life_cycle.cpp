// How backends begin and end.
#include <ATen/Parallel.h>

#include <random>
#include <utility>

#include "backend/backend.h"
#include "backend/gloo_stand_in.h"
#include "base/interpreter.h"
#include "bridge/store.h"
#include "work/future_callback.h"
#include "work/pool.h"

namespace ucc_rs {
namespace {

using std::chrono::milliseconds;

// How long running callbacks get to return.
constexpr milliseconds kCallbackGrace{1000};

TeamPtr form_team(const Membership& membership, const GroupOptions& options) {
  const auto& [store, rank, size, former_ranks] = membership;
  const auto& ranks = options.global_ranks_in_group;
  bridge::Spec spec{
      .name = rust::String::lossy(group_label(options.coming_desc, options.group_name)),
      .rank = static_cast<size_t>(rank),
      .size = static_cast<size_t>(size),
      .global_ranks = {ranks.data(), ranks.size()},
      .former_ranks = {former_ranks.data(), former_ranks.size()},
      .is_standalone = options.is_standalone,
      .replaces_gloo = options.gloo_fallback != nullptr,
      .threads = static_cast<size_t>(at::get_num_threads()),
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
      if (failure == bridge::Failure::NeedsGloo) {
        throw NeedsGloo(error.what());
      }
      TORCH_CHECK_VALUE(failure != bridge::Failure::Invalid, error.what());
      C10_THROW_ERROR(DistBackendError, error.what());
    }
  }
  std::rethrow_exception(interruptible.interruption());
}

// Sorted handles keep the order of the ranks that their backends were made with. The random part
// tells a new process from the one that it replaces.
std::string make_handle(int rank) {
  std::random_device random;
  char handle[48];
  std::snprintf(handle, sizeof handle, "%s:%010d:%08x%08x", kBackendName, rank, random(), random());
  return handle;
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(const Membership& membership,
                                               c10::intrusive_ptr<GroupOptions> options,
                                               bool awaits_reconfigure) {
  TORCH_CHECK_VALUE(membership.store, "The group has no store. Pass one that all ranks reach.");
  TORCH_CHECK_VALUE(membership.rank >= 0 && membership.rank < membership.size, "Rank ",
                    membership.rank, " is not in a group of ", membership.size, ".");
  require_valid_timeout(options->timeout);
#ifndef C10D_BACKEND_HAS_RECONFIGURE
  TORCH_CHECK_VALUE(!awaits_reconfigure,
                    "This PyTorch cannot reconfigure a group. Upgrade it, or use shrink_group.");
#endif
  if (!options->gloo_fallback) {
    return c10::make_intrusive<Backend>(membership, options, awaits_reconfigure);
  }
  try {
    return c10::make_intrusive<GlooStandIn>(membership, options, awaits_reconfigure);
  } catch (const NeedsGloo& reason) {
    return options->gloo_fallback(membership, options->timeout, reason.what());
  }
}

Backend::Backend(const Membership& membership, c10::intrusive_ptr<GroupOptions> options,
                 bool awaits_reconfigure)
    : c10d::Backend(membership.rank, membership.size),
      store_(membership.store),
      options_(std::move(options)),
      team_(awaits_reconfigure ? nullptr : form_team(membership, *options_)),
      handle_(make_handle(membership.rank)) {
  init();
}

Backend::~Backend() {
  try {
    if (team_) {
      team_->close_after_grace(current_caller());
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ucc_rs: closing a group failed: %s\n", error.what());
  }
}

// With enable_reconfigure, a call that comes before any reconfigure() is on the original ranks.
TeamPtr Backend::form_on_first_use() {
  TORCH_CHECK_WITH(DistBackendError, !replaces_gloo(), "group \"", label(),
                   "\" was made with enable_reconfigure=True, and has not been initialized. Call "
                   "reconfigure on its ranks first.");
  const WithoutGil released;
  const std::lock_guard forming(reconfigure_mutex_);
  if (TeamPtr team = team_if_formed()) {
    return team;
  }
  const TeamPtr team = form_team({store_, rank_, size_}, *options_);
  const std::lock_guard lock(team_mutex_);
  return team_ = team;
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
void Backend::regroup(const Membership& membership, milliseconds timeout) {
  const auto options = options_->copy();
  options->coming_desc = label();
  options->timeout = timeout;
  options->forget_global_ranks();
  TeamPtr team = form_team(membership, *options);
  team->set_timeout(options_->timeout.count());
  replace_team(std::move(team), membership);
}

void Backend::replace_team(TeamPtr team, const Membership& membership) {
  {
    const std::lock_guard lock(team_mutex_);
    team_.swap(team);
    rank_ = membership.rank;
    size_ = membership.size;
    options_->forget_global_ranks();
    collectives_ = transfers_ = 0;
  }
  if (team) {
    team->close_after_grace(current_caller());
  }
}
#endif

void Backend::drain(const bridge::Team& team) {
  // A `finally` clause that destroys the group must not wait again for what Ctrl-C gave up on.
  while (!team.drain(kWaitSlice.count(), current_caller()) && !Call::any_interrupted()) {
    check_signals();
  }
}

void Backend::shutdown() {
  const TeamPtr team = team_if_formed();
  if (!team) {
    return;
  }
  const WithoutGil released;
  try {
    drain(*team);
  } catch (const std::exception&) {
    team->close();
    throw;
  }
  if (team->close()) {
    pool::join_threads(kCallbackGrace);
  }
}

void Backend::abort() {
  const WithoutGil released;
  if (const TeamPtr team = team_if_formed()) {
    team->abort();
  }
}

void Backend::finalize() {
  note_exit();
  const bool has_failed = has_uncaught_exception();
  const WithoutGil released;
  bridge::close_open_teams(has_failed, current_caller());
  pool::stop(kCallbackGrace);
}

}  // namespace ucc_rs
