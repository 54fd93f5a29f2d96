//! The arithmetic of integers and bools.

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::{BitAnd, BitOr, BitXor};

use super::fold::{Loops, Rule};
use super::isa::Isa;
use super::op::ReduceOp;
use super::vector::{Primitive, Vector};

pub(super) fn loops<T: Integer>(isa: Isa, op: ReduceOp) -> Option<Loops> {
    // Operations that ignore the sign or the width share their code.
    Some(match op {
        ReduceOp::Sum => isa.loops::<Sum<T::Unsigned>>(),
        ReduceOp::Product => isa.loops::<Product<T::Unsigned>>(),
        ReduceOp::Min => isa.loops::<Min<T>>(),
        ReduceOp::Max => isa.loops::<Max<T>>(),
        ReduceOp::Avg => isa.loops::<Avg<T>>(),
        ReduceOp::BitAnd => isa.loops::<And<u64>>(),
        ReduceOp::BitOr => isa.loops::<Or<u64>>(),
        ReduceOp::BitXor => isa.loops::<Xor<u64>>(),
        ReduceOp::PremulSum => return None,
    })
}

pub(super) fn bool_loops(isa: Isa, op: ReduceOp) -> Option<Loops> {
    Some(match op {
        ReduceOp::Sum | ReduceOp::Max | ReduceOp::BitOr => isa.loops::<Logical<Or<u8>>>(),
        ReduceOp::Product | ReduceOp::Min | ReduceOp::BitAnd => isa.loops::<Logical<And<u8>>>(),
        ReduceOp::BitXor => isa.loops::<Logical<Xor<u8>>>(),
        ReduceOp::Avg | ReduceOp::PremulSum => return None,
    })
}

pub(super) trait Integer:
    Primitive + Ord + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    type Unsigned: Integer;

    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn divide(lanes: &mut [Self], divisor: NonZeroUsize);
}

macro_rules! integers {
    ($($t:ty, $unsigned:ty, $wide:ty;)*) => {$(
        impl Integer for $t {
            type Unsigned = $unsigned;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            // No vector instruction divides integers, so inlining would only add code.
            #[inline(never)]
            fn divide(lanes: &mut [Self], divisor: NonZeroUsize) {
                // The divisor, a number of ranks, may not fit in the element type.
                let divisor = <$wide>::try_from(divisor.get()).unwrap_or(<$wide>::MAX);
                for lane in lanes {
                    *lane = (<$wide>::from(*lane) / divisor) as Self;
                }
            }
        }
    )*};
}

integers! {
    u8, u8, u64;
    i8, u8, i64;
    u16, u16, u64;
    i16, u16, i64;
    u32, u32, u64;
    i32, u32, i64;
    u64, u64, u64;
    i64, u64, i64;
}

macro_rules! rules {
    ($($name:ident, $combine:expr, $finish:expr;)*) => {$(
        struct $name<T>(PhantomData<T>);

        impl<T: Integer> Rule for $name<T> {
            type Partial<V: Vector> = V;

            #[inline(always)]
            fn start<V: Vector>(first: V) -> V {
                first
            }

            #[inline(always)]
            fn combine<V: Vector>(partial: V, next: V) -> V {
                partial.zip::<T>(next, $combine)
            }

            #[inline(always)]
            fn finish<V: Vector>(mut partial: V, divisor: NonZeroUsize) -> V {
                $finish(partial.lanes::<T>(), divisor);
                partial
            }
        }
    )*};
}

rules! {
    Sum, T::add, keep;
    Product, T::multiply, keep;
    Min, T::min, keep;
    Max, T::max, keep;
    Avg, T::add, T::divide;
    And, T::bitand, keep;
    Or, T::bitor, keep;
    Xor, T::bitxor, keep;
}

#[inline(always)]
fn keep<T>(_: &mut [T], _: NonZeroUsize) {}

/// Applies a bitwise rule to bools, where any byte but zero is true.
struct Logical<R>(PhantomData<R>);

impl<R: Rule> Rule for Logical<R> {
    type Partial<V: Vector> = R::Partial<V>;

    #[inline(always)]
    fn start<V: Vector>(first: V) -> R::Partial<V> {
        R::start(first.map(|byte: u8| byte.min(1)))
    }

    #[inline(always)]
    fn combine<V: Vector>(partial: R::Partial<V>, next: V) -> R::Partial<V> {
        R::combine(partial, next.map(|byte: u8| byte.min(1)))
    }

    #[inline(always)]
    fn finish<V: Vector>(partial: R::Partial<V>, divisor: NonZeroUsize) -> V {
        R::finish(partial, divisor)
    }
}
