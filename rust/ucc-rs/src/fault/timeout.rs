//! Turns a timeout into an error: asks the members for their status, and finds the missing ranks.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::blame::{self, Finding};
use super::control::{Purpose, Status};
use super::detector::Detector;
use super::query::Query;
use super::roster::MOST_NAMED;
use super::timing::{CHAIN_TIME, FIRST_HOSTS, QUERY_TIME, STACK_TIME, TURN_TIME};
use super::verdict::{Awaited, Wait};
use crate::base::error::Error;

/// A timeout's error. It is held back until the ranks that it names have printed their stacks, since
/// a launcher ends them as soon as one rank has raised.
pub(super) struct Decided {
    error: Error,
    /// That of the wait.
    since: Instant,
    at: Instant,
    asked: Vec<usize>,
}

impl Detector {
    /// For a wait whose time is up. Gives the error once the members have had time to answer.
    pub(super) fn timed_out(&mut self, wait: Wait<'_>, now: Instant) -> Option<Error> {
        if self.decided.as_ref().is_none_or(|decided| decided.since != wait.since) {
            let (error, asked) = self.decide(wait, now)?;
            asked.iter().for_each(|&rank| self.ask_for_stack(rank, Purpose::Timeout));
            self.decided = Some(Decided { error, since: wait.since, at: now, asked });
        }
        let Decided { error, at, asked, .. } = self.decided.as_ref()?;
        let are_shown = asked.iter().all(|&rank| self.has_shown_stack(rank));
        (are_shown || now - *at >= STACK_TIME).then(|| error.clone())
    }

    /// The error, and the ranks whose stacks may explain it.
    fn decide(&mut self, wait: Wait<'_>, now: Instant) -> Option<(Error, Vec<usize>)> {
        let (me, overdue) = (self.roster.rank, now - wait.since - wait.timeout);
        if !self.is_timing_out(now) {
            if overdue >= self.delay_before_asking(now) {
                self.ask(Purpose::Timeout, now);
            }
            return None;
        }
        self.ask_unanswered(if let Awaited::Peer(peer) = wait.on { peer } else { None }, now);
        let query = self.query.as_mut()?;
        // A member that left after finishing this call is neither silent nor missing.
        for (&rank, loss) in &self.losses {
            if let Some(departure) = loss.reason.departure() {
                query.answers.entry(rank).or_insert_with(|| Status {
                    posted: departure.finished,
                    last_call: Some("its last call before it left".to_owned()),
                    ..Status::default()
                });
            }
        }
        let query @ Query { sent, answers, .. } =
            self.query.as_ref().filter(|_| !self.awaits_answers(now))?;
        let missing = self.missing(wait.on, query);
        // After a fault, a rank may be missing only because it has raised, and exited since.
        let is_gone = |rank| !answers.contains_key(rank) || self.losses.contains_key(rank);
        if let Some((rank, reason)) =
            self.first_fault(now, now).filter(|_| missing.iter().any(is_gone))
        {
            return Some((self.describe(rank, &reason, now), Vec::new()));
        }
        let have_answered = missing.iter().all(|rank| answers.contains_key(rank));
        let report = missing.iter().find_map(|&rank| Some((rank, self.other_failure(rank, now)?)));
        let report = report.filter(|_| have_answered);
        let is_waiting = |rank| answers.get(rank).is_some_and(|status| status.waiting_in.is_some());
        let is_chain = !missing.is_empty() && missing.iter().all(is_waiting) && report.is_none();
        if is_chain && now - *sent < CHAIN_TIME {
            return None;
        }
        let finding = |rank: usize| match (answers.get(&rank), wait.on) {
            (Some(status), _) => Finding::Answered(status),
            (None, Awaited::Callback(callback)) if rank == me => Finding::InCallback(callback),
            (None, _) if rank == me => Finding::ThisRank,
            (None, _) => Finding::Silent(self.last_completed),
        };
        let has_stack = |rank: &usize| answers.get(rank).is_some_and(|status| status.has_stack);
        let asked = missing.iter().copied().take(MOST_NAMED).filter(has_stack).collect();
        Some((blame::timeout(&self.roster, wait.timeout, &missing, finding, report), asked))
    }

    /// How long a rank whose time is up waits for another's verdict, which would spare its query.
    fn delay_before_asking(&self, now: Instant) -> Duration {
        let host = self.hosts.host_of(self.roster.rank);
        if host < FIRST_HOSTS {
            Duration::ZERO
        } else if !self.is_query_relayed()
            || self.last_asked.is_some_and(|at| now - at < QUERY_TIME)
        {
            QUERY_TIME
        } else {
            // Each turn has four times the hosts of the one before, evenly spread. So in any part
            // of the team, few hosts have the earliest.
            let turn = self.hosts.count().ilog(4) - host.trailing_zeros() / 2;
            TURN_TIME * (1 + turn)
        }
    }

    /// The ranks that hold a call up, the likeliest first cause first. Takes O(ranks × log ranks).
    fn missing(&self, awaited: Awaited<'_>, query: &Query) -> Vec<usize> {
        let (roster, Query { answers, asked, is_present, .. }) = (&self.roster, query);
        let members =
            || (0..roster.size()).filter(|&r| r != roster.rank && !query.may_have_exited(r));
        // Nothing is known of a rank that was not asked, and a silent one is enough to go on.
        let has_silent = query.has_silent();
        let is_hidden =
            |rank: usize| has_silent && !asked.contains(&rank) && !answers.contains_key(&rank);
        let others = || members().filter(|&rank| !is_hidden(rank));
        let mut silent = Vec::from_iter(others().filter(|rank| !answers.contains_key(rank)));
        let mut missing: Vec<usize> = match awaited {
            Awaited::Collective(sequence)
            | Awaited::Vote(sequence)
            | Awaited::DeferredError(sequence, _) => {
                let has_posted =
                    |rank: &usize| answers.get(rank).is_some_and(|s| s.posted >= sequence);
                others().filter(|rank| !has_posted(rank)).collect()
            }
            // The callback may be waiting for a rank that is silent.
            Awaited::Callback(_) => return [silent, vec![roster.rank]].concat(),
            Awaited::Device => Vec::new(),
            Awaited::Peer(None) => others().collect(),
            Awaited::Peer(Some(peer)) | Awaited::PeerFailure(peer) => vec![peer],
        };
        // A rank may be late only because it waits for another.
        let by_global: HashMap<_, _> = members().map(|rank| (roster.global(rank), rank)).collect();
        let mut is_listed = vec![false; roster.size()];
        missing.iter().for_each(|&rank| is_listed[rank] = true);
        let mut next = 0;
        while let Some(rank) = missing.get(next) {
            next += 1;
            let Some(call) = answers.get(rank).and_then(|s| s.waiting_in.as_ref()) else {
                continue;
            };
            let suspects = match call.peer.map(|global| by_global.get(&global).copied()) {
                Some(peer) if !peer.is_some_and(is_hidden) => Vec::from_iter(peer),
                _ => std::mem::take(&mut silent),
            };
            let is_new = |&rank: &usize| !std::mem::replace(&mut is_listed[rank], true);
            missing.extend(suspects.into_iter().filter(is_new));
        }
        missing.sort_by_cached_key(|&rank| match answers.get(&rank) {
            None => (false, !is_present[rank]),
            Some(status) => (true, status.waiting_in.is_some()),
        });
        missing
    }
}
