#include "device/reduce.h"

#include <ATen/ATen.h>

#include "base/dtype.h"

namespace ucc_rs {
namespace {

using bridge::ReduceOp;

// ATen may return either of -0 and +0. Combining the bits of equal values puts -0 below +0.
void order_floats(at::Tensor& output, const at::Tensor& left, const at::Tensor& right, bool least) {
  const at::ScalarType bits = bitwise_type(left.scalar_type());
  const at::Tensor tie = least ? at::bitwise_or(left.view(bits), right.view(bits))
                               : at::bitwise_and(left.view(bits), right.view(bits));
  at::where_out(output, at::eq(left, right), tie.view(left.scalar_type()),
                least ? at::minimum(left, right) : at::maximum(left, right));
}

void combine(at::Tensor& output, const at::Tensor& left, const at::Tensor& right, ReduceOp op) {
  if (output.is_floating_point() && (op == ReduceOp::Min || op == ReduceOp::Max)) {
    return order_floats(output, left, right, op == ReduceOp::Min);
  }
  switch (op) {
    case ReduceOp::Product: at::mul_out(output, left, right); break;
    case ReduceOp::Min: at::minimum_out(output, left, right); break;
    case ReduceOp::Max: at::maximum_out(output, left, right); break;
    case ReduceOp::BitAnd: at::bitwise_and_out(output, left, right); break;
    case ReduceOp::BitOr: at::bitwise_or_out(output, left, right); break;
    case ReduceOp::BitXor: at::bitwise_xor_out(output, left, right); break;
    default: at::add_out(output, left, right);
  }
}

// The divisor is a tensor on the device, because CUDA would multiply by a scalar's reciprocal.
at::Tensor divided(const at::Tensor& sum, int64_t count) {
  if (sum.is_floating_point()) {
    return at::div(sum, at::full({1}, count, sum.options()));
  }
  return at::div(sum.to(at::kLong), at::full({1}, count, sum.options().dtype(at::kLong)), "trunc");
}

}  // namespace

at::ScalarType arithmetic_type(bridge::DType dtype) {
  using bridge::DType;
  switch (dtype) {
    case DType::Bool:
    case DType::U8: return at::kByte;
    case DType::I8: return at::kChar;
    case DType::U16:
    case DType::I16: return at::kShort;
    case DType::U32:
    case DType::I32: return at::kInt;
    case DType::U64:
    case DType::I64: return at::kLong;
    case DType::BF16: return at::kBFloat16;
    case DType::Complex32:
    case DType::F16: return at::kHalf;
    case DType::Complex64:
    case DType::F32: return at::kFloat;
    case DType::Complex128:
    case DType::F64: return at::kDouble;
    default: TORCH_CHECK(false, std::string(bridge::dtype_name(dtype)), " has no arithmetic");
  }
}

ReduceOp op_on_bools(ReduceOp op) {
  return op == ReduceOp::Sum ? ReduceOp::BitOr : op;
}

void reduce_in_order(at::Tensor output, at::TensorList terms, ReduceOp op) {
  if (terms.size() == 1) {
    output.copy_(terms[0]);
    return;
  }
  // ATen works in float32 within one operation, and so rounds two 16-bit terms once.
  if (terms.size() == 2 && op != ReduceOp::Avg) {
    return combine(output, terms[0], terms[1], op);
  }
  const bool compares = op == ReduceOp::Min || op == ReduceOp::Max;
  const at::ScalarType type = output.scalar_type();
  at::Tensor total =
      terms[0].to(compares ? type : accumulation_type(type), /*non_blocking=*/true, /*copy=*/true);
  for (const at::Tensor& term : terms.slice(1)) {
    combine(total, total, term, op);
  }
  output.copy_(op == ReduceOp::Avg ? divided(total, std::ssize(terms)) : total);
}

}  // namespace ucc_rs
