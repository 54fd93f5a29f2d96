//! How long a blocked thread keeps its core before it sleeps.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WaitPolicy {
    /// Until then it spins.
    spin_until: Duration,
    /// Until then it offers its core to others between polls.
    yield_until: Duration,
}

impl WaitPolicy {
    /// For ranks with a core each. Sleeping and waking costs about 50 µs, which is little beside
    /// a wait of a millisecond.
    pub(crate) const SPIN: Self =
        Self { spin_until: Duration::from_micros(20), yield_until: Duration::from_millis(1) };

    /// For ranks that outnumber their cores: the rank that is waited for may need this very core.
    pub(crate) const YIELD: Self = Self { spin_until: Duration::ZERO, ..Self::SPIN };

    /// For ranks that outnumber a CPU quota, where even a yielding loop spends the others' time.
    pub(crate) const SLEEP: Self = Self { spin_until: Duration::ZERO, yield_until: Duration::ZERO };

    /// How often a blocking call polls its peers' flags, about 30 ns each, before it reads a clock.
    pub(crate) fn spins(self) -> u32 {
        if self.spin_until.is_zero() { 1 } else { 512 }
    }

    /// The progress thread competes with the computation that it is meant to overlap.
    pub(crate) fn in_background(self) -> Self {
        Self { yield_until: self.spin_until * 2, spin_until: self.spin_until * 2 }
    }

    /// Spins or yields once. False if a thread that has been `blocked` so long should sleep instead.
    pub(crate) fn idle(self, blocked: Duration) -> bool {
        if blocked < self.spin_until {
            std::hint::spin_loop();
        } else if blocked < self.yield_until {
            std::thread::yield_now();
        }
        blocked < self.yield_until
    }
}
