//! Turns a timeout into an error: asks the members for their status, and finds the missing ranks.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use super::blame::{self, Finding};
use super::control::{Connections, ControlMessage, Status};
use super::detector::Detector;
use super::timing::{ANSWER_TIME, CHAIN_TIME, FIRST_HOSTS, QUERY_TIME};
use super::verdict::{Awaited, Wait};
use crate::base::error::Error;

/// The last status query. All overdue calls of a team share it.
pub(super) struct Query {
    sent: Instant,
    answers: BTreeMap<usize, Status>,
    /// The answers' [`Connections`] and this rank's, merged.
    is_present: Vec<bool>,
    has_seen_exit: bool,
}

impl Query {
    pub(super) fn record(&mut self, from: usize, status: Status, connections: &Connections) {
        self.answers.insert(from, status);
        self.merge(connections);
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
        if self.hosts.host_of(me) >= FIRST_HOSTS && overdue < QUERY_TIME {
            return None;
        }
        let is_fresh = |query: &&mut Query| now - query.sent < QUERY_TIME;
        let Some(query) = self.query.as_mut().filter(is_fresh) else {
            self.ask(now);
            return None;
        };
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
        let query @ Query { sent, answers, .. } = self.query.as_ref()?;
        if answers.len() + 1 < size && now - *sent < ANSWER_TIME {
            return None;
        }
        let missing = self.missing(wait.on, query);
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

    fn ask(&mut self, now: Instant) {
        let (answers, is_present) = (BTreeMap::new(), vec![false; self.roster.size()]);
        let mut query = Query { sent: now, answers, is_present, has_seen_exit: false };
        query.merge(&self.connections());
        self.query = Some(query);
        let in_use = self.in_use.clone();
        for rank in 0..self.roster.size() {
            self.send(rank, ControlMessage::StatusQuery);
        }
        self.in_use = in_use;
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
        let (roster, Query { answers, is_present, .. }) = (&self.roster, query);
        // Once ranks have begun to exit, a silent one that nobody misses has probably done so too.
        let may_have_exited =
            |rank: usize| query.has_seen_exit && !is_present[rank] && !answers.contains_key(&rank);
        let others = || (0..roster.size()).filter(|&r| r != roster.rank && !may_have_exited(r));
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
        let by_global: HashMap<_, _> = others().map(|rank| (roster.global(rank), rank)).collect();
        let mut is_listed = vec![false; roster.size()];
        missing.iter().for_each(|&rank| is_listed[rank] = true);
        let mut next = 0;
        while let Some(rank) = missing.get(next) {
            next += 1;
            let Some(call) = answers.get(rank).and_then(|s| s.waiting_in.as_ref()) else {
                continue;
            };
            let suspects = match call.peer {
                Some(global) => Vec::from_iter(by_global.get(&global).copied()),
                None => std::mem::take(&mut silent),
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
