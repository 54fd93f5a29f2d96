//! A futex in shared memory, by which a peer wakes the thread that waits for it.
//!
//! Going through the progress thread would take two wake-ups in place of one. That thread's
//! doorbell stays set meanwhile, so a peer that misses this word still gets the lane polled.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

use crate::memory::segment::Segment;

/// One thread at a time may sleep on it.
#[derive(Clone)]
pub(crate) struct SleepWord {
    pub(crate) segment: Arc<Segment>,
    pub(crate) offset: usize,
}

fn word(segment: &Segment, offset: usize) -> &AtomicU32 {
    // SAFETY: the word is aligned and mapped, and is only ever used as this atomic.
    unsafe { AtomicU32::from_ptr(segment.word(offset).cast()) }
}

impl SleepWord {
    /// Sleeps for at most `limit`, unless `is_done`. It may return early. The caller then polls
    /// its lane, since whoever has woken it has left the progress thread asleep.
    pub(super) fn sleep(&self, is_done: impl Fn() -> bool, limit: Duration) {
        let word = word(&self.segment, self.offset);
        word.store(1, SeqCst);
        if !is_done() {
            _ = futex::wait(word, Flags::empty(), 1, Timespec::try_from(limit).ok().as_ref());
        }
        // Pairs with the swap in `wake_at`, so that what a waker has published is seen.
        word.swap(0, SeqCst);
    }

    pub(super) fn wake(&self) {
        Self::wake_at(&self.segment, self.offset);
    }

    /// Wakes the thread that sleeps on the word at `offset`, and tells whether there was one.
    #[inline]
    pub(crate) fn wake_at(segment: &Segment, offset: usize) -> bool {
        let word = word(segment, offset);
        let has_sleeper = word.load(Relaxed) != 0 && word.swap(0, SeqCst) != 0;
        if has_sleeper {
            _ = futex::wake(word, Flags::empty(), 1);
        }
        has_sleeper
    }
}
