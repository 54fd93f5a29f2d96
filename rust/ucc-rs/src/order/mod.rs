//! Gives a group's collectives one order on every rank, although callbacks post some of them.
//!
//! A future's callback runs inline on one rank and later, on another thread, on the next. So
//! attaching it reserves a *place* among the collectives of the future's group. What it posts goes
//! into that place, and later calls are *held back* until it returns. That is the order that NCCL
//! gets by running callbacks at once.
//!
//! A callback may wait for a call that is held back behind it. Once it has *stalled*, the ranks
//! [vote] on letting that one call pass, and the callback keeps its place behind it.
//!
//! On other groups a callback has no place among the program's calls. The [`Origin`] in each
//! signature turns a wrong order there into an error. Callbacks that an origin cannot tell apart
//! get places among themselves.
//!
//! A callback is *tracked* if it was attached to a future of ours. The others run while a future is
//! completed, so completing it has a place too, where the future was asked for. Of those, we hear
//! when a *foreign* one runs, which is Python's on another future. Of C++ ones we learn nothing.
//!
//! There is no I/O and no clock here: events and the time come in as arguments.

pub(crate) mod callbacks;
pub(crate) mod membership;
pub(crate) mod release;
#[cfg(all(test, not(loom)))]
mod tests;
pub(crate) mod vote;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dlv_list::{Index, VecList};

use self::callbacks::Callback;
use self::membership::Membership;
use self::vote::Election;
use crate::base::id::TeamId;
use crate::call::origin::{CallbackId, Origin};
use crate::call::owner::{Outcome, Plan};
use crate::progress::request::Completion;

/// A callback that has posted nothing for this long has stalled. It trades the delay of one that
/// waits for a later call against keeping NCCL's order for one that is only slow.
pub(crate) const STALL_TIME: Duration = Duration::from_secs(3);

/// A collective, from its posting to its end.
pub(crate) struct Posted {
    pub(crate) name: &'static str,
    pub(crate) origin: Origin,
    /// Tells a `Caller::Foreign` from the program, in votes only.
    is_foreign: bool,
    pub(crate) timeout: Duration,
    /// `None` once this rank has refused the call. What is left to do is to tell the others.
    pub(crate) plan: Option<Box<dyn Plan>>,
    pub(crate) completion: Arc<Completion>,
}

impl Posted {
    /// A call of the program.
    pub(crate) fn new(
        name: &'static str,
        plan: Option<Box<dyn Plan>>,
        timeout: Duration,
        completion: &Arc<Completion>,
    ) -> Self {
        let completion = completion.clone();
        Self { name, origin: Origin::Program, is_foreign: false, timeout, plan, completion }
    }

    pub(crate) fn end(&mut self, outcome: Outcome) {
        if let Some(plan) = self.plan.take() {
            self.completion.end(plan, outcome);
        }
    }
}

/// The unfinished callbacks of one process, and the calls that they hold back.
#[derive(Default)]
pub(crate) struct Order {
    callbacks: HashMap<CallbackId, Callback>,
    /// As they would return on NCCL: one that was attached by another comes before that one.
    program_order: VecList<CallbackId>,
    /// The groups that have neither failed nor closed.
    queues: HashMap<TeamId, Queue>,
}

enum Entry {
    Call(Posted),
    /// The end of a callback's place. What it posts goes in just before.
    Place(CallbackId),
}

/// What one group has not yet handed to its `Executor`.
struct Queue {
    group: Arc<Membership>,
    entries: VecList<Entry>,
    /// How many of the entries are calls.
    held: usize,
    /// The callbacks of this group's futures that could start, oldest first, and those that have.
    ready: VecDeque<CallbackId>,
    running: Vec<CallbackId>,
    stall_time: Duration,
    election: Election,
    /// The call that this rank has voted to let pass. Nothing is released until the outcome.
    candidate: Option<Index<Entry>>,
    /// When the last vote failed.
    rejected_at: Option<Instant>,
}

impl Order {
    pub(crate) fn open(&mut self, group: Arc<Membership>) {
        let queue = Queue {
            election: Election::new(group.rank, group.members.len()),
            group,
            entries: VecList::new(),
            held: 0,
            ready: VecDeque::new(),
            running: Vec::new(),
            stall_time: STALL_TIME,
            candidate: None,
            rejected_at: None,
        };
        self.queues.insert(queue.group.id, queue);
    }

    /// Gives back the group's held calls. Its callbacks now start as soon as they are ready.
    pub(crate) fn close(&mut self, group: TeamId, now: Instant) -> Vec<Posted> {
        let Some(queue) = self.queues.remove(&group) else { return Vec::new() };
        queue.group.is_active.store(false, Relaxed);
        queue.ready.iter().for_each(|&id| self.start(id, now));
        let call = |entry| if let Entry::Call(call) = entry { Some(call) } else { None };
        queue.entries.into_iter().filter_map(call).collect()
    }

    /// Whether the group has a held call or an unfinished callback.
    pub(crate) fn has_entries(&self, group: TeamId) -> bool {
        self.queues.get(&group).is_some_and(|queue| !queue.entries.is_empty())
    }
}

impl Queue {
    /// Adds an entry at the end of a callback's place, or else at the end of all.
    fn insert(&mut self, entry: Entry, within: Option<Index<Entry>>) -> Index<Entry> {
        self.held += usize::from(matches!(entry, Entry::Call(_)));
        let index = match within {
            Some(place) => self.entries.insert_before(place, entry),
            None => self.entries.push_back(entry),
        };
        self.publish();
        index
    }

    fn publish(&self) {
        let is_active = !self.entries.is_empty() || self.election.question().is_some();
        self.group.is_active.store(is_active, Relaxed);
    }
}
