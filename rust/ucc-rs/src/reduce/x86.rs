//! AVX2 and AVX-512 vectors, and the loops compiled for them.

use std::arch::asm;
use std::arch::x86_64::*;

use super::fold::{self, Job, Rule};
use super::vector::Vector;

const NEAREST_EVEN: i32 = _MM_FROUND_TO_NEAREST_INT;

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) unsafe fn bulk_avx512<R: Rule>(job: &Job, at: usize, end: usize) {
    // SAFETY: the caller vouches for the buffers and the CPU.
    unsafe { fold::bulk::<R, __m512i>(job, at, end) }
}

#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn bulk_avx2<R: Rule>(job: &Job, at: usize, end: usize) {
    // SAFETY: the caller vouches for the buffers and the CPU.
    unsafe { fold::bulk::<R, __m256i>(job, at, end) }
}

/// Serves AVX-512 too, so that a tiny call never waits for the wide units to power up.
#[target_feature(enable = "avx2,f16c")]
pub(super) unsafe fn tail<R: Rule>(job: &Job, at: usize, end: usize) {
    // SAFETY: the caller vouches for the buffers and the CPU.
    unsafe { fold::tail::<R, __m128i>(job, at, end) }
}

macro_rules! opaque {
    ($vector:ty, $class:ident, $feature:literal) => {
        #[inline(always)]
        fn opaque(self) -> Self {
            #[inline]
            #[target_feature(enable = $feature)]
            fn hide(mut vector: $vector) -> $vector {
                // SAFETY: no instruction at all.
                unsafe {
                    asm!(
                        "/* {} */",
                        inout($class) vector,
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
                vector
            }
            // SAFETY: a vector is created only on a CPU that has its registers.
            unsafe { hide(self) }
        }
    };
}

macro_rules! streaming {
    ($store:ident) => {
        #[inline(always)]
        unsafe fn stream(self, to: *mut Self) {
            // SAFETY: the caller's promise, and a vector exists only on a CPU that can store it.
            unsafe { $store(to, self) }
        }

        #[inline(always)]
        fn end_streaming() {
            // SAFETY: every x86-64 CPU has SSE.
            unsafe { _mm_sfence() }
        }
    };
}

// SAFETY: 16 plain bytes, created only by `tail`.
unsafe impl Vector for __m128i {
    opaque!(__m128i, xmm_reg, "avx");

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        // SAFETY: `tail` runs only on a CPU with F16C.
        unsafe {
            [
                _mm_castps_si128(_mm_cvtph_ps(self)),
                _mm_castps_si128(_mm_cvtph_ps(_mm_unpackhi_epi64(self, self))),
            ]
        }
    }

    #[inline(always)]
    fn narrow_f16([low, high]: [Self; 2]) -> Self {
        // SAFETY: `tail` runs only on a CPU with F16C.
        unsafe {
            _mm_unpacklo_epi64(
                _mm_cvtps_ph::<NEAREST_EVEN>(_mm_castsi128_ps(low)),
                _mm_cvtps_ph::<NEAREST_EVEN>(_mm_castsi128_ps(high)),
            )
        }
    }
}

// SAFETY: 32 plain bytes, created only by `bulk_avx2`.
unsafe impl Vector for __m256i {
    opaque!(__m256i, ymm_reg, "avx");
    streaming!(_mm256_stream_si256);

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        // SAFETY: `bulk_avx2` runs only on a CPU with AVX2 and F16C.
        unsafe {
            [
                _mm256_castps_si256(_mm256_cvtph_ps(_mm256_castsi256_si128(self))),
                _mm256_castps_si256(_mm256_cvtph_ps(_mm256_extracti128_si256::<1>(self))),
            ]
        }
    }

    #[inline(always)]
    fn narrow_f16([low, high]: [Self; 2]) -> Self {
        // SAFETY: `bulk_avx2` runs only on a CPU with AVX2 and F16C.
        unsafe {
            _mm256_setr_m128i(
                _mm256_cvtps_ph::<NEAREST_EVEN>(_mm256_castsi256_ps(low)),
                _mm256_cvtps_ph::<NEAREST_EVEN>(_mm256_castsi256_ps(high)),
            )
        }
    }
}

// SAFETY: 64 plain bytes, created only by `bulk_avx512`.
unsafe impl Vector for __m512i {
    opaque!(__m512i, zmm_reg, "avx512f");
    streaming!(_mm512_stream_si512);

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        // SAFETY: `bulk_avx512` runs only on a CPU with AVX-512.
        unsafe {
            [
                _mm512_castps_si512(_mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(
                    _mm512_castsi512_si256(self),
                )),
                _mm512_castps_si512(_mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(
                    _mm512_extracti64x4_epi64::<1>(self),
                )),
            ]
        }
    }

    #[inline(always)]
    fn narrow_f16([low, high]: [Self; 2]) -> Self {
        // SAFETY: `bulk_avx512` runs only on a CPU with AVX-512.
        unsafe {
            let low = _mm512_cvtps_ph::<NEAREST_EVEN>(_mm512_castsi512_ps(low));
            let high = _mm512_cvtps_ph::<NEAREST_EVEN>(_mm512_castsi512_ps(high));
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high)
        }
    }

    /// The default method's steps in five instructions. The constants are opaque because the
    /// optimiser would otherwise choose slower permutes and an unmasked addition.
    #[inline(always)]
    fn narrow_bf16([even, odd]: [Self; 2]) -> Self {
        // SAFETY: `bulk_avx512` runs only on a CPU with AVX-512 BW.
        unsafe {
            let swap =
                _mm512_set4_epi32(0x0d0c_0f0e, 0x0908_0b0a, 0x0504_0706, 0x0100_0302).opaque();
            let one = _mm512_set1_epi16(1).opaque();
            let low_halves = _mm512_movepi8_mask(_mm512_set1_epi32(0xffff).opaque());
            let kept = _mm512_mask_shuffle_epi8(odd, low_halves, even, swap);
            let dropped = _mm512_mask_shuffle_epi8(even, !low_halves, odd, swap);
            let dropped = _mm512_or_si512(dropped, _mm512_and_si512(kept, one));
            let up = _mm512_cmpgt_epu16_mask(dropped, _mm512_set1_epi16(i16::MIN));
            _mm512_mask_add_epi16(kept, up, kept, one)
        }
    }
}
