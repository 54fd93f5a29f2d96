//! Passes a rank's lateness from each collective to the next, and counts what the peers have told.

use std::mem::{replace, take};
use std::time::{Duration, Instant};

use crate::call::arrivals::{ARE_COUNTED, Lateness};
use crate::coll::cpu::CpuCollectives;
use crate::status::stragglers::Stragglers;

pub(super) struct ArrivalCounter {
    /// Between hosts: when the last call ended, and the gap before the present one once it starts.
    ended: Instant,
    gap: Option<Duration>,
    pub(super) stragglers: Stragglers,
}

impl ArrivalCounter {
    pub(super) fn new(size: usize) -> Self {
        let now = Instant::now();
        Self { ended: now, gap: None, stragglers: Stragglers::new(size, now) }
    }

    /// A step of the call `sequence` starts. On one host the slots keep the time.
    pub(super) fn start_step(&mut self, cpu: &mut CpuCollectives, sequence: u64) {
        if ARE_COUNTED && cpu.cluster.is_some() {
            cpu.slots.timing.has_news = true;
            // Call 0 ends the bootstrap.
            self.gap.get_or_insert_with(|| self.ended.elapsed() * u32::from(sequence > 0));
        }
    }

    #[inline(always)]
    pub(super) fn end_call(&mut self, cpu: &mut CpuCollectives) {
        if ARE_COUNTED && cpu.slots.timing.has_news {
            self.count(cpu);
        }
    }

    #[cold]
    fn count(&mut self, CpuCollectives { slots, cluster, .. }: &mut CpuCollectives) {
        let on_host = take(&mut slots.timing);
        let (arrivals, lateness) = match cluster {
            Some(cluster) => {
                self.ended = Instant::now();
                (
                    take(cluster.arrivals.get_mut()),
                    Lateness::of_gap(self.gap.take().unwrap_or_default()),
                )
            }
            None => (on_host.arrivals, Lateness::of_wait(on_host.waited)),
        };
        let told = replace(&mut slots.lateness, lateness);
        self.stragglers
            .count(arrivals, told, || if cluster.is_some() { self.ended } else { Instant::now() });
    }
}
