//! When a held-back call goes to the engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dlv_list::Index;

use super::callbacks::State;
use super::vote::{Vote, VoteMessage};
use super::{Entry, Order, Posted, Queue, STALL_TIME};
use crate::base::id::TeamId;
use crate::call::origin::{Caller, Origin};
use crate::progress::request::Completion;

/// What runs one group's collectives, in the order in which it gets them.
pub(crate) trait Executor {
    fn release(&mut self, call: Posted);

    /// How many calls it has been given.
    fn released(&self) -> u64;

    /// Whether all of them have ended.
    fn is_drained(&self) -> bool;

    /// Call number `sequence`, if that is released and has not ended.
    fn call(&self, sequence: u64) -> Option<&Posted>;

    fn send(&self, rank: usize, message: VoteMessage);
}

/// A call that is held back, for errors.
pub(crate) struct Hold {
    pub(crate) name: &'static str,
    pub(crate) timeout: Duration,
    pub(crate) completion: Arc<Completion>,
    /// The first callback in its way.
    pub(crate) callback: Option<Origin>,
    /// Whether it waits only for the other ranks' votes, having lost none so far.
    pub(crate) is_voted_on: bool,
}

impl Order {
    /// Puts a call into its caller's place, and sets its origin. A poll must follow.
    pub(crate) fn post(
        &mut self,
        group: TeamId,
        mut call: Posted,
        caller: Caller,
        now: Instant,
    ) -> Result<(), Posted> {
        let (source, mut within) = (self.source_of(caller), None);
        if let Some(id) = self.callback_of(caller)
            && let Some(callback) = self.callbacks.get_mut(&id)
        {
            (callback.since, callback.shortenings, callback.has_posted) = (now, 0, true);
            within = callback.place_on(group);
            if within.is_none() {
                self.place_earlier_callbacks(id, &source, group);
            }
        }
        let Some(queue) = self.queues.get_mut(&group) else { return Err(call) };
        call.origin = source.origin_on(&queue.group);
        call.is_foreign = matches!(caller, Caller::Foreign(_));
        // A callback that waits for a later call must be passed before that call times out.
        queue.stall_time = STALL_TIME.min(call.timeout / 2);
        queue.insert(Entry::Call(call), within);
        Ok(())
    }

    /// Acts on a message from rank `from`. A poll must follow.
    pub(crate) fn receive(
        &mut self,
        group: TeamId,
        from: usize,
        message: VoteMessage,
        executor: &mut impl Executor,
        now: Instant,
    ) {
        let Some(queue) = self.queues.get_mut(&group) else { return };
        let outcome = queue.election.receive(from, message, |to, m| executor.send(to, m));
        queue.conclude(outcome, executor, now);
        queue.publish();
    }

    /// Releases calls, starts callbacks and votes. True if a call is still held back.
    pub(crate) fn poll(
        &mut self,
        group: TeamId,
        executor: &mut impl Executor,
        now: Instant,
    ) -> bool {
        let Some(queue) = self.queues.get_mut(&group) else { return false };
        while let Some(first) = queue.entries.front_index().filter(|_| queue.candidate.is_none())
            && let Entry::Call(_) = queue.entries[first]
        {
            queue.release(first, executor);
        }
        self.start_next(group, now);
        let vote = self.vote(group, executor, now);
        let queue = self.queues.get_mut(&group).expect("it was found above");
        if let Some(vote) = vote {
            let outcome = queue.election.cast(vote, |to, message| executor.send(to, message));
            queue.conclude(outcome, executor, now);
        }
        queue.publish();
        queue.held > 0
    }

