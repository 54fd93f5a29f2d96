// The "record_param_comms" event, from which PARAM and Chakra traces are made.
#include "backend/backend.h"

namespace ucc_rs {
namespace {

// Trace tools know operations by the names that NCCL's backend gives them.
const char* trace_name(OpType type, const char* fallback) {
  switch (type) {
    case OpType::ALLREDUCE: return "allreduce";
    case OpType::ALLREDUCE_COALESCED: return "allreduce_coalesced";
    case OpType::_ALLGATHER_BASE: return "_allgather_base";
    case OpType::_REDUCE_SCATTER_BASE: return "_reduce_scatter_base";
    case OpType::ALLTOALL_BASE: return "all_to_allv";
    default: return fallback;
  }
}

bool has_root(OpType type) {
  return type == OpType::BROADCAST || type == OpType::REDUCE || type == OpType::GATHER ||
         type == OpType::SCATTER;
}

int64_t total_numel(const std::vector<at::Tensor>& tensors) {
  int64_t total = 0;
  for (const at::Tensor& tensor : tensors) {
    total += tensor.numel();
  }
  return total;
}

// The elements for each rank. Empty if the side is not divided among the ranks, or split evenly.
std::vector<int64_t> split_sizes(const Side& side) {
  std::vector<int64_t> sizes = side.counts;
  if (side.operands.size() > 1) {
    for (const Operand& operand : side.operands) {
      sizes.push_back(operand.numel());
    }
  }
  return sizes;
}

// The distance between consecutive global ranks, or -1 if it varies.
int rank_stride(const std::vector<uint64_t>& ranks) {
  const auto gap = [&](size_t index) { return static_cast<int>(ranks[index] - ranks[index - 1]); };
  for (size_t index = 2; index < ranks.size(); ++index) {
    if (gap(index) != gap(1)) {
      return -1;
    }
  }
  return ranks.size() < 2 ? 1 : gap(1);
}

}  // namespace

void Backend::record_param_comms(const Operation& operation, int64_t number, const Plan& plan,
                                 bool blocking, int peer) const {
  const Tensors inputs = plan.inputs().vec();
  const Tensors outputs = plan.results().vec();
  const Tensors& typed = inputs.empty() ? outputs : inputs;
  const auto* dense = dynamic_cast<const DensePlan*>(&plan);
  const auto input_splits =
      dense ? split_sizes(dense->first_step().inputs) : std::vector<int64_t>();
  const auto output_splits =
      dense ? split_sizes(dense->first_step().outputs) : std::vector<int64_t>();

  const auto sequence = std::make_tuple(number, c10d::isP2POp(operation.type));
  const auto group = std::make_tuple(pg_uid_, pg_desc_);
  const auto& ranks = options_->global_ranks_in_group;
  const int first_rank = ranks.empty() ? 0 : static_cast<int>(ranks.front());
  const int stride = rank_stride(ranks);
  const char* name = trace_name(operation.type, operation.name);
  const at::ScalarType type = typed.empty() ? at::kByte : typed.front().scalar_type();
  // As on NCCL, this is a message's peer or a call's root. PyTorch shows it as "Dst Rank" and so
  // on.
  int rank = c10d::isP2POp(operation.type) ? peer : rank_;
  if (dense && has_root(operation.type)) {
    rank = static_cast<int>(dense->first_step().root);
  }
  UCC_RS_RECORD_PARAM_COMMS(!blocking, sequence, group, inputs, outputs, rank, name,
                            total_numel(inputs), total_numel(outputs), type, input_splits,
                            output_splits, first_rank, stride, size_);
}

}  // namespace ucc_rs
