//! The two words that ranks signal each other with.

#[cfg(not(all(test, loom)))]
use std::sync::atomic::{AtomicU64, Ordering, fence};

#[cfg(all(test, loom))]
use loom::sync::atomic::{AtomicU64, Ordering, fence};

use crate::memory::segment::Segment;

/// A word with one writer. A reader that sees a value also sees all that was written before it.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Flag(AtomicU64);

impl Flag {
    pub(crate) fn publish(&self, value: u64) {
        // Pairs with the load in `read`.
        self.0.store(value, Ordering::Release);
    }

    pub(crate) fn read(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// Says that its owner is about to sleep, and wants waking when a flag changes.
///
/// The owner arms the doorbell and then reads the flags. A writer publishes its flag and then reads
/// the doorbell. Each side has a full fence in between, so at least one of them sees the other.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Doorbell(AtomicU64);

impl Doorbell {
    pub(crate) fn set(&self, wanted: bool) {
        // Writing the same value again would still take the line away from every peer.
        if self.0.load(Ordering::Relaxed) != u64::from(wanted) {
            // Pairs with the load in `claim`, through the fences.
            self.0.store(u64::from(wanted), Ordering::Relaxed);
        }
        if wanted {
            fence(Ordering::SeqCst);
        }
    }

    /// Goes between publishing a flag and claiming doorbells.
    pub(crate) fn after_publishing() {
        fence(Ordering::SeqCst);
    }

    /// Whether the caller must wake the owner. Of several writers, only one is told to.
    pub(crate) fn claim(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0 && self.0.swap(0, Ordering::Relaxed) != 0
    }
}

impl Segment {
    pub(super) fn flag(&self, offset: usize) -> &Flag {
        // SAFETY: `word` is aligned and mapped, and a flag is one atomic for which any bits do.
        unsafe { &*self.word(offset).cast() }
    }

    pub(super) fn doorbell(&self, offset: usize) -> &Doorbell {
        // SAFETY: as for `flag`.
        unsafe { &*self.word(offset).cast() }
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::thread;

    use super::{Doorbell, Flag};

    #[derive(Default)]
    struct Slot {
        flag: Flag,
        data: UnsafeCell<u64>,
    }

    /// Three rounds of the slots' protocol, so that each rank writes one slot twice. Loom fails
    /// the test if a write can overlap the peer's read.
    #[test]
    fn two_slots_are_enough_when_every_round_waits_for_every_rank() {
        fn take_rounds(slots: &[[Slot; 2]; 2], rank: usize) {
            for round in 1..=3 {
                let mine = &slots[rank][round as usize % 2];
                let theirs = &slots[1 - rank][round as usize % 2];
                // SAFETY: exclusive access is what the model checks.
                mine.data.with_mut(|data| unsafe { *data = 10 * round + rank as u64 });
                mine.flag.publish(round);
                while theirs.flag.read() != round {
                    thread::yield_now();
                }
                // SAFETY: as above.
                let seen = theirs.data.with(|data| unsafe { *data });
                assert_eq!(seen, 10 * round + 1 - rank as u64);
            }
        }
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(|| {
            let slots = Arc::new(<[[Slot; 2]; 2]>::default());
            let shared = slots.clone();
            let peer = thread::spawn(move || take_rounds(&shared, 1));
            take_rounds(&slots, 0);
            peer.join().unwrap();
        });
    }

    #[test]
    fn a_rank_that_misses_a_flag_is_always_woken() {
        loom::model(|| {
            let words = Arc::new((Flag::default(), Doorbell::default()));
            let shared = words.clone();
            let writer = thread::spawn(move || {
                shared.0.publish(1);
                Doorbell::after_publishing();
                shared.1.claim()
            });
            words.1.set(true);
            let seen = words.0.read() == 1;
            let woken = writer.join().unwrap();
            assert!(seen || woken);
        });
    }
}