    /// The group's held calls, the first one first.
    pub(crate) fn holds(&self, group: TeamId) -> impl Iterator<Item = Hold> {
        self.queues.get(&group).into_iter().flat_map(|queue| {
            let callback = queue.entries.front().and_then(|entry| match entry {
                Entry::Place(id) => Some(self.callbacks[id].root.origin_on(&queue.group)),
                Entry::Call(_) => None,
            });
            let is_voted_on = queue.candidate.is_some() && queue.rejected_at.is_none();
            queue.entries.iter().filter_map(move |entry| match *entry {
                Entry::Call(Posted { name, timeout, ref completion, .. }) => Some(Hold {
                    name,
                    timeout,
                    completion: completion.clone(),
                    callback,
                    is_voted_on,
                }),
                Entry::Place(_) => None,
            })
        })
    }

    /// This rank's vote, if it has one to cast now.
    fn vote(&mut self, group: TeamId, executor: &impl Executor, now: Instant) -> Option<Vote> {
        let queue = &self.queues[&group];
        let question = queue.election.question();
        if let Some(sequence) = question.filter(|&sequence| sequence <= executor.released()) {
            return Some(Vote::new(sequence, executor.call(sequence)?, None));
        }
        let may_retry = |at: Instant| now.saturating_duration_since(at) >= queue.stall_time;
        if queue.held == 0
            || queue.election.has_voted()
            || !executor.is_drained()
            || question.is_none() && !queue.rejected_at.is_none_or(may_retry)
        {
            return None;
        }
        let at = self.first_call_behind_stalls(group, now)?;
        let queue = &self.queues[&group];
        let Entry::Call(call) = &queue.entries[at] else { return None };
        let passed = queue.entries.iter().map_while(|entry| match entry {
            Entry::Place(id) => Some(&self.callbacks[id]),
            Entry::Call(_) => None,
        });
        let mut behind = None;
        for callback in passed.filter(|callback| !callback.needs_held_call(group)) {
            // On another rank this callback, or a foreign one that it completes, may have posted a
            // call with the same origin. The votes could not tell the two calls apart.
            let has_its_origin = (callback.is_tracked || callback.runs_untracked)
                && callback.source().origin_on(&queue.group) == call.origin;
            if call.is_foreign || has_its_origin && !callback.runs_untracked {
                return None;
            }
            if has_its_origin {
                behind = Some(callback.root.origin_on(&queue.group));
            }
        }
        let vote = Vote::new(executor.released() + 1, call, behind);
        self.queues.get_mut(&group)?.candidate = Some(at);
        Some(vote)
    }

    /// Where the first held call is, if every callback before it has stalled.
    fn first_call_behind_stalls(&mut self, group: TeamId, now: Instant) -> Option<Index<Entry>> {
        let Queue { entries, stall_time, .. } = &self.queues[&group];
        for (at, entry) in entries.indices().zip(entries) {
            let Entry::Place(id) = entry else { return Some(at) };
            let follows_sibling = self.follows_sibling(*id);
            let callback = self.callbacks.get_mut(id)?;
            // The time that its calls took does not count as a stall.
            if std::mem::take(&mut callback.has_posted) {
                callback.since = now;
            }
            let has_stalled = match callback.state {
                _ if callback.root.is_held_on(group) => true,
                _ if callback.wait_for_held_call(group).is_some() => true,
                State::Running => callback.has_stalled(*stall_time, now),
                State::Ready(_) => follows_sibling,
                State::Waiting => {
                    callback.is_tracked
                        && (follows_sibling || callback.has_stalled(*stall_time, now))
                }
            };
            if !has_stalled {
                break;
            }
        }
        None
    }
}

impl Queue {
    fn release(&mut self, at: Index<Entry>, executor: &mut impl Executor) {
        if let Some(Entry::Call(call)) = self.entries.remove(at) {
            self.held -= 1;
            self.rejected_at = None;
            executor.release(call);
        }
    }

    fn conclude(&mut self, outcome: Option<bool>, executor: &mut impl Executor, now: Instant) {
        let Some((passes, candidate)) = outcome.and_then(|o| Some((o, self.candidate.take()?)))
        else {
            return;
        };
        match passes {
            true => self.release(candidate, executor),
            false => self.rejected_at = Some(now),
        }
    }
}
