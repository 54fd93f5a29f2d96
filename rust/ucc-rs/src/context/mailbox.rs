//! What a team has heard from its members. The background thread fills it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::packet::{Departure, Status};
use crate::Error;
use crate::shm::Segment;

/// Everything is kept by the sender's rank in the team.
#[derive(Default)]
pub(crate) struct Mail {
    pub(crate) segments: BTreeMap<usize, Result<Segment, Error>>,
    /// The ranks that have mapped this rank's segment.
    pub(crate) mapped: BTreeSet<usize>,
    pub(crate) departures: BTreeMap<usize, Departure>,
    pub(crate) troubles: BTreeMap<usize, (Instant, Error)>,
    pub(crate) statuses: BTreeMap<usize, Status>,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    mail: Mutex<Mail>,
    changed: Condvar,
    /// Set once any member may have gone, so that healthy teams check one word.
    alarm: AtomicBool,
}

impl Mailbox {
    pub(crate) fn open(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock()
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut Mail)) {
        change(&mut self.mail.lock());
        self.changed.notify_all();
    }

    /// Sleeps until there is news, or for `limit`.
    pub(crate) fn wait(&self, mail: &mut MutexGuard<'_, Mail>, limit: Duration) {
        self.changed.wait_for(mail, limit);
    }

    pub(crate) fn raise_alarm(&self) {
        // Pairs with the load in `is_alarmed`.
        self.update(|_| self.alarm.store(true, Ordering::Release));
    }

    pub(crate) fn is_alarmed(&self) -> bool {
        self.alarm.load(Ordering::Acquire)
    }
}
