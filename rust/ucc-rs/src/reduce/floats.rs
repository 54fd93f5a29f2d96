//! The arithmetic of floats. The 16-bit ones are widened to float32 and rounded once, at the end.

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::{Add, Div, Mul};

use half::{bf16, f16};

use super::fold::{Loops, Rule};
use super::isa::Isa;
use super::op::ReduceOp;
use super::vector::{Primitive, Vector};

pub(super) fn loops<F: Format>(isa: Isa, op: ReduceOp) -> Option<Loops> {
    Some(match op {
        ReduceOp::Sum | ReduceOp::PremulSum => isa.loops::<Sum<F>>(),
        ReduceOp::Product => isa.loops::<Product<F>>(),
        ReduceOp::Min => isa.loops::<Min<F>>(),
        ReduceOp::Max => isa.loops::<Max<F>>(),
        ReduceOp::Avg => isa.loops::<Avg<F>>(),
        ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => return None,
    })
}

/// A float in which arithmetic is done.
pub(super) trait Real:
    Primitive + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn from_count(count: usize) -> Self;

    /// The lesser value, with -0 below +0, or some NaN if either is one.
    fn least(self, other: Self) -> Self;

    /// The greater value, with +0 above -0, or some NaN if either is one.
    fn greatest(self, other: Self) -> Self;
}

/// A float in which elements are stored.
pub(super) trait Format {
    type Real: Real;
    /// The elements of one vector as `Real`s.
    type Wide<V: Vector>: Copy + AsMut<[V]>;

    fn widen<V: Vector>(elements: V) -> Self::Wide<V>;

    /// Rounds to nearest even, and gives every NaN the same bits: which payload and sign survive
    /// an operation depends on the CPU and on the order that the compiler gave the operands.
    fn narrow<V: Vector>(wide: Self::Wide<V>) -> V;
}

macro_rules! reals {
    ($($t:ty, $nan:literal;)*) => {$(
        impl Real for $t {
            #[inline(always)]
            fn from_count(count: usize) -> Self {
                count as Self
            }

            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two differ only for a NaN or for zeros of both signs. ORing their bits keeps
                // a NaN a NaN and prefers -0.
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }

            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                // As in `least`, but the signs are ANDed so as to prefer +0.
                let one = if self > other { self } else { other }.to_bits();
                let two = if other > self { other } else { self }.to_bits();
                Self::from_bits((one | two) & ((one & two) | (!0 >> 1)))
            }
        }

        impl Format for $t {
            type Real = Self;
            type Wide<V: Vector> = [V; 1];

            #[inline(always)]
            fn widen<V: Vector>(elements: V) -> [V; 1] {
                [elements]
            }

            #[inline(always)]
            fn narrow<V: Vector>([wide]: [V; 1]) -> V {
                wide.map(|x: Self| if x.is_nan() { Self::from_bits($nan) } else { x })
            }
        }
    )*};
}

reals! {
    f32, 0x7fc0_0000;
    f64, 0x7ff8_0000_0000_0000;
}

impl Format for f16 {
    type Real = f32;
    type Wide<V: Vector> = [V; 2];

    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> [V; 2] {
        elements.widen_f16()
    }

    #[inline(always)]
    fn narrow<V: Vector>(wide: [V; 2]) -> V {
        replace_nans(V::narrow_f16(wide), 0x7c00, 0x7e00)
    }
}

impl Format for bf16 {
    type Real = f32;
    type Wide<V: Vector> = [V; 2];

    /// A bfloat16 is the upper half of a float32, so even and odd lanes widen without a shuffle.
    #[inline(always)]
    fn widen<V: Vector>(elements: V) -> [V; 2] {
        [elements.map(|pair: u32| pair << 16), elements.map(|pair: u32| pair & 0xffff_0000)]
    }

    #[inline(always)]
    fn narrow<V: Vector>(wide: [V; 2]) -> V {
        replace_nans(V::narrow_bf16(wide), 0x7f80, 0x7fc0)
    }
}

#[inline(always)]
fn replace_nans<V: Vector>(halves: V, infinity: i16, nan: i16) -> V {
    halves.map(|bits: i16| if bits & 0x7fff > infinity { nan } else { bits })
}

macro_rules! rules {
    ($($name:ident, $combine:expr, $divides:literal;)*) => {$(
        struct $name<F>(PhantomData<F>);

        impl<F: Format> Rule for $name<F> {
            type Partial<V: Vector> = F::Wide<V>;

            #[inline(always)]
            fn start<V: Vector>(first: V) -> F::Wide<V> {
                F::widen(first)
            }

            #[inline(always)]
            fn combine<V: Vector>(mut partial: F::Wide<V>, next: V) -> F::Wide<V> {
                for (part, next) in partial.as_mut().iter_mut().zip(F::widen(next).as_mut()) {
                    *part = part.zip::<F::Real>(*next, $combine);
                }
                partial
            }

            #[inline(always)]
            fn finish<V: Vector>(mut partial: F::Wide<V>, divisor: NonZeroUsize) -> V {
                if $divides {
                    divide::<F::Real, V>(partial.as_mut(), divisor);
                }
                F::narrow(partial)
            }
        }
    )*};
}

rules! {
    Sum, Add::add, false;
    Product, Mul::mul, false;
    Min, Real::least, false;
    Max, Real::greatest, false;
    Avg, Add::add, true;
}

#[inline(always)]
fn divide<T: Real, V: Vector>(sums: &mut [V], divisor: NonZeroUsize) {
    let count = T::from_count(divisor.get());
    if divisor.is_power_of_two() {
        // This reciprocal is exact, so the much faster multiplication gives the same bits.
        let factor = T::from_count(1) / count;
        for sum in sums {
            *sum = sum.map(|lane: T| lane * factor);
        }
    } else {
        for sum in sums {
            *sum = sum.map(|lane: T| lane / count);
        }
    }
}
