// Blocking collectives on the CPU, which start on the caller's stack and need no Call.
#include <ATen/record_function.h>

#include "backend/backend.h"
#include "bridge/blocking_caller.h"
#include "tensors/plain_step.h"

namespace ucc_rs {

bool Backend::may_skip_queue() const {
  return !region_open_.load(std::memory_order_relaxed) &&
         !is_timed_.load(std::memory_order_relaxed) && !at::hasCallbacks();
}

std::optional<Ending> Backend::try_step(TeamPtr team, const char* name, const bridge::Step& step,
                                        std::chrono::milliseconds timeout) {
  if (!may_skip_queue() || !is_program(current_caller())) {
    return std::nullopt;
  }
  BlockingCaller caller;
  bridge::Finished finished{};
  std::exception_ptr error;
  {
    const WithoutGil released;
    const WaitScope scope(nullptr);
    try {
      team->try_run(step, name, timeout.count(), caller, finished);
    } catch (const rust::Error& failure) {
      error = std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, failure.what()));
    }
  }
  if (caller.interruption()) {
    std::rethrow_exception(caller.interruption());
  }
  if (finished.sequence == 0 && !error) {
    return std::nullopt;
  }
  return Ending{.team = std::move(team),
                .sequence = finished.sequence,
                .failure = finished.failure,
                .error = std::move(error)};
}

std::optional<Ending> Backend::try_plain(const PlainCall& call, std::chrono::milliseconds timeout) {
  const PlainStep plain(call.kind, call.input, call.output, plain_op(call.op), call.root, rank_,
                        size_);
  TeamPtr team = plain.step() ? team_if_formed() : nullptr;
  if (!team) {
    return std::nullopt;
  }
  publish_label(*team);
  auto ending = try_step(std::move(team), call.operation.name, *plain.step(), timeout);
  if (ending) {
    count_call(collectives_);
  }
  return ending;
}

WorkPtr Backend::run_plain(const PlainCall& call, PostOptions options) {
  auto ending = options.blocking ? try_plain(call, options.timeout) : std::nullopt;
  if (!ending) {
    return {};
  }
  return c10::make_intrusive<FinishedWork>(call.operation.name, rank_, call.operation.type,
                                           collectives_, call.output, std::move(*ending));
}

}  // namespace ucc_rs
