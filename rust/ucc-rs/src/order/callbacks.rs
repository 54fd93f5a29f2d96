//! The life of a callback: which places it has, and when it starts.
//!
//! A group's callbacks start one after another, as on NCCL. Otherwise each of a thousand would take
//! a thread, only to wait for its place. The clock may start one early, because that changes no
//! call's place.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::origin::Source;
use super::{CallRef, CallbackId, Caller, Entry, GroupId, Order, position};

/// Hands a callback to a thread. It runs under the engine's locks, and must not block.
type Start = Box<dyn FnOnce() + Send>;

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
    pub(super) is_seen: bool,
    /// Whether what runs in its place at the moment is unseen.
    pub(super) runs_unseen: bool,
    /// The groups on which it has a place.
    pub(super) places: SmallVec<[GroupId; 2]>,
    pub(super) state: State,
    /// Its last sign of life.
    pub(super) since: Instant,
    /// Whether it has posted a call whose end has yet to count as a sign of life.
    pub(super) has_posted: bool,
    /// Someone else's call, while it waits for that with no limit.
    awaited: Option<CallRef>,
}

impl Callback {
    fn source_as(&self, is_seen: bool) -> Source {
        match self.attacher {
            Source::Program if is_seen => Source::Collective(self.root.clone()),
            _ => self.attacher.clone(),
        }
    }

    /// Where a call that is posted in its place now comes from.
    pub(super) fn source(&self) -> Source {
        self.source_as(!self.runs_unseen)
    }

    pub(super) fn has_stalled(&self, stall_time: Duration, now: Instant) -> bool {
        now.saturating_duration_since(self.since) >= stall_time
    }

    /// Whether it can post nothing before one of the group's held calls has run.
    pub(super) fn needs_held_call(&self, group: GroupId) -> bool {
        self.root.is_held_on(group) || self.awaited.as_ref().is_some_and(|c| c.is_held_on(group))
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
        is_seen: bool,
        caller: Caller,
        now: Instant,
    ) {
        let (parent, group) = (self.callback_of(caller), root.group.id);
        let callback = Callback {
            root,
            attacher: self.source_of(caller),
            is_seen,
            runs_unseen: !is_seen,
            places: SmallVec::new(),
            state: State::Waiting,
            since: now,
            has_posted: false,
            awaited: None,
        };
        self.callbacks.insert(id, callback);
        let Some(parent) = parent else {
            self.program_order.push_back(id);
            return self.add_place(id, group, None);
        };
        let at = position(&self.program_order, |&other| other == parent);
        self.program_order.insert(at.expect("it is unfinished"), id);
        // It is part of its parent, and so comes before all that its parent comes before.
        let inherited = self.callbacks[&parent].places.clone();
        for &other in inherited.iter().filter(|&&other| is_seen || other == group) {
            self.add_place(id, other, Some(parent));
        }
        if !inherited.contains(&group) {
            self.place_earlier_callbacks(id, group);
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
        if let Some(queue) = self.queues.get_mut(&callback.root.group.id) {
            queue.running.push(id);
        }
    }

    /// Notes that a running callback is completing a future, or has done so. Gives the old value.
    pub(crate) fn set_runs_unseen(&mut self, id: CallbackId, runs_unseen: bool) -> bool {
        let callback = self.callbacks.get_mut(&id);
        callback.is_some_and(|callback| std::mem::replace(&mut callback.runs_unseen, runs_unseen))
    }

    /// Notes that a running callback cannot go on before someone else's call has ended, or that it
    /// goes on.
    pub(crate) fn set_awaited(&mut self, id: CallbackId, awaited: Option<CallRef>, now: Instant) {
        let Some(callback) = self.callbacks.get_mut(&id) else { return };
        (callback.awaited, callback.since) = (awaited, now);
        let group = callback.root.group.id;
        self.start_next(group, now);
    }

    /// The callback has returned. Gives the groups that may now be able to release a call.
    pub(crate) fn finish(&mut self, id: CallbackId, now: Instant) -> SmallVec<[GroupId; 2]> {
        let Some(Callback { mut places, .. }) = self.callbacks.remove(&id) else {
            return SmallVec::new();
        };
        let at = position(&self.program_order, |&other| other == id);
        self.program_order.remove(at.expect("it was unfinished"));
        places.retain(|&mut group| {
            let Some(queue) = self.queues.get_mut(&group) else { return false };
            queue.entries.remove(queue.place_of(id).expect("it has a place"));
            queue.running.retain(|&other| other != id);
            queue.publish();
            let has_held_calls = queue.held > 0;
            self.start_next(group, now);
            has_held_calls
        });
        places
    }

    /// A callback of a closed context or of the parent process is not known here.
    pub(super) fn callback_of(&self, caller: Caller) -> Option<CallbackId> {
        let Caller::Callback(id) = caller else { return None };
        self.callbacks.contains_key(&id).then_some(id)
    }

    pub(super) fn source_of(&self, caller: Caller) -> Source {
        match self.callback_of(caller) {
            Some(id) => self.callbacks[&id].source(),
            None if caller == Caller::MessageCallback => Source::Message,
            None => Source::Program,
        }
    }

    fn add_place(&mut self, id: CallbackId, group: GroupId, within: Option<CallbackId>) {
        if let (Some(queue), Some(callback)) =
            (self.queues.get_mut(&group), self.callbacks.get_mut(&id))
        {
            queue.insert(Entry::Place(id), within);
            callback.places.push(group);
        }
    }

    /// Callback `id` is about to add to a group on which it has no place. Reserves one there for
    /// each unfinished callback that it must not overtake.
    pub(super) fn place_earlier_callbacks(&mut self, id: CallbackId, group: GroupId) {
        let Some(queue) = self.queues.get(&group) else { return };
        let source = self.callbacks[&id].source();
        let needs_place = |other: &CallbackId| {
            let other = &self.callbacks[other];
            other.is_seen
                && !other.places.contains(&group)
                && source.is_ordered_with(&other.source_as(true), &queue.group)
        };
        let earlier = self.program_order.iter().copied().take_while(|&other| other != id);
        for other in Vec::from_iter(earlier.filter(needs_place)) {
            self.add_place(other, group, None);
        }
    }

    /// Whether an earlier callback of the same collective still runs. Their calls have one origin,
    /// so this one's could never pass that one, and would hold up all that follows.
    pub(super) fn follows_sibling(&self, id: CallbackId) -> bool {
        let root = &self.callbacks[&id].root;
        let is_sibling = |&other: &CallbackId| {
            other < id && Arc::ptr_eq(&self.callbacks[&other].root.completion, &root.completion)
        };
        self.queues.get(&root.group.id).is_some_and(|queue| queue.running.iter().any(is_sibling))
    }

    /// Starts the callback that has the group's first place, and the oldest ready one if no other
    /// is at work.
    pub(super) fn start_next(&mut self, group: GroupId, now: Instant) {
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
        let is_at_work = |id: &CallbackId| {
            let callback = &self.callbacks[id];
            callback.awaited.is_none() && !callback.has_stalled(queue.stall_time, now)
        };
        let next = match first.filter(|(_, callback)| callback.root.group.id == group) {
            Some((id, Callback { state: State::Ready(_), .. })) => Some(id),
            // It is about to be ready, and futures complete in the order of their calls.
            Some((_, Callback { state: State::Waiting, is_seen: false, root, .. }))
                if root.completion.has_ended() =>
            {
                None
            }
            _ if queue.running.iter().any(is_at_work) => None,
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
