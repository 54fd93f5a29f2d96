// The plan of every call on dense tensors.
#pragma once

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "tensors/operand.h"
#include "tensors/plan.h"

namespace ucc_rs {

// The inputs or the outputs of one step: nothing, one tensor, a tensor for each rank, or one
// tensor that is split into a part for each rank.
struct Side {
  // Splits the one tensor into parts of `counts` elements, or into equal parts if there are none.
  void split(std::vector<int64_t> element_counts = {}) {
    is_split = true;
    counts = std::move(element_counts);
  }

  c10::SmallVector<Operand, 1> operands;
  std::vector<int64_t> counts;
  bool is_split = false;
};

// One collective of the engine.
struct PlannedStep {
  // The operand whose dtype the others must have. Null in a barrier.
  const Operand* first_operand() const {
    const Side& side = inputs.operands.empty() ? outputs : inputs;
    return side.operands.empty() ? nullptr : &side.operands.front();
  }

  bridge::Kind kind = bridge::Kind::Barrier;
  size_t root = 0;
  // The dtype that the user passed, and the one that the engine works in.
  at::ScalarType declared = at::kByte;
  at::ScalarType type = at::kByte;
  bool in_place = false;
  Side inputs;
  Side outputs;
};

// Built by begin() and the methods after it, once for each step, and then sealed. Any of
// these may throw a Refusal.
class DensePlan final : public Plan {
 public:
  // Where `outputs_may_overlap`, the last of them wins.
  DensePlan(int rank, int size, bool outputs_may_overlap)
      : rank_(rank), size_(size), outputs_may_overlap_(outputs_may_overlap) {}

  void reduce_with(const c10d::ReduceOp& op);

  void begin(bridge::Kind kind, size_t root = 0);
  Side& read(const at::Tensor& tensor, Argument name) { return add(tensor, name, Access::kRead); }
  Side& write(const at::Tensor& tensor, Argument name) { return add(tensor, name, Access::kWrite); }
  void read_each(at::TensorList list, const char* name) { add_each(list, name, Access::kRead); }
  void write_each(at::TensorList list, const char* name) { add_each(list, name, Access::kWrite); }

  // For a call that has one tensor, which this rank reads, writes or both.
  void update(const at::Tensor& tensor, Argument argument, bool reads = true, bool writes = true);

  // After the steps, which work on dense CPU tensors of the backend's own: copies a part of those
  // into the user's `to`. The call's results are then only such tensors.
  void copy_at_end(const at::Tensor& from, const at::Tensor& to, Argument argument);

  // For a barrier, which has no tensor.
  void wait_for(c10::Device device) { device_ = device; }

  // Checks the call as a whole, and decides which operands need a dense copy.
  void seal();

  // After run_on(): allocates and loads what the call's own copies and sums need, on this thread.
  void prepare_device(bool may_reduce_there);

  bridge::Step next_step() override;
  std::optional<bridge::Step> direct_step() override;
  void finish() override;

  const PlannedStep& first_step() const { return steps_.front(); }

 private:
  int64_t next_cost() const override;
  Side& add(const at::Tensor& tensor, Argument argument, Access access);
  void add_each(at::TensorList tensors, const char* name, Access access);
  void choose_type(PlannedStep& step) const;
  void resolve_overlaps();
  bridge::Side append_spans(const Side& side);
  bridge::Step to_bridge(size_t index);
  void make_copies();

  const int rank_;
  const int size_;
  const bool outputs_may_overlap_;
  std::optional<bridge::ReduceOp> op_;
  std::optional<at::Scalar> factor_;
  c10::SmallVector<PlannedStep, 1> steps_;
  // From and to.
  std::vector<std::pair<Operand, Operand>> final_copies_;
  // Keeps the memory alive even if the user points a tensor at another storage during the call.
  c10::SmallVector<at::Storage, 2> storages_;
  c10::SmallVector<bridge::Span, 6> spans_;
  size_t next_ = 0;
};

}  // namespace ucc_rs
