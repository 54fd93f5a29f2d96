//! The life of a callback: which places it has, and when it starts.
//!
//! A group's callbacks start one after another, as on NCCL. Otherwise each of a thousand would take
//! a thread, only to wait for its place. The clock may start one early, because that changes no
//! call's place.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dlv_list::Index;
use smallvec::SmallVec;

use super::membership::{CallRef, Source};
use super::{Entry, Order};
use crate::base::id::TeamId;
use crate::call::origin::{CallbackId, Caller};

/// Hands a callback to a thread. It runs under the engine's locks, and must not block.
type Start = Box<dyn FnOnce() + Send>;

/// A callback's stall time is divided by four for each stalled one that runs when it starts, up to
/// this many. So many callbacks that wait for one later call delay it little more than one does.
const MOST_SHORTENINGS: usize = 4;

/// A callback's wait for someone else's call.
pub(crate) struct CallbackWait {
    pub(crate) call: CallRef,
    /// Whether it may give up, and post something, before that call has ended.
    pub(crate) has_limit: bool,
}

pub(super) enum State {
    /// Its future is not complete.
    Waiting,
    Ready(Start),
    Running,
}

pub(super) struct Callback {
    /// The collective whose future it follows.
    pub(super) root: CallRef,
    /// The code that attached it.
    attacher: Source,
    /// False if this stands for completing the root's future.
    pub(super) is_tracked: bool,
    /// Whether C++ callbacks may be running in its place at the moment.
    pub(super) runs_untracked: bool,
    in_program_order: Index<CallbackId>,
    places: SmallVec<[(TeamId, Index<Entry>); 2]>,
    pub(super) state: State,
    /// When it last started, posted or waited.
    pub(super) since: Instant,
    /// See [`MOST_SHORTENINGS`].
    pub(super) shortenings: u32,
    /// Whether it has posted a call, whose end is to restart its stall time.
    pub(super) has_posted: bool,
    wait: Option<CallbackWait>,
}

impl Callback {
    fn source_as(&self, is_tracked: bool) -> Source {
        match self.attacher {
            Source::Program | Source::Message if is_tracked => {
                Source::Collective(self.root.clone())
            }
            _ => self.attacher.clone(),
        }
    }

    /// Where a call that is posted in its place now comes from.
    pub(super) fn source(&self) -> Source {
        self.source_as(!self.runs_untracked)
    }

    pub(super) fn place_on(&self, group: TeamId) -> Option<Index<Entry>> {
        self.places.iter().find(|(own, _)| *own == group).map(|&(_, place)| place)
    }

    pub(super) fn has_stalled(&self, stall_time: Duration, now: Instant) -> bool {
        now.saturating_duration_since(self.since) >= stall_time / 4u32.pow(self.shortenings)
    }

    pub(super) fn wait_for_held_call(&self, group: TeamId) -> Option<&CallbackWait> {
        self.wait.as_ref().filter(|wait| wait.call.is_held_on(group))
    }

    /// Whether it can post nothing before one of the group's held calls has run.
    pub(super) fn needs_held_call(&self, group: TeamId) -> bool {
        self.root.is_held_on(group)
            || self.wait_for_held_call(group).is_some_and(|wait| !wait.has_limit)
    }

    fn is_nested(&self) -> bool {
        !matches!(self.attacher, Source::Program)
    }
}

impl Order {
    /// Reserves a place for a callback that follows `root`'s future.
    pub(crate) fn reserve(
        &mut self,
        id: CallbackId,
        root: CallRef,
        is_tracked: bool,
        caller: Caller,
        now: Instant,
    ) {
        let (parent, group) = (self.callback_of(caller), root.group.id);
        let in_program_order = match parent.map(|parent| self.callbacks[&parent].in_program_order) {
            Some(parent) => self.program_order.insert_before(parent, id),
            None => self.program_order.push_back(id),
        };
        let callback = Callback {
            root,
            attacher: self.source_of(caller),
            is_tracked,
            runs_untracked: !is_tracked,
            in_program_order,
            places: SmallVec::new(),
            state: State::Waiting,
            since: now,
            shortenings: 0,
            has_posted: false,
            wait: None,
        };
        self.callbacks.insert(id, callback);
        let Some(parent) = parent else { return self.add_place(id, group, None) };
        // It is part of its parent, and so comes before all that its parent comes before.
        let inherited = self.callbacks[&parent].places.clone();
        for (other, place) in
            inherited.into_iter().filter(|&(other, _)| is_tracked || other == group)
        {
            self.add_place(id, other, Some(place));
        }
        if self.callbacks[&parent].place_on(group).is_none() {
            self.place_earlier_callbacks(id, &self.callbacks[&id].source(), group);
            self.add_place(id, group, None);
        }
    }

    /// The callback's future is complete. `start` is called when its turn has come.
    pub(crate) fn ready(&mut self, id: CallbackId, start: Start, now: Instant) {
        let Some(callback) = self.callbacks.get_mut(&id) else { return };
        callback.state = State::Ready(start);
        let group = callback.root.group.id;
        // Its parent may be waiting for it.
        match self.queues.get_mut(&group).filter(|_| !callback.is_nested()) {
            Some(queue) => queue.ready.push_back(id),
            None => self.start(id, now),
        }
        self.start_next(group, now);
    }

    /// Starts a callback that is ready, or notes that one runs inline.
    pub(crate) fn start(&mut self, id: CallbackId, now: Instant) {
        let Some(callback) = self.callbacks.get_mut(&id) else { return };
        match std::mem::replace(&mut callback.state, State::Running) {
            State::Running => return,
            State::Ready(start) => start(),
            State::Waiting => {}
        }
        callback.since = now;
        let Some(queue) = self.queues.get_mut(&callback.root.group.id) else { return };
        let stalled = queue.running.iter().map(|other| &self.callbacks[other]).filter(|other| {
            !other.has_posted && other.wait.is_none() && other.has_stalled(queue.stall_time, now)
        });
        let shortenings = stalled.take(MOST_SHORTENINGS).count() as u32;
        self.callbacks.entry(id).and_modify(|callback| callback.shortenings = shortenings);
        queue.running.push(id);
    }

