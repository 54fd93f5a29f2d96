//! Long copies, where the C library's are not the fastest.
//!
//! All copy `len` bytes as `ptr::copy_nonoverlapping` does, and under its conditions.

use std::cell::RefCell;
use std::time::Instant;

use crate::base::tuner::{TunersBySize, Tuning};

/// A shorter copy is left to the C library, which has its own vector code for those.
pub(crate) const SHORTEST: usize = 2048;

/// A shorter copy is over too soon to be timed.
pub(crate) const SHORTEST_TIMED: usize = 16 << 10;

const TUNING: Tuning = Tuning { margin: 1.05, time_every: 4 };

thread_local! {
    /// For each value of [`Ends`].
    static TUNERS: RefCell<[TunersBySize<SHORTEST_TIMED>; 8]> =
        const { RefCell::new([TunersBySize::NEW; 8]) };
}

/// Where a copy's lines probably are.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub(crate) is_source_huge: bool,
    pub(crate) is_source_shared: bool,
    pub(crate) is_target_shared: bool,
}

/// A copy of at least [`SHORTEST`] bytes, whose target stays in the cache.
///
/// The C library uses `rep movsb`. On Intel's Ice Lake that beats a vector loop by a fifth. On
/// AMD's Zen 3 it halves the speed of a broadcast, whenever the target lies just above the source
/// within a page, as PyTorch's tensors do. So both are timed, apart for each kind of source and target.
pub(crate) unsafe fn cached(source: *const u8, target: *mut u8, len: usize, ends: Ends) {
    if len < SHORTEST_TIMED {
        // SAFETY: the caller's promise.
        return unsafe { vector_loop::<false>(source, target, len) };
    }
    TUNERS.with_borrow_mut(|tuners| {
        let bits = [ends.is_source_huge, ends.is_source_shared, ends.is_target_shared];
        let tuner = tuners[bits.iter().fold(0, |index, &bit| 2 * index + usize::from(bit))].of(len);
        let choice = tuner.choose(TUNING);
        let start = choice.is_timed.then(Instant::now);
        let copy = match choice.is_alternative {
            false => std::ptr::copy_nonoverlapping,
            true if ends.is_source_huge => vector_loop::<true>,
            true => vector_loop::<false>,
        };
        // SAFETY: the caller's promise.
        unsafe { copy(source, target, len) };
        if let Some(start) = start {
            tuner.note(choice, start.elapsed(), len);
        }
    });
}

unsafe fn vector_loop<const INTERLEAVES: bool>(source: *const u8, target: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's promise, and the CPU has AVX2.
        return unsafe { x86::avx2_cached::<INTERLEAVES>(source, target, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(source, target, len) }
}

/// A copy that writes past the cache.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) unsafe fn streaming(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller's promise. Arm's cores detect whole-line writes by themselves.
    unsafe { std::ptr::copy_nonoverlapping(source, target, len) }
}

