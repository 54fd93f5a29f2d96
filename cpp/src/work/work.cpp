#include "work/work.h"

#include <algorithm>

namespace ucc_rs {

int require_sender(const char* name, int sender) {
  TORCH_CHECK(sender >= 0, "This ", name,
              " has no source rank. Only a receive has one, after it has been waited for.");
  return sender;
}

Work::Work(std::shared_ptr<Call> call, int rank, c10d::OpType type, uint64_t number,
           const char* title, TeamPtr device_team)
    : c10d::Work(rank, type, title,
                 title ? std::optional(call->plan().inputs().vec()) : std::nullopt),
      call_(std::move(call)),
      device_team_(std::move(device_team)),
      number_(number) {
  if (recordFunctionEndCallback_) {
    call_->on_end(std::exchange(recordFunctionEndCallback_, nullptr));
  }
}

std::exception_ptr Work::exception() const {
  if (device_team_ && !call_->failed()) {
    if (const std::string cause(device_team_->async_error()); !cause.empty()) {
      return std::make_exception_ptr(C10_BUILD_ERROR(DistBackendError, cause));
    }
  }
  return call_->error();
}

int Work::sourceRank() const {
  return require_sender(call_->name(), call_->sender());
}

std::vector<at::Tensor> Work::result() {
  TORCH_CHECK(call_->ended(), "This ", call_->name(),
              " has not completed. Call wait() before result().");
  if (const auto error = exception()) {
    std::rethrow_exception(error);
  }
  return call_->plan().value();
}

bool Work::wait(std::chrono::milliseconds timeout) {
  const bool ended = call_->wait(timeout > kNoTimeout ? std::optional(timeout) : std::nullopt);
  TORCH_CHECK_WITH(DistBackendError, ended, "wait() on ", call_->name(), " timed out after ",
                   timeout.count(),
                   " ms. The call is still running and the group is usable: wait for it again.");
  if (const auto error = exception()) {
    std::rethrow_exception(error);
  }
  return true;
}

RootPtr RegionWork::future_root() const {
  RootPtr root;
  for (auto work = works_.rbegin(); !root && work != works_.rend(); ++work) {
    root = (*work)->future_root();
  }
  return root;
}

bool RegionWork::isCompleted() {
  return std::ranges::all_of(works_, [](const OurWorkPtr& work) { return work->isCompleted(); });
}

std::exception_ptr RegionWork::exception() const {
  for (const OurWorkPtr& work : works_) {
    if (auto error = work->exception()) {
      return error;
    }
  }
  return nullptr;
}

std::vector<at::Tensor> RegionWork::result() {
  std::vector<at::Tensor> tensors;
  for (const OurWorkPtr& work : works_) {
    std::ranges::move(work->result(), std::back_inserter(tensors));
  }
  return tensors;
}

bool RegionWork::wait(std::chrono::milliseconds timeout) {
  using std::chrono::milliseconds;
  const auto began = std::chrono::steady_clock::now();
  for (const OurWorkPtr& work : works_) {
    const auto spent = std::chrono::floor<milliseconds>(std::chrono::steady_clock::now() - began);
    work->wait(timeout > kNoTimeout ? std::max(timeout - spent, milliseconds(1)) : kNoTimeout);
  }
  return true;
}

FuturePtr RegionWork::getFuture() {
  const auto type = c10::ListType::ofTensors();
  c10::List<FuturePtr> futures(c10::FutureType::create(type));
  std::vector<c10::Device> devices;
  for (const OurWorkPtr& work : works_) {
    const FuturePtr future = work->getFuture();
    futures.push_back(future);
    std::ranges::copy(future->devices(), std::back_inserter(devices));
  }
  const auto self = c10::intrusive_ptr<RegionWork>::reclaim_copy(this);
  const auto whole = c10::make_intrusive<c10::ivalue::Future>(type, std::move(devices));
  c10::collectAll(futures)->addCallback([self, futures, whole](c10::ivalue::Future& all) {
    try {
      all.waitAndThrow();
      // Waiting orders this thread's streams after each part, and `whole` takes its events there.
      StreamSync::Storages storages;
      for (const FuturePtr future : futures) {
        future->wait();
        std::ranges::copy(future->storages(), std::back_inserter(storages));
      }
      whole->markCompleted(c10::IValue(self->result()), std::move(storages));
    } catch (const std::exception&) {
      whole->setErrorIfNeeded(std::current_exception());
    }
  });
  return whole;
}

// Its collectives run one after another, and its messages side by side.
float RegionWork::getDuration() const {
  float collectives = 0, longest = 0;
  for (const OurWorkPtr& work : works_) {
    longest = std::max(longest, work->getDuration());
    collectives += c10d::isP2POp(work->retrieveOpType()) ? 0 : work->getDuration();
  }
  return std::max(collectives, longest);
}

uint64_t RegionWork::getSequencenumber() const {
  return works_.empty() ? 0 : works_.back()->getSequencenumber();
}

}  // namespace ucc_rs
