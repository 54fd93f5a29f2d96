//! The arithmetic between hosts. Partial sums of 16-bit floats are float32, so only the last rounds.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::local::is_dry_run;
use crate::base::dtype::DType;
use crate::call::lower::Lowered;
use crate::coll::select::has_wide_sums;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::reduce::{Kernel, in_default_float_mode};

/// The numbers that are widened, added and narrowed in one go, which stay in L1 meanwhile.
const BLOCK: usize = 1024;

/// The numbers that one pass of a conversion's vector loop takes.
const LANES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Sums<'a> {
    step: &'a Lowered<'a>,
    /// How many times as long as an input a partial sum is.
    pub(super) width: usize,
}

impl<'a> Sums<'a> {
    pub(super) fn of(step: &'a Lowered<'a>) -> Self {
        Self { step, width: if has_wide_sums(step.op, step.dtype) { 2 } else { 1 } }
    }

    /// Reduces `terms`, which are inputs or partial sums, in their order. `sum` may be one of them.
    pub(super) fn partial(self, sum: Buffer<'_>, terms: &[Buffer<'_>]) {
        match self.width {
            _ if is_dry_run() => {}
            1 => sum.reduce(self.step.partial().kernel(), None, terms.iter().copied()),
            _ => self.in_float32(sum, terms, false),
        }
    }

    /// The same, for the terms that complete the reduction.
    pub(super) fn total(self, output: Buffer<'_>, terms: &[Buffer<'_>]) {
        if is_dry_run() || output.is_empty() {
        } else if self.step.scale == 1 && terms.iter().all(|term| term.len() == output.len()) {
            output.reduce(self.step.kernel(), None, terms.iter().copied());
        } else {
            self.in_float32(output, terms, true);
        }
    }

    fn in_float32(self, sum: Buffer<'_>, terms: &[Buffer<'_>], is_total: bool) {
        let step = if is_total { *self.step } else { self.step.partial() };
        let kernel: Kernel = Lowered { dtype: DType::F32, ..step }.kernel();
        let count = sum.len() / if is_total { 2 } else { 4 };
        let memory = BounceBuffer::new(4 * BLOCK.min(count) * (terms.len() + 1));
        for at in (0..count).step_by(BLOCK) {
            let len = BLOCK.min(count - at);
            let spare = |nth: usize| memory.buffer().part(4 * len * nth, 4 * len);
            let wide = terms.iter().enumerate().map(|(nth, term)| {
                if term.len() == 4 * count {
                    return term.part(4 * at, 4 * len);
                }
                let (wide, narrow) = (spare(nth), term.part(2 * at, 2 * len));
                convert(wide, narrow, &step, widen::<LANES>, widen::<1>);
                wide
            });
            if is_total {
                let (wide_sum, output) = (spare(terms.len()), sum.part(2 * at, 2 * len));
                wide_sum.reduce(kernel, None, wide);
                convert(wide_sum, output, &step, narrow::<LANES>, narrow::<1>);
            } else {
                sum.part(4 * at, 4 * len).reduce(kernel, None, wide);
            }
        }
    }
}

/// Applies `many` to each [`LANES`] numbers of both buffers, and `one` to each of the rest.
fn convert(
    wide: Buffer<'_>,
    narrow: Buffer<'_>,
    step: &Lowered,
    many: impl Fn(Buffer, Buffer, &Lowered),
    one: impl Fn(Buffer, Buffer, &Lowered),
) {
    let (count, wide, narrow) = (
        narrow.len() / 2,
        |at| wide.window(4 * at, 4 * LANES),
        |at| narrow.window(2 * at, 2 * LANES),
    );
    let rest = count - count % LANES;
    in_default_float_mode(|| {
        (0..rest).step_by(LANES).for_each(|at| many(wide(at), narrow(at), step));
        (rest..count).for_each(|at| one(wide(at), narrow(at), step));
    });
}

fn widen<const N: usize>(wide: Buffer<'_>, narrow: Buffer<'_>, step: &Lowered) {
    let (bits, mut numbers) = (narrow.read::<[u16; N]>(), [0f32; N]);
    if step.dtype == DType::BF16 {
        numbers = bits.map(|bits| f32::from_bits(u32::from(bits) << 16));
    } else {
        bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut numbers);
        numbers = numbers.map(|number| number * step.scale as f32);
    }
    wide.write(&numbers);
}

fn narrow<const N: usize>(wide: Buffer<'_>, narrow: Buffer<'_>, step: &Lowered) {
    let (numbers, mut bits) = (wide.read::<[f32; N]>(), [0u16; N]);
    if step.dtype == DType::BF16 {
        bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(&numbers);
    } else {
        bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&numbers);
    }
    narrow.write(&bits);
}