/// A copy that writes past the cache.
///
/// An ordinary store first reads its line from memory. For a target that is too large to stay in
/// cache anyway, skipping that read makes a copy about a quarter faster.
#[cfg(target_arch = "x86_64")]
pub(crate) unsafe fn streaming(source: *const u8, target: *mut u8, len: usize) {
    use std::ptr::copy_nonoverlapping;

    let head = target.align_offset(x86::LINE).min(len);
    let lines = (len - head) / x86::LINE;
    let tail = head + lines * x86::LINE;
    // SAFETY: the three ranges make up the caller's, and the middle one is whole aligned lines.
    unsafe {
        copy_nonoverlapping(source, target, head);
        if is_x86_feature_detected!("avx512f") {
            x86::avx512(source.add(head), target.add(head), lines);
        } else {
            x86::sse2(source.add(head), target.add(head), lines);
        }
        copy_nonoverlapping(source.add(tail), target.add(tail), len - tail);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use crate::base::caches::interleave;

    pub(crate) const LINE: usize = 64;

    /// The source is often in another core's cache, where the hardware does not prefetch as far.
    const AHEAD: usize = 2048;

    /// Copies at least 128 bytes. The CPU must have AVX2.
    #[target_feature(enable = "avx2")]
    pub(crate) unsafe fn avx2_cached<const INTERLEAVES: bool>(
        source: *const u8,
        target: *mut u8,
        len: usize,
    ) {
        const STEP: usize = size_of::<[__m256i; 4]>();
        let step = |at: usize| {
            // SAFETY: every step below lies within the caller's bytes. The empty assembly keeps
            // the optimiser from turning the loop back into a call of `memcpy`.
            unsafe {
                let vectors = source.add(at).cast::<[__m256i; 4]>().read_unaligned();
                target.add(at).cast::<[__m256i; 4]>().write_unaligned(vectors);
                std::arch::asm!("", options(nostack, preserves_flags));
            }
        };
        // The first and the last step may overlap their neighbours, so that the rest are aligned.
        step(0);
        let first = (LINE - target.addr() % LINE) % LINE;
        let steps = (len - first) / STEP * STEP;
        for at in (0..steps).step_by(STEP) {
            step(first + if INTERLEAVES { interleave(at, STEP, steps) } else { at });
        }
        step(len - STEP);
    }

    /// Copies whole lines to an aligned target. The CPU must have AVX-512.
    #[target_feature(enable = "avx512f")]
    pub(crate) unsafe fn avx512(source: *const u8, target: *mut u8, lines: usize) {
        for at in (0..lines * LINE).step_by(LINE) {
            _mm_prefetch::<_MM_HINT_T1>(source.wrapping_add(at + AHEAD).cast());
            // SAFETY: the caller's promise; the fence below precedes any other use of the target.
            unsafe {
                _mm512_stream_si512(
                    target.add(at).cast(),
                    _mm512_loadu_si512(source.add(at).cast()),
                )
            }
        }
        _mm_sfence();
    }

    /// Copies whole lines to an aligned target.
    #[target_feature(enable = "sse2")]
    pub(crate) unsafe fn sse2(source: *const u8, target: *mut u8, lines: usize) {
        for at in (0..lines * LINE).step_by(16) {
            // SAFETY: as in `avx512`.
            unsafe {
                _mm_stream_si128(target.add(at).cast(), _mm_loadu_si128(source.add(at).cast()))
            }
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    const LONGEST: usize = 40_001;

    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        let check = |copy: unsafe fn(*const u8, *mut u8, usize), lens: &[usize]| {
            let source = Vec::from_iter((0..LONGEST + 100).map(|at| (at % 251) as u8 + 1));
            for (offset, &len) in (0..70).flat_map(|offset| lens.iter().map(move |n| (offset, n))) {
                let (mut target, mut expected) = ([0; LONGEST + 100], [0; LONGEST + 100]);
                expected[offset..offset + len].copy_from_slice(&source[3..3 + len]);
                // SAFETY: both ranges lie inside their arrays.
                unsafe { copy(source[3..].as_ptr(), target[offset..].as_mut_ptr(), len) };
                assert_eq!(target, expected);
            }
        };
        let long = [0, 1, 63, 64, 127, 128, 500].map(|more| super::SHORTEST + more);
        check(super::streaming, &[0, 1, 63, 64, 65, 500]);
        check(super::vector_loop::<false>, &long);
        check(super::vector_loop::<true>, &[super::SHORTEST, 16 << 10, 32 << 10, LONGEST]);
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn the_version_for_older_processors_copies_whole_lines() {
        #[repr(align(64))]
        struct Lines([u8; 192]);
        let (source, mut target) = ([7; 129], Lines([0; 192]));
        // SAFETY: two lines fit in both, and the target is aligned.
        unsafe { super::x86::sse2(source[1..].as_ptr(), target.0.as_mut_ptr(), 2) };
        assert_eq!((&target.0[..128], &target.0[128..]), (&[7; 128][..], &[0; 64][..]));
    }
}
