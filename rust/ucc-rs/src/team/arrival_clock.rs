//! Times the gaps between a rank's collectives.
//!
//! A short call reads the clock only once its data is on the way, when it has to wait anyway. So
//! each call tells the peers the gap before the previous one.

use std::time::Instant;

use crate::call::arrivals::Gap;
use crate::coll::cpu::CpuCollectives;
use crate::status::stragglers::Stragglers;

pub(super) struct ArrivalClock {
    /// When the last call ended. For one that did not wait, its start stands in.
    ended: Instant,
    /// The gap before the latest call, and the gap that this call has told the peers.
    gap: Gap,
    told: Gap,
    pub(super) stragglers: Stragglers,
}

impl ArrivalClock {
    pub(super) fn new(size: usize) -> Self {
        let (gap, told) = Default::default();
        Self { ended: Instant::now(), gap, told, stragglers: Stragglers::new(size) }
    }

    /// A call has started, and has not yet heard from its peers.
    #[inline]
    pub(super) fn start(&mut self, cpu: &mut CpuCollectives) {
        self.count_last(cpu);
        let now = Instant::now();
        (self.told, self.gap, self.ended) = (self.gap, Gap::new(now - self.ended), now);
    }

    #[inline]
    pub(super) fn end(&mut self, cpu: &mut CpuCollectives, has_waited: bool) {
        cpu.slots.gap = self.gap;
        if has_waited {
            self.ended = Instant::now();
        }
    }

    /// Counts what the last call has heard, unless that is done.
    #[inline]
    pub(super) fn count_last(&mut self, cpu: &mut CpuCollectives) {
        self.stragglers.count(cpu.take_arrivals(), self.told);
    }
}
