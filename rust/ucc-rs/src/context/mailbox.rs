//! What a team has heard from its members. The progress thread fills it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use rustix::io::Errno;

use super::message::{Absentee, Departure, Notice, Status};
use crate::base::error::Error;
use crate::memory::segment::Segment;

/// Everything is kept by the sender's rank in the team.
#[derive(Default)]
pub(crate) struct Mail {
    pub(crate) segments: BTreeMap<usize, Result<Segment, Error>>,
    /// The ranks that have mapped this rank's segment.
    pub(crate) mapped: BTreeSet<usize>,
    pub(crate) departures: BTreeMap<usize, Departure>,
    pub(crate) troubles: BTreeMap<usize, (Instant, Error)>,
    pub(crate) statuses: BTreeMap<usize, Status>,
    pub(crate) watchers: BTreeSet<usize>,
    pub(crate) farewells: BTreeSet<usize>,
    /// The first fault that a leader passed on, and when.
    pub(crate) hearsay: Option<(Instant, Absentee)>,
    pub(crate) has_relayed: bool,
}

pub(crate) struct Mailbox {
    /// The number of ranks in the team.
    size: usize,
    mail: Mutex<Mail>,
    changed: Condvar,
    /// Set once any member may have gone, so that healthy teams check one word.
    alarm: AtomicBool,
}

impl Mailbox {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            size,
            mail: Mutex::default(),
            changed: Condvar::new(),
            alarm: AtomicBool::new(false),
        }
    }

    pub(crate) fn open(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock()
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut Mail)) {
        change(&mut self.mail.lock());
        self.changed.notify_all();
    }

    /// Files a notice, which came with `fd` if it is about a segment. One from or about a rank
    /// that the team does not have is dropped, and gives false.
    pub(crate) fn file(&self, from: usize, notice: Notice, fd: Option<OwnedFd>) -> bool {
        let about = if let Notice::Hearsay(absentee) = &notice { absentee.rank } else { from };
        if from.max(about) >= self.size {
            return false;
        }
        let is_alarming = matches!(notice, Notice::Left(_) | Notice::Hearsay(_));
        self.update(|mail| match notice {
            Notice::Segment => {
                // The kernel drops a passed descriptor when the receiver has no room for it.
                let fd = fd.ok_or_else(|| Error::os("receive shared memory", Errno::MFILE));
                mail.segments.insert(from, fd.and_then(Segment::map));
            }
            Notice::Mapped => _ = mail.mapped.insert(from),
            Notice::Left(departure) => _ = mail.departures.entry(from).or_insert(departure),
            Notice::Troubled(cause) => _ = mail.troubles.insert(from, (Instant::now(), cause)),
            Notice::Watching => _ = mail.watchers.insert(from),
            Notice::Farewell => _ = mail.farewells.insert(from),
            Notice::Hearsay(absentee) => _ = mail.hearsay.get_or_insert((Instant::now(), absentee)),
            Notice::Status(status) => _ = mail.statuses.insert(from, status),
            Notice::RollCall | Notice::Vote(_) => {}
        });
        if is_alarming {
            self.raise_alarm();
        }
        true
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
