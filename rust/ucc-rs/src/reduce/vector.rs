//! A vector register, and lane-wise arithmetic on it that the compiler turns into instructions.
//!
//! Code that is generic over [`Vector`] is `#[inline(always)]` throughout, because it gets its
//! instruction set from the loop into which it is inlined.

use std::{mem, slice};

use half::f16;

/// A number that can fill a vector's lanes.
///
/// # Safety
///
/// Every bit pattern is a value, and the size is 1, 2, 4 or 8 bytes.
pub(super) unsafe trait Primitive: Copy {}

macro_rules! lanes {
    ($($t:ty),*) => {$(
        // SAFETY: a primitive number of at most 8 bytes.
        unsafe impl Primitive for $t {}
    )*};
}
lanes!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

/// The contents of one vector register.
///
/// # Safety
///
/// Every bit pattern is a value, and size and alignment are multiples of 16 bytes. Methods may use
/// instructions that not every CPU has, so whoever creates a value must know that this one does.
pub(super) unsafe trait Vector: Copy {
    /// The same value, hidden from the optimiser. Left to itself, it tracks single lanes from one
    /// operation to the next and then often fails to put the vector together again.
    fn opaque(self) -> Self;

    /// Stores past the cache, if the CPU can be told to. [`Vector::end_streaming`] must follow.
    ///
    /// # Safety
    ///
    /// `to` is aligned and writable.
    #[inline(always)]
    unsafe fn stream(self, to: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe { to.write(self) }
    }

    /// Orders streamed stores before all that follow.
    #[inline(always)]
    fn end_streaming() {}

    /// Converts float16 lanes to float32, in any order that [`Vector::narrow_f16`] undoes.
    fn widen_f16(self) -> [Self; 2];

    /// Rounds float32 lanes to the nearest float16, ties to even.
    fn narrow_f16(wide: [Self; 2]) -> Self;

    /// Rounds float32 lanes to the nearest bfloat16, ties to even, alternating `even` and `odd`.
    ///
    /// A NaN stays one only if its low 16 bits are zero, as they are in arithmetic on bfloat16s.
    #[inline(always)]
    fn narrow_bf16([even, odd]: [Self; 2]) -> Self {
        let kept = even.zip(odd, |even: u32, odd| (even >> 16) | (odd & 0xffff_0000));
        let dropped = even.zip(odd, |even: u32, odd| (even & 0xffff) | (odd << 16));
        // ORing in the last kept bit turns a tie into "more than half" just when that bit is odd.
        kept.zip(dropped, |kept: u16, dropped| {
            kept.wrapping_add(u16::from(dropped | (kept & 1) > 0x8000))
        })
    }

    #[inline(always)]
    fn lanes<T: Primitive>(&mut self) -> &mut [T] {
        let count = size_of::<Self>() / size_of::<T>();
        // SAFETY: both types accept any bits, and a vector is aligned for every lane type.
        unsafe { slice::from_raw_parts_mut((&raw mut *self).cast(), count) }
    }

    #[inline(always)]
    fn zip<T: Primitive>(mut self, mut other: Self, f: impl Fn(T, T) -> T) -> Self {
        let (left, right) = (self.lanes(), other.lanes());
        for i in 0..size_of::<Self>() / size_of::<T>() {
            left[i] = f(left[i], right[i]);
        }
        self.opaque()
    }

    #[inline(always)]
    fn map<T: Primitive>(self, f: impl Fn(T) -> T) -> Self {
        self.zip(self, |lane, _| f(lane))
    }
}

/// A vector for CPUs with none of the supported instruction sets.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(super) struct Portable([u16; 8]);

// SAFETY: 16 plain bytes, and no special instructions.
unsafe impl Vector for Portable {
    fn opaque(self) -> Self {
        self
    }

    fn widen_f16(self) -> [Self; 2] {
        let wide = self.0.map(|bits| f16::from_bits(bits).to_f32_const());
        // SAFETY: both types are 32 plain bytes.
        unsafe { mem::transmute::<[f32; 8], [Self; 2]>(wide) }
    }

    fn narrow_f16(wide: [Self; 2]) -> Self {
        // SAFETY: both types are 32 plain bytes.
        let wide = unsafe { mem::transmute::<[Self; 2], [f32; 8]>(wide) };
        Self(wide.map(|lane| f16::from_f32_const(lane).to_bits()))
    }
}
