//! The size of this machine's caches, from which the sizes of chunks and buffers follow, and the
//! order in which to read what is in none of them.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

/// What [`level2`] gives lies within this.
pub(crate) const SMALLEST_LEVEL2: usize = 256 << 10;
const LARGEST_LEVEL2: usize = 4 << 20;

/// For a processor that does not tell, as Arm's do not. Today's servers have 1 or 2 MiB.
pub(crate) const USUAL_LEVEL2: usize = 1 << 20;

/// The bytes of one core's level 2 cache, rounded down to a power of two.
pub(crate) fn level2() -> usize {
    // Not a `OnceLock`, which a forked child could find locked.
    static BYTES: AtomicUsize = AtomicUsize::new(0);
    if BYTES.load(Relaxed) == 0 {
        // SAFETY: it only reads a setting.
        let found = unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) };
        let bytes = found.checked_ilog2().map_or(USUAL_LEVEL2, |log| 1 << log);
        BYTES.store(bytes.clamp(SMALLEST_LEVEL2, LARGEST_LEVEL2), Relaxed);
    }
    BYTES.load(Relaxed)
}

/// Whether a loop that writes past the cache may [`interleave`] too.
///
/// On AMD's Zen 3 the two together take twice as long as either alone, in the race's long
/// `reduce_scatter`. Intel's Ice Lake was tuned with both.
pub(crate) fn may_interleave_streaming() -> bool {
    const UNKNOWN: u8 = 2;
    // In a virtual machine, asking the processor takes microseconds.
    static ANSWER: AtomicU8 = AtomicU8::new(UNKNOWN);
    if ANSWER.load(Relaxed) == UNKNOWN {
        ANSWER.store(u8::from(is_intel()), Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

#[cfg(target_arch = "x86_64")]
fn is_intel() -> bool {
    // SAFETY: every x86-64 processor has this leaf.
    #[allow(unused_unsafe, reason = "newer Rust has made it safe")]
    let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
    vendor.ebx.to_le_bytes() == *b"Genu"
}

#[cfg(not(target_arch = "x86_64"))]
fn is_intel() -> bool {
    false
}

/// Where to make the step that would be at `at`, among the steps of `step` bytes that make up `len`.
///
/// A processor's prefetcher runs only a few lines ahead within a page, and starts anew in the next.
/// Reading four pages in turns keeps more lines on their way from memory.
#[inline(always)]
pub(crate) fn interleave(at: usize, step: usize, len: usize) -> usize {
    const PAGE: usize = 4096;
    const PAGES: usize = 4;
    let (start, nth) = (at - at % (PAGES * PAGE), at % (PAGES * PAGE) / step);
    let is_whole = start + PAGES * PAGE <= len;
    if is_whole { start + nth % PAGES * PAGE + nth / PAGES * step } else { at }
}
