// all_reduce of a sparse COO tensor.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "tensors/plan.h"

namespace ucc_rs {

// May throw a Refusal.
std::unique_ptr<Plan> plan_sparse_all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op,
                                             int rank, int size);

}  // namespace ucc_rs
