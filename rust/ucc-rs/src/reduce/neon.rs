//! The NEON vector.

use std::arch::aarch64::uint16x8_t;
use std::arch::asm;

use super::vector::Vector;

// The float16 conversions are assembly because the oldest supported Rust lacks their intrinsics.
// SAFETY: 16 plain bytes, created only where `Isa` has found NEON.
unsafe impl Vector for uint16x8_t {
    #[inline(always)]
    fn opaque(mut self) -> Self {
        // SAFETY: no instruction at all.
        unsafe {
            asm!("/* {:v} */", inout(vreg) self, options(pure, nomem, nostack, preserves_flags))
        };
        self
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        let (low, high);
        // SAFETY: base NEON instructions that touch only the named registers.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) self,
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    }

    #[inline(always)]
    fn narrow_f16([low, high]: [Self; 2]) -> Self {
        let halves;
        // SAFETY: base NEON instructions that touch only the named registers.
        unsafe {
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                low = in(vreg) low,
                high = in(vreg) high,
                halves = out(vreg) halves,
                options(pure, nomem, nostack),
            );
        }
        halves
    }
}
