// The handle of a call on the CPU that had ended before it returned.
#pragma once

#include "work/work.h"

namespace ucc_rs {

// How such a call has ended.
struct Ending {
  // For a collective, its team and its number there.
  TeamPtr team = nullptr;
  uint64_t sequence = 0;
  // Negative unless it is a receive.
  int sender = -1;
  bridge::Failure failure = bridge::Failure::None;
  std::exception_ptr error = nullptr;
};

class FinishedWork final : public c10d::Work {
 public:
  FinishedWork(const char* name, int rank, c10d::OpType type, uint64_t number, at::TensorList value,
               Ending ending)
      : c10d::Work(rank, type),
        name_(name),
        number_(number),
        value_(value.begin(), value.end()),
        ending_(std::move(ending)) {}

  // Null for a point-to-point call.
  RootPtr future_root() const;

  bool isCompleted() override { return true; }
  bool isSuccess() const override { return !ending_.error; }
  std::exception_ptr exception() const override { return ending_.error; }
  int sourceRank() const override { return require_sender(name_, ending_.sender); }
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  FuturePtr getFuture() override;
  FuturePtr getFutureResult() override { return completed_result_future(ending_.failure); }
  bool hasFutureResult() const UCC_RS_OVERRIDE_IF_PRESENT { return true; }
  float getDuration() const override { TORCH_CHECK(false, "This ", name_, kNotTimed); }
  uint64_t getSequencenumber() const override { return number_; }

 private:
  const char* const name_;
  const uint64_t number_;
  const c10::SmallVector<at::Tensor, 1> value_;
  const Ending ending_;
};

}  // namespace ucc_rs
