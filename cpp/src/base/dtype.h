// PyTorch's dtypes and reductions as the engine knows them.
#pragma once

#include <bridge.h>
#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace ucc_rs {

inline bridge::DType engine_dtype(at::ScalarType type) {
  using bridge::DType;
  switch (type) {
    case at::kBool: return DType::Bool;
    case at::kByte: return DType::U8;
    case at::kChar: return DType::I8;
    case at::kUInt16: return DType::U16;
    case at::kShort: return DType::I16;
    case at::kUInt32: return DType::U32;
    case at::kInt: return DType::I32;
    case at::kUInt64: return DType::U64;
    case at::kLong: return DType::I64;
    case at::kHalf: return DType::F16;
    case at::kBFloat16: return DType::BF16;
    case at::kFloat: return DType::F32;
    case at::kDouble: return DType::F64;
    case at::kComplexHalf: return DType::Complex32;
    case at::kComplexFloat: return DType::Complex64;
    case at::kComplexDouble: return DType::Complex128;
    case at::kFloat8_e4m3fn: return DType::F8E4M3Fn;
    case at::kFloat8_e4m3fnuz: return DType::F8E4M3Fnuz;
    case at::kFloat8_e5m2: return DType::F8E5M2;
    case at::kFloat8_e5m2fnuz: return DType::F8E5M2Fnuz;
    case at::kFloat8_e8m0fnu: return DType::F8E8M0Fnu;
    default: break;
  }
  switch (c10::elementSize(type)) {
    case 1: return DType::Bits8;
    case 2: return DType::Bits16;
    case 4: return DType::Bits32;
    default: return DType::Bits64;
  }
}

// Empty for PREMUL_SUM, which also has a factor, and for what is no reduction.
inline std::optional<bridge::ReduceOp> plain_op(c10d::ReduceOp::RedOpType op) {
  switch (op) {
    case c10d::ReduceOp::SUM: return bridge::ReduceOp::Sum;
    case c10d::ReduceOp::PRODUCT: return bridge::ReduceOp::Product;
    case c10d::ReduceOp::MIN: return bridge::ReduceOp::Min;
    case c10d::ReduceOp::MAX: return bridge::ReduceOp::Max;
    case c10d::ReduceOp::AVG: return bridge::ReduceOp::Avg;
    case c10d::ReduceOp::BAND: return bridge::ReduceOp::BitAnd;
    case c10d::ReduceOp::BOR: return bridge::ReduceOp::BitOr;
    case c10d::ReduceOp::BXOR: return bridge::ReduceOp::BitXor;
    default: return std::nullopt;
  }
}

// The type that arithmetic on `type` is carried out in.
inline at::ScalarType accumulation_type(at::ScalarType type) {
  if (type == at::kComplexHalf) {
    return at::kComplexFloat;
  }
  const bool narrow = type == at::kHalf || type == at::kBFloat16 || c10::isFloat8Type(type);
  return narrow ? at::kFloat : type;
}

// A type of the same width that every copy kernel supports.
inline at::ScalarType bitwise_type(at::ScalarType type) {
  switch (c10::elementSize(type)) {
    case 1: return at::kByte;
    case 2: return at::kShort;
    case 4: return at::kInt;
    case 8: return at::kLong;
    default: return type;
  }
}

// The name that Python users know, such as "float32".
inline std::string dtype_name(at::ScalarType type) {
  const bridge::DType known = engine_dtype(type);
  return known < bridge::DType::Bits8 ? std::string(bridge::dtype_name(known))
                                      : std::string(c10::toString(type));
}

}  // namespace ucc_rs
