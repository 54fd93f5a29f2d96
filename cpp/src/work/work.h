// The handles that torch.distributed gives to users.
#pragma once

#include <memory>
#include <vector>

#include "base/torch_versions.h"
#include "work/call.h"

namespace ucc_rs {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// Returns `sender`, which is negative unless the call `name` is a receive that has succeeded.
int require_sender(const char* name, int sender);

// The handle of one call. Dropping it does not cancel the call.
class Work final : public c10d::Work {
 public:
  // With a `title`, the profiler gets an event that lasts until the call ends.
  // A call on an accelerator ends once its work is queued, which fails if `device_team` then does.
  Work(std::shared_ptr<Call> call, int rank, c10d::OpType type, uint64_t number, const char* title,
       TeamPtr device_team);
  ~Work() override { call_->detach(); }

  const std::shared_ptr<Call>& call() const { return call_; }
  RootPtr future_root() const { return call_->future_root(); }

  bool isCompleted() override { return call_->test(); }
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  FuturePtr getFuture() override { return call_->future(); }
  FuturePtr getFutureResult() override { return call_->result_future(); }
  bool hasFutureResult() const UCC_RS_OVERRIDE_IF_PRESENT { return true; }
  float getDuration() const override { return call_->duration(); }
  uint64_t getSequencenumber() const override { return number_; }

 private:
  const std::shared_ptr<Call> call_;
  const TeamPtr device_team_;
  const uint64_t number_;
};

using OurWorkPtr = c10::intrusive_ptr<Work>;

// The handle of all calls of a coalescing region.
class RegionWork final : public c10d::Work {
 public:
  RegionWork(int rank, std::vector<OurWorkPtr> works)
      : c10d::Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  // The root of the region's last collective, or null.
  RootPtr future_root() const;

  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  FuturePtr getFuture() override;
  float getDuration() const override;
  uint64_t getSequencenumber() const override;

 private:
  const std::vector<OurWorkPtr> works_;
};

}  // namespace ucc_rs
