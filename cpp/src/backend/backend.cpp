// The path that every call takes, and the backend's small queries.
#include "backend/backend.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <bit>

#include "base/openmp.h"
#include "tensors/shared_tensors.h"

namespace ucc_rs {
namespace {

// An exception can leave a region open for ever. From this size on it drops the calls that have
// succeeded, which frees their tensors.
constexpr size_t kRegionPruneSize = 256;

// One call in this many asks whether the ranks' threads crowd each other.
constexpr uint64_t kCrowdingInterval = 8;

}  // namespace

WorkPtr Backend::run(const Operation& operation, PostOptions options,
                     c10::function_ref<std::unique_ptr<Plan>()> make_plan) {
  const TeamPtr team = this->team();
  publish_label(*team);
  const uint64_t number = count_call(collectives_);
  const auto or_refuse = [&](const auto& make) {
    try {
      return make();
    } catch (const std::exception& error) {
      team->refuse(operation.name, current_caller());
      rethrow(operation, error);
    }
  };
  std::unique_ptr<Plan> plan = or_refuse(make_plan);
  if (const auto step = options.blocking ? plan->direct_step() : std::nullopt) {
    if (auto ending = try_step(team, operation.name, *step, options.timeout)) {
      return c10::make_intrusive<FinishedWork>(operation.name, rank_, operation.type, number,
                                               plan->value(), std::move(*ending));
    }
  }
  const OurWorkPtr work = or_refuse(
      [&] { return make_work(team, operation, number, std::move(plan), options.blocking); });
  const bool waits = options.blocking && !region_open_.load(std::memory_order_relaxed);
  if (!waits) {
    work->call()->forbid_resizing();
  }
  work->call()->start([&](bridge::CallHandle call) {
    return team->post(call, operation.name, options.timeout.count(), waits);
  });
  if (waits) {
    try {
      work->call()->wait(std::nullopt);
    } catch (const std::exception&) {
      // After Ctrl-C nobody has a handle on the call, so it must not write into its tensors later.
      if (!work->call()->ended()) {
        abort();
      }
      throw;
    }
  } else {
    join_region(work);
  }
  return work;
}

uint64_t Backend::count_call(std::atomic<uint64_t>& calls) {
  const uint64_t number = ++calls;
  if (number % kCrowdingInterval == 0 && !is_openmp_spinning_settled()) {
    const size_t threads = at::get_num_threads();
    const TeamPtr team = threads > 1 ? team_if_formed() : nullptr;
    if (const size_t cpus = team ? team->crowded_cpus(threads) : 0) {
      stop_openmp_spinning(threads, cpus);
    }
  }
  return number;
}

WorkPtr Backend::run_dense(const Operation& operation, PostOptions options,
                           c10::function_ref<void(DensePlan&)> fill_plan) {
  return run(operation, options, [&]() -> std::unique_ptr<Plan> {
    auto plan = std::make_unique<DensePlan>(rank_, size_, /*outputs_may_overlap=*/replaces_gloo());
    fill_plan(*plan);
    plan->seal();
    if (!plan->device().is_cpu()) {
      plan->run_on(streams_.get(plan->device(), GroupStreams::Use::kCollectives));
      if (plan->first_step().kind != bridge::Kind::Barrier) {
        plan->prepare_device(team()->prepare_device(plan->stream_sync()->device_stream()));
      }
    }
    return plan;
  });
}

OurWorkPtr Backend::make_work(const TeamPtr& team, const Operation& operation, uint64_t number,
                              std::unique_ptr<Plan> plan, bool blocking, int peer) {
  std::string title;
  if (at::hasCallbacks()) {
    title = c10::str("ucc_rs:",
                     operation.type == OpType::RECVANYSOURCE ? "recvAnySource" : operation.name);
    record_param_comms(operation, number, *plan, blocking, peer);
  }
  TeamPtr device_team = plan->stream_sync() != nullptr ? team : nullptr;
  auto call = std::make_shared<Call>(operation.name, std::move(plan),
                                     c10d::isP2POp(operation.type) ? nullptr : team);
  if (is_timed_.load(std::memory_order_relaxed)) {
    call->time(c10d::isP2POp(operation.type) ? nullptr : last_end_);
  }
  return c10::make_intrusive<Work>(std::move(call), rank_, operation.type, number,
                                   title.empty() ? nullptr : title.c_str(), std::move(device_team));
}

void Backend::rethrow(const Operation& operation, const std::exception& error) const {
  if (dynamic_cast<const Refusal*>(&error) == nullptr) {
    throw;
  }
  const auto message = c10::str(operation.name, " on group \"", label(), "\": ", error.what());
  // Gloo raises RuntimeError, which programs catch to find out what it supports.
  TORCH_CHECK(!replaces_gloo(), message);
  C10_THROW_ERROR(ValueError, message);
}

TeamPtr Backend::team_if_formed() const {
  const std::lock_guard lock(team_mutex_);
  return team_;
}

TeamPtr Backend::team() {
  TeamPtr team = team_if_formed();
  return team ? std::move(team) : form_on_first_use();
}

// Calls in a region are posted at once and return real handles, so nothing is lost if the region
// is never closed.
void Backend::startCoalescing() {
  std::vector<OurWorkPtr> left_open;
  const std::lock_guard lock(region_mutex_);
  left_open.swap(region_);
  region_open_ = true;
}

WorkPtr Backend::endCoalescing() {
  const std::lock_guard lock(region_mutex_);
  region_open_ = false;
  return c10::make_intrusive<RegionWork>(rank_, std::exchange(region_, {}));
}

void Backend::join_region(const OurWorkPtr& work) {
  if (!region_open_.load(std::memory_order_relaxed)) {
    return;
  }
  // Destroyed after the unlock, because that may take the GIL.
  std::vector<OurWorkPtr> earlier;
  const std::lock_guard lock(region_mutex_);
  if (region_.size() >= kRegionPruneSize && std::has_single_bit(region_.size())) {
    earlier.swap(region_);
    std::ranges::copy_if(earlier, std::back_inserter(region_), [](const OurWorkPtr& member) {
      return !member->isCompleted() || !member->isSuccess();
    });
  }
  region_.push_back(work);
}

std::string Backend::label() const {
  return group_label(pg_desc_.empty() ? options_->coming_desc : pg_desc_,
                     pg_uid_.empty() ? options_->group_name : pg_uid_);
}

// PyTorch sets the description last, through a method that cannot be overridden.
void Backend::publish_label(const bridge::Team& team) {
  if (!label_published_.load(std::memory_order_relaxed)) {
    label_published_ = true;
    team.set_name(rust::String::lossy(label()));
  }
}

void Backend::setGroupUid(const std::string& uid) {
  c10d::Backend::setGroupUid(uid);
  label_published_ = false;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  require_valid_timeout(timeout);
  options_->timeout = timeout;
  if (const TeamPtr team = team_if_formed()) {
    team->set_timeout(timeout.count());
  }
}

c10d::ErrorType Backend::getError() {
  const TeamPtr team = team_if_formed();
  switch (team ? team->failure() : bridge::Failure::None) {
    case bridge::Failure::None: return c10d::ErrorType::SUCCESS;
    case bridge::Failure::Timeout: return c10d::ErrorType::TIMEOUT;
    case bridge::Failure::PeerLost: return c10d::ErrorType::REMOTE_ERROR;
    default: return c10d::ErrorType::COMM_ERROR;
  }
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  if (!options.device().is_cpu() || options.pinned_memory()) {
    return at::empty({size}, options);
  }
  return shared_empty({size}, c10::typeMetaToScalarType(options.dtype()), Lifetime::kTransient);
}

std::string Backend::describe() {
  const TeamPtr team = this->team();
  publish_label(*team);
  return std::string(team->describe());
}

}  // namespace ucc_rs
