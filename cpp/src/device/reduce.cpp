// Reductions on an accelerator, made of ATen's operations, with the same results as on the CPU.
#include <ATen/ATen.h>

#include <bit>

#include "base/dtype.h"
#include "device/stream.h"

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

// A type with kernels on every device, in which the engine's ops give `dtype` the right bits.
at::ScalarType arithmetic_type(bridge::DType dtype) {
  TORCH_CHECK(dtype <= bridge::DType::Complex128, std::string(bridge::dtype_name(dtype)),
              " has no arithmetic");
  // Inverts engine_dtype(), so that there is one table of dtypes.
  auto type = at::ScalarType{};
  while (engine_dtype(type) != dtype) {
    type = static_cast<at::ScalarType>(static_cast<int>(type) + 1);
  }
  const bool is_bits = type == at::kBool || c10::isBarebonesUnsignedType(type);
  return is_bits ? bitwise_type(type) : c10::toRealValueType(type);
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

}  // namespace

void DeviceStream::reduce(const bridge::Span* spans, size_t len, bridge::DType dtype,
                          ReduceOp op) const {
  const PlainAten plain;
  const auto guard = enter();
  const at::ScalarType type = arithmetic_type(dtype);
  std::vector<at::Tensor> terms;
  for (const bridge::Span& input : c10::ArrayRef(spans + 1, len - 1)) {
    terms.push_back(elements_of(input, type, device()));
  }
  // Bools are held as bytes, whose sum would not stay 0 or 1.
  const bool is_or = dtype == bridge::DType::Bool && op == ReduceOp::Sum;
  reduce_in_order(elements_of(spans[0], type, device()), terms, is_or ? ReduceOp::BitOr : op);
}

void DeviceStream::warm_up_reduce(size_t bytes, int ranks, bridge::DType dtype, ReduceOp op) {
  // No chunk is longer than the first, and the allocator keeps small blocks apart from large ones.
  constexpr size_t kLongest = 32 << 20, kSmall = 512;
  const bool compares = op == ReduceOp::Min || op == ReduceOp::Max;
  if (!bridge::device_supports(op, dtype)) {
    return;
  }
  const bool has_temporaries = ranks > 2 || compares || op == ReduceOp::Avg;
  for (const size_t len :
       {kSmall, has_temporaries ? std::clamp(std::bit_ceil(bytes), kSmall, kLongest) : kSmall}) {
    if (is_first(
            {static_cast<int64_t>(len), static_cast<int64_t>(dtype), static_cast<int64_t>(op)})) {
      const std::unique_ptr<StreamMemory> scratch(allocate(len, /*is_pinned=*/false));
      const std::vector<bridge::Span> spans(1 + std::min(ranks, 3), {scratch->data(), len});
      reduce(spans.data(), spans.size(), dtype, op);
    }
  }
}

}  // namespace ucc_rs
