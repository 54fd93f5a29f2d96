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
    /// For ranks with a core each. In a virtual machine, a core that has slept takes about 200 µs to
    /// wake and to refill its caches, which is little beside a wait of this length.
    pub(crate) const SPIN: Self =
        Self { spin_until: Duration::from_micros(20), yield_until: Duration::from_millis(4) };

    /// For ranks that outnumber their cores: the rank that is waited for may need this very core.
    pub(crate) const YIELD: Self =
        Self { spin_until: Duration::ZERO, yield_until: Duration::from_millis(1) };

    /// For ranks that outnumber a CPU quota, where even a yielding loop spends the others' time.
    pub(crate) const SLEEP: Self = Self { spin_until: Duration::ZERO, yield_until: Duration::ZERO };

    /// How often a blocking call looks at a peer's flag, for under a nanosecond each time, before
    /// it does anything else.
    pub(crate) fn looks(self) -> u32 {
        if self.spin_until.is_zero() { 0 } else { 1 << 15 }
    }

    /// How often it then polls its task, for about 100 ns each, before it joins the queue.
    pub(crate) fn polls(self) -> u32 {
        if self.spin_until.is_zero() { 1 } else { 128 }
    }

    /// For a rank that shares its core with a busy thread. Each yield would lose a whole time slice,
    /// while a thread that is woken gets its core back at once.
    const NEVER_YIELD: Self =
        Self { spin_until: Duration::from_micros(100), yield_until: Duration::from_micros(100) };

    /// For a rank that has a core on paper, but may have found a peer or a busy thread on it.
    pub(crate) fn adapt(self, has_peer: bool, has_busy_thread: bool) -> Self {
        match self {
            Self::SPIN if has_peer => Self::YIELD,
            Self::SPIN if has_busy_thread => Self::NEVER_YIELD,
            _ => self,
        }
    }

    /// The progress thread competes with the computation that it is meant to overlap.
    pub(crate) fn in_background(self) -> Self {
        Self { yield_until: self.spin_until * 2, spin_until: self.spin_until * 2 }
    }

    pub(crate) fn yields(self, blocked: Duration) -> bool {
        blocked >= self.spin_until
    }

    /// Spins or yields once. False if a thread that has been `blocked` so long should sleep instead.
    pub(crate) fn idle(self, blocked: Duration) -> bool {
        if !self.yields(blocked) {
            std::hint::spin_loop();
        } else if blocked < self.yield_until {
            std::thread::yield_now();
        }
        blocked < self.yield_until
    }
}
