//! Reduction operations and the element types that each accepts.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::dtype::DType;

/// How a reduction combines the ranks' elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum ReduceOp {
    /// The sum. Integers wrap, and bools are ORed.
    Sum,
    /// The product. Integers wrap, and bools are ANDed.
    Product,
    /// The least value, or NaN if any is NaN.
    Min,
    /// The greatest value, or NaN if any is NaN.
    Max,
    /// The sum divided by the number of ranks. Integers round towards zero.
    Avg,
    /// Bitwise AND.
    BitAnd,
    /// Bitwise OR.
    BitOr,
    /// Bitwise exclusive OR.
    BitXor,
    /// The sum of inputs that each rank has already scaled by its own factor.
    #[doc(hidden)]
    PremulSum,
}

impl ReduceOp {
    /// Whether a device can do this. PyTorch neither compares nor divides unsigned types wider than a
    /// byte.
    #[doc(hidden)]
    #[inline]
    pub fn is_on_devices(self, dtype: DType) -> bool {
        !matches!(dtype, DType::U16 | DType::U32 | DType::U64)
            || !matches!(self, Self::Min | Self::Max | Self::Avg)
    }

    /// Every operation, indexed by its code.
    pub(crate) const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Avg,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
        Self::PremulSum,
    ];

    /// PyTorch's name for the operation, such as `BAND`.
    #[doc(hidden)]
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "SUM",
            Self::Product => "PRODUCT",
            Self::Min => "MIN",
            Self::Max => "MAX",
            Self::Avg => "AVG",
            Self::BitAnd => "BAND",
            Self::BitOr => "BOR",
            Self::BitXor => "BXOR",
            Self::PremulSum => "PREMUL_SUM",
        }
    }

    /// The inverse of `op as u8`.
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }

    /// Whether elements of `dtype` can be reduced with this operation.
    #[doc(hidden)]
    pub fn supports(self, dtype: DType) -> bool {
        use DType::*;

        match dtype {
            Bool => !matches!(self, Self::Avg | Self::PremulSum),
            U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64 => self != Self::PremulSum,
            F16 | BF16 | F32 | F64 => !matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor),
            Complex32 | Complex64 | Complex128 => {
                matches!(self, Self::Sum | Self::Avg | Self::PremulSum)
            }
            F8E4M3Fn | F8E4M3Fnuz | F8E5M2 | F8E5M2Fnuz | F8E8M0Fnu => false,
            Bits8 | Bits16 | Bits32 | Bits64 => false,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
