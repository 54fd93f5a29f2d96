//! Which rank came last to a collective, as the agreement tells every rank.
//!
//! Hosts share no clock. But a collective ends at about the same time everywhere, so the rank with
//! the longest gap since then is the last to reach the next.

use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The time from the end of a rank's collective to the start of its next, or zero before the first.
///
/// These are the bits of an `f32` of nanoseconds, which sort as the numbers do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Gap(pub(crate) u32);

impl Gap {
    #[inline]
    pub(crate) fn new(time: Duration) -> Self {
        Self((time.as_nanos() as i64 as f32).max(1.0).to_bits())
    }

    #[inline]
    pub(crate) fn seconds(self) -> f64 {
        f64::from(f32::from_bits(self.0)) * 1e-9
    }
}

/// The longest and the shortest gap of some ranks. All zeros stand for no rank, and a rank may be
/// merged in any number of times.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Arrivals {
    /// The gap, and below it the rank.
    longest: u64,
    /// Inverted.
    shortest: u64,
}

impl Arrivals {
    #[inline(always)]
    pub(crate) fn of(rank: usize, gap: Gap) -> Self {
        Self { longest: u64::from(gap.0) << 32 | rank as u64, shortest: u64::from(!gap.0) }
    }

    #[inline(always)]
    pub(crate) fn merge(&mut self, other: Self) {
        self.longest = self.longest.max(other.longest);
        self.shortest = self.shortest.max(other.shortest);
    }

    /// From the numbers of a host to those of its team, where the host has `ranks`.
    pub(crate) fn renumber(self, ranks: &[usize]) -> Self {
        let rank = ranks[self.longest as u32 as usize];
        Self { longest: self.longest >> 32 << 32 | rank as u64, ..self }
    }

    /// The rank that came last, its gap, and the gap of the first.
    #[inline]
    pub(crate) fn last(self) -> Option<(usize, Gap, Gap)> {
        let (longest, shortest) = (Gap((self.longest >> 32) as u32), Gap(!(self.shortest as u32)));
        (longest.0 > 0).then_some((self.longest as u32 as usize, longest, shortest))
    }
}
