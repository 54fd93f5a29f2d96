//! The choice of instruction set.

use super::fold::{self, Loops, Rule};
use super::vector::Portable;

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(super) struct Isa(Level);

#[derive(Clone, Copy)]
enum Level {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// Every instruction set of this CPU, slowest first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        [
            (Level::Scalar, true),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, super::x86::has_avx2()),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, super::x86::has_avx512()),
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, std::arch::is_aarch64_feature_detected!("neon")),
        ]
        .into_iter()
        .filter_map(|(level, present)| present.then_some(Self(level)))
    }

    /// The standard library caches the CPU's features without a lock, so this is cheap and cannot
    /// hang in a forked child.
    pub(super) fn best() -> Self {
        Self::available().last().unwrap_or(Self(Level::Scalar))
    }

    pub(super) fn name(self) -> &'static str {
        match self.0 {
            Level::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "neon",
        }
    }

    pub(super) fn loops<R: Rule>(self) -> Loops {
        match self.0 {
            Level::Scalar => {
                Loops { bulk: fold::tail::<R, Portable>, tail: fold::tail::<R, Portable> }
            }
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => Loops { bulk: super::x86::bulk_avx2::<R>, tail: super::x86::tail::<R> },
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                Loops { bulk: super::x86::bulk_avx512::<R>, tail: super::x86::tail::<R> }
            }
            #[cfg(target_arch = "aarch64")]
            Level::Neon => Loops {
                bulk: fold::bulk::<R, std::arch::aarch64::uint16x8_t>,
                tail: fold::tail::<R, std::arch::aarch64::uint16x8_t>,
            },
        }
    }
}
