//! The caller's handle on a posted call.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::lane::Lane;
use super::sleep_word::SleepWord;
use crate::base::error::{Error, ErrorKind};
use crate::call::owner::{Outcome, Owner};

/// Where the driver leaves a call's outcome.
pub(crate) struct Completion {
    pub(crate) posted: Instant,
    sequence: AtomicU64,
    awaited_since: OnceLock<Instant>,
    timeout_began: OnceLock<Instant>,
    outcome: OnceLock<Outcome>,
    /// Where a waiter sleeps, unless it sleeps on `ended`.
    sleepers: Mutex<Option<SleepWord>>,
    ended: Condvar,
}

impl Default for Completion {
    fn default() -> Self {
        let (sequence, awaited_since, timeout_began, outcome, sleepers, ended) = Default::default();
        let posted = Instant::now();
        Self { posted, sequence, awaited_since, timeout_began, outcome, sleepers, ended }
    }
}

impl Completion {
    pub(crate) fn end(&self, owner: Box<dyn Owner>, outcome: Outcome) {
        owner.end(&outcome);
        self.outcome.get_or_init(|| outcome);
        // A waiter on `ended` that saw no outcome holds this lock until it sleeps.
        let sleepers = self.sleepers.lock();
        if let Some(word) = &*sleepers {
            word.wake();
        }
        drop(sleepers);
        self.ended.notify_all();
    }

    /// A collective's number in its group. It is 0 while the call is held back.
    pub(crate) fn sequence(&self) -> u64 {
        self.sequence.load(Relaxed)
    }

    pub(crate) fn set_sequence(&self, sequence: u64) {
        self.sequence.store(sequence, Relaxed);
    }

    /// Whether some thread has begun to wait for the call.
    pub(crate) fn is_awaited(&self) -> bool {
        self.awaited_since.get().is_some()
    }

    /// When the program began to wait for the call, on a thread or through its future.
    pub(crate) fn waited_since(&self) -> Option<Instant> {
        self.awaited_since.get().copied().or(self.timeout_began())
    }

    pub(crate) fn start_timeout(&self) {
        self.timeout_began.get_or_init(Instant::now);
    }

    pub(crate) fn timeout_began(&self) -> Option<Instant> {
        self.timeout_began.get().copied()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// If this is false, [`Self::end`] will see all that this thread has written before.
    fn has_ended_for_sure(&self) -> bool {
        let _ordered = self.sleepers.lock();
        self.has_ended()
    }
}

/// A call that has been posted. Dropping this does not cancel it.
pub struct Request {
    lane: Arc<Lane>,
    pub(crate) completion: Arc<Completion>,
    /// Whether a wait has had to sleep. Later waits then sleep without spinning first.
    is_slow: AtomicBool,
}

impl Request {
    pub(crate) fn new(lane: Arc<Lane>, completion: Arc<Completion>) -> Self {
        Self { lane, completion, is_slow: AtomicBool::new(false) }
    }

    /// How the call ended, if it has.
    pub fn outcome(&self) -> Option<&Outcome> {
        if !self.lane.fork_guard.is_current() {
            self.completion.outcome.get_or_init(|| Err(in_forked_child()));
        }
        self.completion.outcome.get()
    }

    /// Whether the call has ended. It makes some progress, and never waits for a peer.
    pub fn test(&self) -> bool {
        if self.outcome().is_none() {
            self.lane.test();
        }
        self.completion.has_ended()
    }

    /// The program waits for the call with no limit of its own, or through its future. Until then
    /// a message that [follows Gloo](Owner::follows_gloo) cannot time out.
    pub fn start_timeout(&self) {
        self.completion.start_timeout();
    }

    /// Waits at most `limit` for the call to end, and tells whether it has.
    pub fn wait(&self, limit: Duration) -> bool {
        let completion = &*self.completion;
        if self.outcome().is_some() {
            return true;
        }
        let now = Instant::now();
        completion.awaited_since.get_or_init(|| now);
        let deadline = now.checked_add(limit);
        loop {
            self.lane.wait(|| completion.has_ended(), deadline, self.is_slow.load(Relaxed));
            if completion.has_ended() {
                return true;
            }
            let left = deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
            if left.is_zero() {
                return false;
            }
            self.is_slow.store(true, Relaxed);
            self.sleep(left);
        }
    }

    /// Until the call has ended, or a peer has written to its lane.
    fn sleep(&self, limit: Duration) {
        let (completion, only_sleeper) = (&*self.completion, self.lane.sleeper.try_lock());
        if let Some(word) = only_sleeper.as_ref().and_then(|_| self.lane.lock().sleep_word()) {
            *completion.sleepers.lock() = Some(word.clone());
            word.sleep(|| completion.has_ended_for_sure(), limit);
            *completion.sleepers.lock() = None;
        } else {
            let is_pending = |_: &mut _| !completion.has_ended();
            completion.ended.wait_while_for(&mut completion.sleepers.lock(), is_pending, limit);
        }
    }
}

pub(crate) fn in_forked_child() -> Error {
    Error::new(
        ErrorKind::Closed,
        "this process was forked from the one that made the group, and cannot use it. \
         Communicate from the parent, or spawn a process that makes its own group.",
    )
}