    /// Notes whether C++ callbacks may be running within a callback. Gives the old value.
    pub(crate) fn set_runs_unseen(&mut self, id: CallbackId, runs_untracked: bool) -> bool {
        let callback = self.callbacks.get_mut(&id);
        callback
            .is_some_and(|callback| std::mem::replace(&mut callback.runs_untracked, runs_untracked))
    }

    /// Notes that a running callback has begun a wait, or ended it.
    pub(crate) fn set_wait(&mut self, id: CallbackId, wait: Option<CallbackWait>, now: Instant) {
        let Some(callback) = self.callbacks.get_mut(&id) else { return };
        (callback.wait, callback.since) = (wait, now);
        let group = callback.root.group.id;
        self.start_next(group, now);
    }

    /// The callback has returned. Gives the groups that may now be able to release a call.
    pub(crate) fn finish(&mut self, id: CallbackId, now: Instant) -> SmallVec<[TeamId; 2]> {
        let mut holding = SmallVec::new();
        let Some(callback) = self.callbacks.remove(&id) else { return holding };
        self.program_order.remove(callback.in_program_order);
        for (group, place) in callback.places {
            let Some(queue) = self.queues.get_mut(&group) else { continue };
            queue.entries.remove(place);
            queue.running.retain(|&other| other != id);
            queue.publish();
            holding.extend((queue.held > 0).then_some(group));
            self.start_next(group, now);
        }
        holding
    }

    /// A callback of a closed context or of the parent process is not known here.
    pub(super) fn callback_of(&self, caller: Caller) -> Option<CallbackId> {
        caller.callback().filter(|id| self.callbacks.contains_key(id))
    }

    pub(super) fn source_of(&self, caller: Caller) -> Source {
        match caller {
            Caller::Callback(id) => {
                self.callbacks.get(&id).map_or(Source::Program, Callback::source)
            }
            Caller::MessageCallback => Source::Message,
            Caller::Program | Caller::Foreign(_) => Source::Program,
        }
    }

    fn add_place(&mut self, id: CallbackId, group: TeamId, within: Option<Index<Entry>>) {
        if let (Some(queue), Some(callback)) =
            (self.queues.get_mut(&group), self.callbacks.get_mut(&id))
        {
            callback.places.push((group, queue.insert(Entry::Place(id), within)));
        }
    }

    /// Code from `source`, in callback `id`, is about to add to a group on which that has no place.
    /// Reserves one there for each unfinished callback that it must not overtake.
    pub(super) fn place_earlier_callbacks(
        &mut self,
        id: CallbackId,
        source: &Source,
        group: TeamId,
    ) {
        let Some(queue) = self.queues.get(&group) else { return };
        let needs_place = |other: &CallbackId| {
            let other = &self.callbacks[other];
            other.is_tracked
                && other.place_on(group).is_none()
                && source.is_ordered_with(&other.source_as(true), &queue.group)
        };
        let earlier = self.program_order.iter().copied().take_while(|&other| other != id);
        for other in Vec::from_iter(earlier.filter(needs_place)) {
            self.add_place(other, group, None);
        }
    }

    /// Whether an earlier callback of the same collective runs and may yet post. Both post with one
    /// origin, so no vote could let this one's calls pass, and they would block all later calls.
    pub(super) fn follows_sibling(&self, id: CallbackId) -> bool {
        let root = &self.callbacks[&id].root;
        let is_sibling = |other_id: &CallbackId| {
            let other = &self.callbacks[other_id];
            *other_id < id
                && Arc::ptr_eq(&other.root.completion, &root.completion)
                && !other.needs_held_call(root.group.id)
        };
        self.queues.get(&root.group.id).is_some_and(|queue| queue.running.iter().any(is_sibling))
    }

    /// Starts the callback that has the group's first place, and the oldest ready one if no other
    /// is active.
    pub(super) fn start_next(&mut self, group: TeamId, now: Instant) {
        let Some(queue) = self.queues.get(&group).filter(|queue| !queue.ready.is_empty()) else {
            return;
        };
        let is_ready = |callbacks: &HashMap<_, Callback>, id: &CallbackId| {
            callbacks.get(id).is_some_and(|callback| matches!(callback.state, State::Ready(_)))
        };
        let first = match queue.entries.front() {
            Some(Entry::Place(id)) => Some((*id, &self.callbacks[id])),
            _ => None,
        };
        let is_active = |id: &CallbackId| {
            let callback = &self.callbacks[id];
            callback.wait.is_none() && !callback.has_stalled(queue.stall_time, now)
        };
        let next = match first.filter(|(_, callback)| callback.root.group.id == group) {
            Some((id, Callback { state: State::Ready(_), .. })) => Some(id),
            // It is about to be ready, and futures complete in the order of their calls.
            Some((_, Callback { state: State::Waiting, is_tracked: false, root, .. }))
                if root.completion.has_ended() =>
            {
                None
            }
            _ if queue.running.iter().any(is_active) => None,
            _ => (queue.ready.iter().copied())
                .find(|id| is_ready(&self.callbacks, id) && !self.follows_sibling(*id)),
        };
        next.into_iter().for_each(|id| self.start(id, now));
        let ready = &mut self.queues.get_mut(&group).expect("it was found above").ready;
        while ready.front().is_some_and(|id| !is_ready(&self.callbacks, id)) {
            ready.pop_front();
        }
    }
}
