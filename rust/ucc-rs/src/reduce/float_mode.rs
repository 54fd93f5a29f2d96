//! Keeps a thread's floating-point settings out of the results.
//!
//! `torch.set_flush_denormal(True)` and libraries built with `-ffast-math` make a thread treat
//! denormals as zero. A result would then depend on which thread of which rank computed it.

/// While this lives, the thread rounds to nearest and keeps denormals.
pub(super) struct Ieee {
    restore: Option<u64>,
}

impl Ieee {
    #[inline]
    pub(super) fn enter() -> Self {
        let found = register::read();
        // Reading the register is cheap and writing it is not.
        let restore = (found & register::SETTINGS != register::IEEE).then(|| {
            register::write((found & !register::SETTINGS) | register::IEEE);
            found
        });
        Self { restore }
    }
}

impl Drop for Ieee {
    #[inline]
    fn drop(&mut self) {
        if let Some(found) = self.restore {
            register::write(found);
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::arch::asm;

    /// MXCSR's flush-to-zero, rounding, exception mask and denormals-are-zero bits.
    pub const SETTINGS: u64 = 0xffc0;
    pub const IEEE: u64 = 0x1f80;

    #[inline]
    pub fn read() -> u64 {
        let mut value = 0u32;
        // SAFETY: stores four bytes to `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value.into()
    }

    #[cold]
    pub fn write(value: u64) {
        // SAFETY: callers set the mode that Rust assumes, or put back the one that they found.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &(value as u32), options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    /// All of FPCR, which holds nothing but settings.
    pub const SETTINGS: u64 = 0xffff_ffff;
    pub const IEEE: u64 = 0;

    #[inline]
    pub fn read() -> u64 {
        let value;
        // SAFETY: reads a register that user code may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nomem, nostack, preserves_flags)) };
        value
    }

    #[cold]
    pub fn write(value: u64) {
        // SAFETY: callers set the mode that Rust assumes, or put back the one that they found.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}

/// PyTorch offers to flush denormals only on the two architectures above.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const SETTINGS: u64 = 1;
    pub const IEEE: u64 = 0;

    pub fn read() -> u64 {
        IEEE
    }

    pub fn write(_: u64) {}
}
