//! Notices when a waiter that yields does not get its core back for a whole time slice.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A thread that keeps the core for this long has not given it up by itself.
const TIME_SLICE: Duration = Duration::from_millis(1);

/// How long that thread is assumed to stay busy. Finding out costs another time slice.
const RECENT: Duration = Duration::from_millis(50);

/// Any thread is preempted now and then. This many times are taken for a pattern.
const OFTEN: usize = 4;

/// How many there have been, and when the last ended.
#[derive(Default)]
pub(crate) struct Preemptions(Mutex<(usize, Option<Instant>)>);

impl Preemptions {
    /// A yield that `began` then has just returned.
    pub(super) fn note_yield(&self, began: Instant) {
        let now = Instant::now();
        if now - began >= TIME_SLICE {
            let (count, last) = &mut *self.0.lock();
            (*count, *last) = (*count + 1, Some(now));
        }
    }

    pub(super) fn is_recent(&self, now: Instant) -> bool {
        self.0.lock().1.is_some_and(|last| now - last < RECENT)
    }

    pub(crate) fn are_frequent(&self) -> bool {
        self.0.lock().0 >= OFTEN
    }
}
