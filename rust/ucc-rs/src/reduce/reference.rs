//! A slow scalar model of the reductions for the tests. It shares no arithmetic with the kernels:
//! integers are `i128`s, and 16-bit floats are decoded and rounded from their definitions.

use super::op::ReduceOp;
use crate::base::dtype::DType;

#[derive(Clone, Copy)]
pub(super) enum Scalar {
    Bool,
    Integer { bits: u32, signed: bool },
    Float(Float),
}

/// The widths of an IEEE 754 format's fields.
#[derive(Clone, Copy)]
pub(super) struct Float {
    pub exponent: u32,
    pub fraction: u32,
}

impl Scalar {
    /// The type of an element, or of each half of a complex one.
    pub(super) fn of(dtype: DType) -> Self {
        use DType::*;

        let bits = dtype.size() as u32 * 8;
        let float = |exponent, fraction| Self::Float(Float { exponent, fraction });
        match dtype {
            Bool => Self::Bool,
            BF16 => float(8, 7),
            F16 | Complex32 => float(5, 10),
            F32 | Complex64 => float(8, 23),
            F64 | Complex128 => float(11, 52),
            _ => Self::Integer { bits, signed: matches!(dtype, I8 | I16 | I32 | I64) },
        }
    }

    pub(super) fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Integer { bits, .. } => bits as usize / 8,
            Self::Float(float) => (1 + float.exponent + float.fraction) as usize / 8,
        }
    }

    /// Reduces one element, given and returned as bits.
    pub(super) fn reduce(self, op: ReduceOp, divisor: usize, inputs: &[u64]) -> u64 {
        let divisor = if op == ReduceOp::Avg { divisor } else { 1 };
        match self {
            Self::Bool => {
                let trues = inputs.iter().filter(|&&byte| byte != 0).count();
                u64::from(match op {
                    ReduceOp::Sum | ReduceOp::Max | ReduceOp::BitOr => trues > 0,
                    ReduceOp::BitXor => trues % 2 == 1,
                    _ => trues == inputs.len(),
                })
            }
            Self::Integer { bits, signed } => {
                let unused = 128 - bits;
                let wrap = |x: i128| match signed {
                    true => (x << unused) >> unused,
                    false => x & ((1 << bits) - 1),
                };
                let values = inputs.iter().map(|&x| wrap(x.into()));
                let total = values.reduce(|a, b| match op {
                    ReduceOp::Product => wrap(a.wrapping_mul(b)),
                    ReduceOp::Min => a.min(b),
                    ReduceOp::Max => a.max(b),
                    ReduceOp::BitAnd => a & b,
                    ReduceOp::BitOr => a | b,
                    ReduceOp::BitXor => a ^ b,
                    _ => wrap(a + b),
                });
                (total.unwrap() / divisor as i128) as u64
            }
            Self::Float(float) => {
                // float64 has over twice float32's precision, so rounding the result of one
                // operation a second time gives what float32 arithmetic gives.
                let round = |x: f64| if self.size() < 8 { x as f32 as f64 } else { x };
                let values = inputs.iter().map(|&x| float.decode(x));
                let total = values.reduce(|a, b| match op {
                    _ if a.is_nan() || b.is_nan() => f64::NAN,
                    ReduceOp::Product => round(a * b),
                    ReduceOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
                    ReduceOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
                    _ => round(a + b),
                });
                float.encode(round(total.unwrap() / divisor as f64))
            }
        }
    }
}

impl Float {
    pub(super) fn sign(self) -> u64 {
        1 << (self.exponent + self.fraction)
    }

    pub(super) fn infinity(self) -> u64 {
        self.sign() - (1 << self.fraction)
    }

    fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    /// The distance between neighbouring values with this exponent field, for 32 bits or fewer.
    fn spacing(self, field: u64) -> f64 {
        let power = field.max(1) as i32 - self.bias() - self.fraction as i32;
        f64::from_bits(((1023 + power) as u64) << 52)
    }

    fn decode(self, bits: u64) -> f64 {
        if self.fraction == 52 {
            return f64::from_bits(bits);
        }
        let magnitude = bits & (self.sign() - 1);
        let field = magnitude >> self.fraction;
        let steps = magnitude - (field.saturating_sub(1) << self.fraction);
        let value = match magnitude.cmp(&self.infinity()) {
            std::cmp::Ordering::Less => steps as f64 * self.spacing(field),
            std::cmp::Ordering::Equal => f64::INFINITY,
            std::cmp::Ordering::Greater => f64::NAN,
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    pub(super) fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.infinity() | 1 << (self.fraction - 1);
        }
        if self.fraction == 52 {
            return value.to_bits();
        }
        let power = (value.abs().to_bits() >> 52) as i32 - 1023;
        let magnitude = if power > self.bias() {
            self.infinity()
        } else {
            let field = (power + self.bias()).max(1) as u64;
            let steps = (value.abs() / self.spacing(field)).round_ties_even() as u64;
            ((field - 1) << self.fraction) + steps
        };
        magnitude | if value.is_sign_negative() { self.sign() } else { 0 }
    }
}
