//! A copy that writes past the cache.
//!
//! An ordinary store first reads its line from memory. For a target that is too large to stay in
//! cache anyway, skipping that read makes a copy about a quarter faster.

/// Copies `len` bytes, as `ptr::copy_nonoverlapping` does and under its conditions.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller's promise. Arm's cores detect whole-line writes by themselves.
    unsafe { std::ptr::copy_nonoverlapping(source, target, len) }
}

/// Copies `len` bytes, as `ptr::copy_nonoverlapping` does and under its conditions.
#[cfg(target_arch = "x86_64")]
pub(crate) unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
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

    pub(super) const LINE: usize = 64;

    /// The source is often in another core's cache, where the hardware does not prefetch as far.
    const AHEAD: usize = 2048;

    /// Copies whole lines to an aligned target. The CPU must have AVX-512.
    #[target_feature(enable = "avx512f")]
    pub(super) unsafe fn avx512(source: *const u8, target: *mut u8, lines: usize) {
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
    pub(super) unsafe fn sse2(source: *const u8, target: *mut u8, lines: usize) {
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
    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        let source = Vec::from_iter((0..700).map(|at| (at % 251) as u8 + 1));
        for (offset, len) in
            (0..70).flat_map(|offset| [0, 1, 63, 64, 65, 500].map(|len| (offset, len)))
        {
            let (mut target, mut expected) = ([0; 700], [0; 700]);
            expected[offset..offset + len].copy_from_slice(&source[3..3 + len]);
            // SAFETY: both ranges lie inside their arrays.
            unsafe { super::copy(source[3..].as_ptr(), target[offset..].as_mut_ptr(), len) };
            assert_eq!(target, expected);
        }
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
