//! Element-wise reduction of several buffers into one.
//!
//! An element's result depends only on its inputs and their order, never on the buffer's length or
//! alignment, the instruction set or the thread. To that end every NaN result is the positive quiet
//! NaN with no payload, MIN and MAX order -0 below +0, and a true bool result is 1.

mod float_mode;
mod floats;
mod fold;
mod integers;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod op;
#[cfg(test)]
mod reference;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::num::NonZeroUsize;

use self::fold::{BULK_STEP, Job, Loops};
use self::isa::Isa;
use self::op::ReduceOp;
use crate::base::dtype::DType;

/// The instruction set that reductions use on this CPU: `avx512`, `avx2`, `neon` or `scalar`.
pub fn vector_instructions() -> &'static str {
    Isa::best().name()
}

/// One operation on one element type, ready to run on this CPU.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    loops: Loops,
    divisor: NonZeroUsize,
    element_size: usize,
    is_streaming: bool,
    is_interleaved: bool,
}

impl Kernel {
    /// Returns `None` where `op` does not support `dtype`, and for AVG with a divisor of zero.
    ///
    /// Only AVG uses `divisor`, which need not equal the number of inputs: 1 gives the plain sum.
    pub(crate) fn new(dtype: DType, op: ReduceOp, divisor: usize) -> Option<Self> {
        Self::for_isa(Isa::best(), dtype, op, divisor)
    }

    fn for_isa(isa: Isa, dtype: DType, op: ReduceOp, divisor: usize) -> Option<Self> {
        use DType as D;

        if !op.supports(dtype) {
            return None;
        }
        let (op, divisor) = match op {
            ReduceOp::Avg if divisor != 1 => (op, NonZeroUsize::new(divisor)?),
            ReduceOp::Avg | ReduceOp::PremulSum => (ReduceOp::Sum, NonZeroUsize::MIN),
            _ => (op, NonZeroUsize::MIN),
        };
        let loops = match dtype {
            D::Bool => integers::bool_loops(isa, op),
            D::U8 => integers::loops::<u8>(isa, op),
            D::I8 => integers::loops::<i8>(isa, op),
            D::U16 => integers::loops::<u16>(isa, op),
            D::I16 => integers::loops::<i16>(isa, op),
            D::U32 => integers::loops::<u32>(isa, op),
            D::I32 => integers::loops::<i32>(isa, op),
            D::U64 => integers::loops::<u64>(isa, op),
            D::I64 => integers::loops::<i64>(isa, op),
            D::BF16 => floats::loops::<half::bf16>(isa, op),
            D::F16 | D::Complex32 => floats::loops::<half::f16>(isa, op),
            D::F32 | D::Complex64 => floats::loops::<f32>(isa, op),
            D::F64 | D::Complex128 => floats::loops::<f64>(isa, op),
            _ => None,
        }?;
        Some(Self {
            loops,
            divisor,
            element_size: dtype.size(),
            is_streaming: false,
            is_interleaved: false,
        })
    }

    /// The same, for long buffers. One that `is_streaming` writes `out` past the cache, where the
    /// CPU and its alignment allow that. One that `is_interleaved` reads several pages in turns.
    pub(crate) fn with_access(self, is_streaming: bool, is_interleaved: bool) -> Self {
        Self { is_streaming, is_interleaved, ..self }
    }

    /// The size of one element in bytes.
    pub(crate) fn element_size(&self) -> usize {
        self.element_size
    }

    /// Stores `inputs[0][i] op inputs[1][i] op ...`, evaluated from the left, to `out[i]` and
    /// `copy[i]`.
    ///
    /// # Safety
    ///
    /// `inputs` is not empty and `bytes` is a multiple of the element size. Every pointer is valid
    /// for `bytes` bytes, at any alignment, and nobody else writes to them meanwhile. Any two of
    /// the buffers are either the same or disjoint, unless both are inputs.
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        out: *mut u8,
        copy: Option<*mut u8>,
        inputs: &[*const u8],
        bytes: usize,
    ) {
        debug_assert!(!inputs.is_empty() && bytes.is_multiple_of(self.element_size));
        let is_streamed = self.is_streaming && out.addr().is_multiple_of(BULK_STEP);
        let job = Job {
            out,
            copy,
            inputs,
            divisor: self.divisor,
            is_streamed,
            is_interleaved: self.is_interleaved,
        };
        let split = bytes - bytes % BULK_STEP;
        let _mode = float_mode::Ieee::enter();
        // SAFETY: the caller vouches for the buffers, and an `Isa` exists only for instructions
        // that this CPU has.
        unsafe {
            if split > 0 {
                (self.loops.bulk)(&job, 0, split);
            }
            if split < bytes {
                (self.loops.tail)(&job, split, bytes);
            }
        }
    }
}

/// Runs a library's arithmetic with the rounding and denormals that our kernels have.
pub(crate) fn in_default_float_mode<T>(action: impl FnOnce() -> T) -> T {
    let _mode = float_mode::Ieee::enter();
    action()
}
