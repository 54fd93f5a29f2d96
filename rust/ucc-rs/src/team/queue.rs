//! A team's collectives until they end: those that have their numbers, and through
//! [`crate::order`] those that a callback holds back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;

use crate::base::error::Result;
use crate::call::origin::Caller;
use crate::fault::roster::CallName;
use crate::fault::timing::CHECK_INTERVAL;
use crate::fault::verdict::{Awaited, Wait};
use crate::order::membership::Membership;
use crate::order::release::{Executor, Hold};
use crate::order::vote::VoteMessage;
use crate::order::{Order, Posted};
use crate::progress::lane::{Needs, Pending};
use crate::progress::request::Completion;
use crate::transport::control::TeamMessage;
use crate::transport::team::TeamState;

pub(super) struct CallQueue {
    state: Arc<TeamState>,
    order: Arc<Mutex<Order>>,
    membership: Arc<Membership>,
    /// The numbered calls, which run in this order.
    pub(super) calls: VecDeque<Posted>,
    pub(super) last_numbered: Option<CallName>,
    pub(super) has_held_calls: bool,
    /// Since when there have been held calls only, and when their timeout was last checked.
    held_since: Option<(Instant, Instant)>,
}

pub(super) fn call_of(posted: &Posted) -> CallName {
    CallName::Collective { name: posted.name, sequence: posted.completion.sequence() }
}

impl CallQueue {
    pub(super) fn new(
        state: Arc<TeamState>,
        order: Arc<Mutex<Order>>,
        membership: Arc<Membership>,
    ) -> Self {
        order.lock().open(membership.clone());
        let (calls, last_numbered, has_held_calls, held_since) = Default::default();
        Self { state, order, membership, calls, last_numbered, has_held_calls, held_since }
    }

    pub(super) fn push(&mut self, call: Posted, caller: Caller) {
        if caller == Caller::Program && !self.membership.is_active() {
            return self.release(call);
        }
        let posted = self.order.lock().post(self.membership.id, call, caller, Instant::now());
        // The team has failed, and the next poll says so.
        posted.unwrap_or_else(|call| self.release(call));
    }

    /// Whether a call of the program would be the next to run.
    pub(super) fn can_be_skipped(&self) -> bool {
        self.calls.is_empty() && !self.membership.is_active()
    }

    pub(super) fn number(&mut self, name: &'static str) -> u64 {
        let sequence = self.numbered() + 1;
        self.last_numbered = Some(CallName::Collective { name, sequence });
        self.state.stats.was_last_call_a_message.store(false, Relaxed);
        sequence
    }

    pub(super) fn numbered(&self) -> u64 {
        self.last_numbered.map_or(0, CallName::sequence)
    }

    /// Queues the call that the last number was for.
    pub(super) fn push_numbered(&mut self, call: Posted) {
        call.completion.set_sequence(self.numbered());
        self.calls.push_back(call);
    }

    /// The numbered calls, and a held one that waits for nothing but the other ranks' votes.
    pub(super) fn entered(&self) -> u64 {
        self.numbered() + u64::from(self.first_hold().is_some_and(|hold| hold.is_voted_on))
    }

    pub(super) fn receive(&mut self, from: usize, message: VoteMessage) {
        let order = self.order.clone();
        order.lock().receive(self.membership.id, from, message, self, Instant::now());
    }

    /// Takes what the order releases. An error means that the held calls will never run.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<()> {
        if self.has_held_calls || self.membership.is_active() { self.poll_order() } else { Ok(()) }
    }

    fn poll_order(&mut self) -> Result<()> {
        let (order, now) = (self.order.clone(), Instant::now());
        self.has_held_calls = order.lock().poll(self.membership.id, self, now);
        if !(self.has_held_calls && self.calls.is_empty()) {
            return Ok(());
        }
        let (since, checked) = self.held_since.get_or_insert((now, now));
        if now - *checked < CHECK_INTERVAL {
            return Ok(());
        }
        *checked = now;
        let (since, monitor) = (*since, &self.state.monitor);
        let waits = self.first_hold().map(|Hold { timeout, callback, is_voted_on, .. }| {
            let vote = Awaited::Vote(self.numbered() + 1);
            let on = callback.filter(|_| !is_voted_on).map_or(vote, Awaited::Callback);
            Wait { on, since, timeout }
        });
        monitor.check(waits, &monitor.lost_ranks(), now)
    }

    fn first_hold(&self) -> Option<Hold> {
        self.has_held_calls.then(|| self.order.lock().holds(self.membership.id).next()).flatten()
    }

    /// The first `count` calls. If the very first is numbered, it is `blocked_since` then.
    pub(super) fn pending(&self, count: usize, blocked_since: Option<Instant>) -> Vec<Pending> {
        let holds = Vec::from_iter(self.order.lock().holds(self.membership.id));
        let pending = |name, note, needs, completion: &Completion| Pending {
            name,
            note,
            needs,
            posted: completion.posted,
            blocked_since: None,
            waited_since: None,
        };
        let numbered = self.calls.iter().map(|call| {
            let name = self.state.roster.call_name(call_of(call));
            let needs = Needs::Everyone(call.completion.sequence());
            pending(name, String::new(), needs, &call.completion)
        });
        let held = holds.iter().enumerate().map(|(nth, hold)| {
            let reason = hold.callback.map_or("a vote".to_owned(), |origin| origin.to_string());
            let needs = match hold.is_voted_on && nth == 0 {
                true => Needs::Everyone(self.numbered() + 1),
                false => Needs::ThisRank,
            };
            pending(
                hold.name.to_owned(),
                format!(", held back behind {reason}"),
                needs,
                &hold.completion,
            )
        });
        let mut calls = Vec::from_iter(numbered.chain(held).take(count));
        if let Some(first) = calls.first_mut() {
            let held_since = self.held_since.map(|(since, _)| since);
            first.blocked_since = if self.calls.is_empty() { held_since } else { blocked_since };
            let numbered = self.calls.iter().map(|call| &call.completion);
            let all = numbered.chain(holds.iter().map(|hold| &hold.completion));
            first.waited_since = all.filter_map(|completion| completion.waited_since()).min();
        }
        calls
    }

    /// Numbers the held calls too, and gives up all.
    pub(super) fn close(&mut self) -> VecDeque<Posted> {
        let held = self.order.lock().close(self.membership.id, Instant::now());
        held.into_iter().for_each(|call| self.release(call));
        self.has_held_calls = false;
        std::mem::take(&mut self.calls)
    }
}

impl Executor for CallQueue {
    fn release(&mut self, call: Posted) {
        self.held_since = None;
        self.number(call.name);
        self.push_numbered(call);
    }

    fn released(&self) -> u64 {
        self.numbered()
    }

    fn is_drained(&self) -> bool {
        self.calls.is_empty()
    }

    fn call(&self, sequence: u64) -> Option<&Posted> {
        self.calls.iter().find(|call| call.completion.sequence() == sequence)
    }

    fn send(&self, rank: usize, message: VoteMessage) {
        self.state.monitor.control.send(rank, &TeamMessage::Vote(message));
    }
}
