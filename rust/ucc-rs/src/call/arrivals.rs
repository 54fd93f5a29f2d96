//! Which rank came last to a collective, as the agreement of the next one tells every rank.
//!
//! A rank that finds its peers there reads no clock, which would add a sixth to a short call. So on
//! one host each rank tells how long it has waited, and the last has not. Between hosts the news of
//! the last arrival takes a different time to reach each rank. But a collective ends at about the
//! same time everywhere, so there each tells its gap since the previous one, and the last has the
//! longest. Neither needs a common clock.

use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How late a rank came, from an instant that is the same for all ranks.
///
/// It holds a sign, times the bits of an `f32` of seconds, and so sorts as the number does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Lateness(pub(crate) i32);

impl Lateness {
    pub(crate) fn of_gap(gap: Duration) -> Self {
        Self(gap.as_secs_f32().to_bits() as i32)
    }

    pub(crate) fn of_wait(wait: Duration) -> Self {
        Self(-Self::of_gap(wait).0)
    }

    pub(crate) fn seconds_after(self, other: Self) -> f64 {
        let seconds =
            |Self(bits)| f64::from(f32::from_bits(bits.unsigned_abs())).copysign(bits.into());
        seconds(self) - seconds(other)
    }
}

/// The latest and the earliest of some ranks. All zeros stand for no rank, and a rank may be merged
/// in any number of times.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Arrivals {
    /// The lateness, counted from the least, and below it the rank.
    latest: u64,
    /// Counted from the greatest.
    earliest: u64,
}

impl Arrivals {
    pub(crate) fn of(rank: usize, Lateness(bits): Lateness) -> Self {
        let latest = u64::from(bits.abs_diff(i32::MIN)) << 32 | rank as u64;
        Self { latest, earliest: bits.abs_diff(i32::MAX).into() }
    }

    #[inline(always)]
    pub(crate) fn merge(&mut self, other: Self) {
        self.latest = self.latest.max(other.latest);
        self.earliest = self.earliest.max(other.earliest);
    }

    /// From the numbers of a host to those of its team, where the host has `ranks`.
    pub(crate) fn renumber(self, ranks: &[usize]) -> Self {
        let rank = ranks[self.latest as u32 as usize];
        Self { latest: self.latest >> 32 << 32 | rank as u64, ..self }
    }

    /// The rank that came last, its lateness and that of the first, unless all came together.
    pub(crate) fn last(self) -> Option<(usize, Lateness, Lateness)> {
        let latest = i32::MIN.wrapping_add_unsigned((self.latest >> 32) as u32);
        let earliest = i32::MAX.wrapping_sub_unsigned(self.earliest as u32);
        (latest > earliest).then_some((
            self.latest as u32 as usize,
            Lateness(latest),
            Lateness(earliest),
        ))
    }
}

/// False only in the build that `make bench-counting` compares with.
pub(crate) const ARE_COUNTED: bool = cfg!(not(uncounted));
