//! The loops that walk the buffers, for any operation and vector width.

use std::num::NonZeroUsize;
use std::{mem, ptr};

use super::vector::Vector;
use crate::base::caches::interleave;

/// [`bulk`] takes multiples of this many bytes, the size of the widest vector.
pub(super) const BULK_STEP: usize = 64;

/// How one operation reduces vectors of one element type.
pub(super) trait Rule {
    /// A partial result, which may be wider than the elements.
    type Partial<V: Vector>: Copy;

    fn start<V: Vector>(first: V) -> Self::Partial<V>;
    fn combine<V: Vector>(partial: Self::Partial<V>, next: V) -> Self::Partial<V>;
    fn finish<V: Vector>(partial: Self::Partial<V>, divisor: NonZeroUsize) -> V;
}

/// The arguments of one reduction.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub out: *mut u8,
    pub copy: Option<*mut u8>,
    pub inputs: &'a [*const u8],
    pub divisor: NonZeroUsize,
    /// Whether to write `out` past the cache. It is then aligned to [`BULK_STEP`].
    pub is_streamed: bool,
    /// Whether to take the bytes in the order of [`interleave`].
    pub is_interleaved: bool,
}

/// [`bulk`] and [`tail`], compiled for one rule and instruction set.
#[derive(Clone, Copy)]
pub(super) struct Loops {
    pub bulk: unsafe fn(&Job, usize, usize),
    pub tail: unsafe fn(&Job, usize, usize),
}

/// Reduces bytes `at..end`, a multiple of [`BULK_STEP`] of them.
///
/// # Safety
///
/// The job meets the conditions of [`super::Kernel::run`] for `end` bytes, `at` is on an element's
/// boundary, and the CPU has the instructions of `V`.
#[inline(always)]
pub(super) unsafe fn bulk<R: Rule, V: Vector>(job: &Job, mut at: usize, end: usize) {
    // Four independent chains hide the latency of an addition, and their widened partial results
    // still fit in AVX2's 16 registers.
    const CHAINS: usize = 4;
    let width = size_of::<V>();
    // SAFETY: each block lies within `at..end`; the caller vouches for the rest.
    unsafe {
        let step = CHAINS * width;
        let steps = (end - at) / step * step;
        let interleaved = if job.is_interleaved { steps } else { 0 };
        for offset in (0..steps).step_by(step) {
            block::<R, V, CHAINS>(job, at + interleave(offset, step, interleaved), width);
        }
        at += steps;
        if job.is_streamed {
            V::end_streaming();
        }
        while at < end {
            block::<R, V, 1>(job, at, width);
            at += width;
        }
    }
}

/// Reduces bytes `at..end`, any whole number of elements, with a 16-byte vector.
///
/// Pieces of exact size touch no neighbouring cache line and keep store forwarding working, neither
/// of which masked loads and stores promise.
///
/// # Safety
///
/// As for [`bulk`].
#[inline(always)]
pub(super) unsafe fn tail<R: Rule, V: Vector>(job: &Job, mut at: usize, end: usize) {
    const { assert!(size_of::<V>() == 16) };
    while at < end {
        let width = 1 << (end - at).min(16).ilog2();
        // SAFETY: the piece lies within `at..end`; the caller vouches for the rest.
        unsafe { block::<R, V, 1>(job, at, width) };
        at += width;
    }
}

/// Reduces `N` consecutive pieces of `width` bytes. Every load precedes the first store, which is
/// what lets an output be one of the inputs.
#[inline(always)]
unsafe fn block<R: Rule, V: Vector, const N: usize>(job: &Job, at: usize, width: usize) {
    // SAFETY: the caller vouches that there is an input and that the pieces lie within the buffers.
    unsafe {
        let (first, rest) = job.inputs.split_first().unwrap_unchecked();
        let mut partials = [R::start::<V>(load(first.add(at), width)); N];
        for (i, partial) in partials.iter_mut().enumerate().skip(1) {
            *partial = R::start::<V>(load(first.add(at + i * width), width));
        }
        for input in rest {
            for (i, partial) in partials.iter_mut().enumerate() {
                *partial = R::combine::<V>(*partial, load(input.add(at + i * width), width));
            }
        }
        let mut results = [mem::zeroed::<V>(); N];
        for (result, partial) in results.iter_mut().zip(&partials) {
            *result = R::finish(*partial, job.divisor);
        }
        // Stores to one buffer stay together, as the CPU commits two a cycle only within one line.
        if N > 1 && job.is_streamed {
            for (i, result) in results.iter().enumerate() {
                result.stream(job.out.add(at + i * width).cast());
            }
        } else {
            for (i, result) in results.iter().enumerate() {
                store(job.out.add(at + i * width), *result, width);
            }
        }
        if let Some(copy) = job.copy {
            for (i, result) in results.iter().enumerate() {
                store(copy.add(at + i * width), *result, width);
            }
        }
    }
}

/// Loads a whole vector, or 1, 2, 4 or 8 bytes followed by zeros.
#[inline(always)]
unsafe fn load<V: Vector>(from: *const u8, width: usize) -> V {
    // SAFETY: the caller vouches for `width` bytes, and a vector accepts any bits.
    unsafe {
        if width == size_of::<V>() {
            return from.cast::<V>().read_unaligned();
        }
        let mut vector = mem::zeroed::<V>();
        vector.lanes()[0] = match width {
            8 => from.cast::<u64>().read_unaligned(),
            4 => from.cast::<u32>().read_unaligned().into(),
            2 => from.cast::<u16>().read_unaligned().into(),
            _ => from.read().into(),
        };
        vector
    }
}

/// Stores a whole vector, or its first 1, 2, 4 or 8 bytes.
#[inline(always)]
unsafe fn store<V: Vector>(to: *mut u8, mut vector: V, width: usize) {
    let low: u64 = vector.lanes()[0];
    // SAFETY: the caller vouches for `width` bytes.
    unsafe {
        match width {
            _ if width == size_of::<V>() => ptr::write_unaligned(to.cast(), vector),
            8 => ptr::write_unaligned(to.cast(), low),
            4 => ptr::write_unaligned(to.cast(), low as u32),
            2 => ptr::write_unaligned(to.cast(), low as u16),
            _ => to.write(low as u8),
        }
    }
}

#[cfg(target_endian = "big")]
compile_error!("the reduction kernels need a little-endian CPU");
