// The plan of every call on dense tensors.
#pragma once

#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "tensors/operand.h"
#include "tensors/plan.h"

namespace ucc_rs {

// The inputs or the outputs of one exchange: nothing, one tensor, a tensor for each rank, or one
// tensor that is cut into a part for each rank.
struct Side {
  // Cuts the one tensor into parts of `counts` elements, or into equal parts if there are none.
  void cut(std::vector<int64_t> element_counts = {}) {
    is_cut = true;
    counts = std::move(element_counts);
  }

  c10::SmallVector<Operand, 1> operands;
  std::vector<int64_t> counts;
  bool is_cut = false;
};

// One collective of the engine.
struct Exchange {
  bridge::Kind kind = bridge::Kind::Barrier;
  size_t root = 0;
  // The dtype that the user passed, and the one that the engine works in.
  at::ScalarType declared = at::kByte;
  at::ScalarType type = at::kByte;
  bool in_place = false;
  Side inputs;
  Side outputs;
};

// Built by begin() and the methods after it, once for each exchange, and then sealed. Any of
// these may throw a Refusal.
class DensePlan final : public Plan {
 public:
  DensePlan(int rank, int size) : rank_(rank), size_(size) {}

  void reduce_with(const c10d::ReduceOp& op);

  void begin(bridge::Kind kind, size_t root = 0);
  Side& read(const at::Tensor& tensor, Argument argument);
  Side& write(const at::Tensor& tensor, Argument argument);
  void read_each(const std::vector<at::Tensor>& tensors, const char* name);
  void write_each(const std::vector<at::Tensor>& tensors, const char* name);

  // For a call that has one tensor, which this rank reads, writes or both.
  void update(const at::Tensor& tensor, Argument argument, bool reads = true, bool writes = true);

  // For a barrier, which has no tensor.
  void wait_for(c10::Device device) { device_ = device; }

  // Checks the call as a whole, and decides which operands need a dense copy.
  void seal();

  bridge::Step next_step() override;
  void finish() override;

  const Exchange& first() const { return exchanges_.front(); }

 private:
  int64_t next_cost() const override;
  void add(Side& side, const at::Tensor& tensor, Argument argument, Access access);
  void choose_type(Exchange& exchange) const;
  void resolve_overlaps();
  bool is_own_part(const Exchange& exchange, const Operand& input, const Operand& output) const;
  bridge::Span part(const Side& side, int rank) const;
  void append_spans(const Side& side);
  void make_copies();

  const int rank_;
  const int size_;
  std::optional<bridge::ReduceOp> op_;
  std::optional<at::Scalar> factor_;
  c10::SmallVector<Exchange, 1> exchanges_;
  // A tensor can be pointed at another storage while the call runs.
  c10::SmallVector<at::Storage, 2> storages_;
  c10::SmallVector<bridge::Span, 6> spans_;
  size_t next_ = 0;
};

}  // namespace ucc_rs
