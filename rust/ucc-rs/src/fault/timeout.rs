//! Turns a timeout into an error: asks the members for their status, and finds the missing ranks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::blame::{self, Finding};
use super::control::{Connections, ControlMessage, Status};
use super::detector::Detector;
use super::timing::{
    ANSWER_TIME, CHAIN_TIME, FIRST_HOSTS, MOST_ASKED, QUERY_TIME, RELAY_TIME, TURN_TIME,
};
use super::verdict::{Awaited, Wait};
use crate::base::error::Error;

/// The last status query. All overdue calls of a team share it.
pub(super) struct Query {
    number: u64,
    sent: Instant,
    /// The ranks that this one has asked itself, and when it last asked any.
    asked: BTreeSet<usize>,
    last_asked: Instant,
    last_answered: Instant,
    answers: BTreeMap<usize, Status>,
    /// The answers' [`Connections`] and this rank's, merged.
    is_present: Vec<bool>,
    has_seen_exit: bool,
}

impl Query {
    /// Once ranks have begun to exit, a silent one that nobody misses has probably done so too.
    fn may_have_exited(&self, rank: usize) -> bool {
        self.has_seen_exit && !self.is_present[rank] && !self.answers.contains_key(&rank)
    }

    /// Whether a rank that this one has asked itself is missed.
    fn has_silent(&self) -> bool {
        self.asked
            .iter()
            .any(|&rank| !self.answers.contains_key(&rank) && !self.may_have_exited(rank))
    }

    fn merge(&mut self, connections: &Connections) {
        self.has_seen_exit |= connections.has_seen_exit;
        for &rank in &connections.present {
            self.is_present.get_mut(rank).into_iter().for_each(|is_present| *is_present = true);
        }
    }
}

impl Detector {
    /// For a wait whose time is up. Gives the error once the members have had time to answer.
    pub(super) fn timed_out(&mut self, wait: Wait<'_>, now: Instant) -> Option<Error> {
        let (me, size) = (self.roster.rank, self.roster.size());
        let overdue = now - wait.since - wait.timeout;
        if self.query.as_ref().is_none_or(|query| now - query.sent >= QUERY_TIME) {
            if overdue >= self.delay_before_asking(now) {
                self.ask(now);
            }
            return None;
        }
        self.ask_unanswered(wait.on, now);
        let query = self.query.as_mut()?;
        // A member that left after finishing this call is neither silent nor missing.
        for (&rank, loss) in &self.losses {
            if let Some(departure) = loss.reason.departure() {
                query.answers.entry(rank).or_insert_with(|| Status {
                    posted: departure.finished,
                    last_call: Some("its last call before it left".to_owned()),
                    waiting_in: None,
                });
            }
        }
        let query @ Query { sent, last_asked, answers, .. } = self.query.as_ref()?;
        let is_early = now - *last_asked < ANSWER_TIME
            || now - query.last_answered < RELAY_TIME && self.is_query_relayed();
        if answers.len() + 1 < size && is_early && now - *sent < CHAIN_TIME {
            return None;
        }
        let missing = self.missing(wait.on, query);
        // After a fault, a rank may be missing only because it has raised, and exited since.
        let is_gone = |rank| !answers.contains_key(rank) || self.losses.contains_key(rank);
        if let Some((rank, reason)) =
            self.first_fault(now, now).filter(|_| missing.iter().any(is_gone))
        {
            return Some(self.describe(rank, &reason, now));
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
        Some(blame::timeout(&self.roster, wait.timeout, &missing, finding, report))
    }

    fn is_query_relayed(&self) -> bool {
        self.roster.size() - self.hosts.local_ranks(self.roster.rank).len() > MOST_ASKED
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

    fn ask(&mut self, now: Instant) {
        let (me, size, is_relayed) =
            (self.roster.rank, self.roster.size(), self.is_query_relayed());
        let number = self.query.as_ref().map_or(0, |last| last.number + 1);
        let mut query = Query {
            number,
            sent: now,
            last_asked: now,
            last_answered: now,
            asked: BTreeSet::new(),
            answers: BTreeMap::new(),
            is_present: vec![false; size],
            has_seen_exit: false,
        };
        query.merge(&self.connections());
        self.query = Some(query);
        if is_relayed {
            self.relay_query(me, me, number);
        } else {
            self.ask_directly(0..size, now);
        }
    }

    fn ask_directly(&mut self, ranks: impl IntoIterator<Item = usize>, now: Instant) {
        for rank in ranks {
            if let Some(query) = self.query.as_mut().filter(|_| rank != self.roster.rank)
                && query.asked.insert(rank)
            {
                query.last_asked = now;
                self.probe(rank, ControlMessage::StatusQuery);
            }
        }
    }

    /// A rank that a relayed query has not reached may only be behind a leader that is silent or
    /// has left. So this rank asks some itself, the likeliest first, before it names any.
    fn ask_unanswered(&mut self, awaited: Awaited<'_>, now: Instant) {
        let Some(query) = &self.query else { return };
        if now - query.last_answered.max(query.last_asked) < RELAY_TIME
            || now - query.sent > CHAIN_TIME - ANSWER_TIME
        {
            return;
        }
        let is_open = |rank: &usize| {
            *rank != self.roster.rank
                && !query.answers.contains_key(rank)
                && !query.asked.contains(rank)
        };
        let peer = if let Awaited::Peer(peer) = awaited { peer.filter(is_open) } else { None };
        let mut ranks = Vec::new();
        if query.asked.len() <= MOST_ASKED + 1 && !query.has_silent() {
            // Each starts from itself, so that many do not all connect to the same few.
            let me = self.roster.rank;
            ranks.extend((me..self.roster.size()).chain(0..me).filter(is_open));
            ranks.sort_by_key(|&rank| (!query.is_present[rank], !self.is_leader(rank)));
        }
        self.ask_directly(ranks.into_iter().take(MOST_ASKED).chain(peer), now);
    }

    pub(super) fn record_answer(
        &mut self,
        rank: usize,
        status: Status,
        connections: &Connections,
        now: Instant,
    ) {
        let is_other = rank != self.roster.rank && rank < self.roster.size();
        let Some(query) = self.query.as_mut().filter(|_| is_other) else { return };
        query.merge(connections);
        if query.answers.insert(rank, status).is_none() {
            query.last_answered = now;
        }
    }

    pub(super) fn connections(&self) -> Connections {
        let local = self.hosts.local_ranks(self.roster.rank).iter();
        let peers = local.chain(&self.in_use).copied();
        let has_left = |rank: &usize| self.losses.get(rank).is_some_and(|l| !l.reason.is_fault());
        Connections {
            present: peers.filter(|rank| !has_left(rank)).collect(),
            has_seen_exit: self.losses.keys().any(has_left),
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
