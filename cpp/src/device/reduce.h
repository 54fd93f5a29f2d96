// Reductions on an accelerator, made of ATen's operations, with the numbers of the CPU's kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <bridge.h>

namespace ucc_rs {

// A type with kernels on every device, in which the engine's ops give `dtype` the right bits.
at::ScalarType arithmetic_type(bridge::DType dtype);

// The op that does the same to bytes of 0 and 1.
bridge::ReduceOp op_on_bools(bridge::ReduceOp op);

// Queues the reduction on the current stream. `output` may be one of the terms.
void reduce_in_order(at::Tensor output, at::TensorList terms, bridge::ReduceOp op);

}  // namespace ucc_rs
