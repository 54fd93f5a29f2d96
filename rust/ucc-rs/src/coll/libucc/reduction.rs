//! Which reductions libucc gets exactly right.

use ucc_sys::ucc::*;

use crate::base::dtype::DType;
use crate::reduce::op::ReduceOp;

/// An operator and an element type, in libucc's terms.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reduction {
    pub(super) op: ucc_reduction_op_t,
    pub(super) datatype: ucc_datatype_t,
    pub(super) element_size: usize,
}

impl Reduction {
    /// For collectives that only move data, and ignore the operator.
    pub(super) const NONE: Self = Self { op: UCC_OP_SUM, datatype: UCC_DT_UINT8, element_size: 1 };

    /// libucc has no float16 on the CPU, truncates bfloat16, loses NaNs in a minimum or maximum,
    /// and averages by multiplying with a rounded reciprocal. So an average is only its sum here.
    pub(crate) fn of(op: ReduceOp, dtype: DType) -> Option<Self> {
        let (datatype, is_integer) = match dtype {
            DType::U8 => (UCC_DT_UINT8, true),
            DType::I8 => (UCC_DT_INT8, true),
            DType::U16 => (UCC_DT_UINT16, true),
            DType::I16 => (UCC_DT_INT16, true),
            DType::U32 => (UCC_DT_UINT32, true),
            DType::I32 => (UCC_DT_INT32, true),
            DType::U64 => (UCC_DT_UINT64, true),
            DType::I64 => (UCC_DT_INT64, true),
            DType::F32 => (UCC_DT_FLOAT32, false),
            DType::F64 => (UCC_DT_FLOAT64, false),
            _ => return None,
        };
        let op = match op {
            ReduceOp::Sum | ReduceOp::PremulSum | ReduceOp::Avg => UCC_OP_SUM,
            ReduceOp::Product => UCC_OP_PROD,
            ReduceOp::Min if is_integer => UCC_OP_MIN,
            ReduceOp::Max if is_integer => UCC_OP_MAX,
            ReduceOp::BitAnd if is_integer => UCC_OP_BAND,
            ReduceOp::BitOr if is_integer => UCC_OP_BOR,
            ReduceOp::BitXor if is_integer => UCC_OP_BXOR,
            _ => return None,
        };
        Some(Self { op, datatype, element_size: dtype.size() })
    }
}
