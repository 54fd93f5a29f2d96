//! How long a blocked thread keeps its core before it sleeps.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WaitPolicy {
    /// Until then it spins.
    spin: Duration,
    /// Until then it offers its core to others between looks.
    yield_until: Duration,
}

impl WaitPolicy {
    /// For ranks with a core each. Sleeping and waking costs about 50 µs, which a wait of a
    /// millisecond no longer notices.
    pub(crate) const SPIN: Self =
        Self { spin: Duration::from_micros(20), yield_until: Duration::from_millis(1) };

    /// For ranks that outnumber their cores: the rank that is waited for may need this very core.
    pub(crate) const YIELD: Self = Self { spin: Duration::ZERO, ..Self::SPIN };

    /// For ranks that outnumber a CPU quota, where even a yielding loop spends the others' time.
    pub(crate) const SLEEP: Self = Self { spin: Duration::ZERO, yield_until: Duration::ZERO };

    /// How often a call that holds its lane looks for its peers before it starts to watch a clock.
    /// A look takes about 30 ns.
    pub(crate) fn spins(self) -> u32 {
        if self.spin.is_zero() { 1 } else { 512 }
    }

    /// The progress thread competes with the computation that it is meant to overlap.
    pub(crate) fn in_background(self) -> Self {
        Self { yield_until: self.spin * 2, spin: self.spin * 2 }
    }

    /// Lets a moment pass, or returns false if a thread that has been blocked so long should sleep.
    pub(crate) fn idle(self, blocked: Duration) -> bool {
        if blocked < self.spin {
            std::hint::spin_loop();
        } else if blocked < self.yield_until {
            std::thread::yield_now();
        }
        blocked < self.yield_until
    }
}
