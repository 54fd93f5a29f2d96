//! Passes a fault or a status query to every rank, over few connections.
//!
//! Each host's leader stays connected to its neighbours: the leaders that are a power of two before
//! and after it. Of h hosts, that is at most 2 log2 h, and any leader is within log2 h hops. A leader
//! passes news on to all its neighbours, so news finds its way around those that are silent.

use std::collections::BTreeSet;
use std::time::Instant;

use super::control::{Connections, ControlMessage, Departure, LossReason, Purpose, Status};
use super::detector::Detector;
use super::timing::SUSPICION_TIME;

/// The most [`Connections`] that a leader passes on with one answer. After an all-to-all, each rank
/// has one to every other.
const MOST_PRESENT: usize = 256;

/// The latest status query of one rank, as a leader that passes it on has it.
pub(super) struct RelayedQuery {
    number: u64,
    purpose: Purpose,
    /// Where the query first came from, and so the way back for its answers.
    parent: usize,
    /// The ranks that this leader has asked for it, and not yet heard.
    awaited: BTreeSet<usize>,
}

impl Detector {
    /// The neighbours of this host's leader.
    pub(super) fn neighbours(&self) -> BTreeSet<usize> {
        let (leaders, host) = (&self.hosts.leaders, self.hosts.host_of(self.roster.rank));
        let distances = (0..).map(|power| 1 << power).take_while(|&far| far < leaders.len());
        let steps = distances.flat_map(|far| [far, leaders.len() - far]);
        steps.map(|step| leaders[(host + step) % leaders.len()]).collect()
    }

    pub(super) fn is_leader(&self, rank: usize) -> bool {
        self.hosts.local_rank(rank) == 0
    }

    /// Passes the team's first fault on. The first rank that is left of a host tells its neighbours
    /// and its host, and any other tells that rank.
    pub(super) fn relay_fault(&mut self, now: Instant) {
        if self.has_relayed || self.is_healthy() || self.hosts.count() == 1 {
            return;
        }
        let (me, hosts) = (self.roster.rank, self.hosts.clone());
        let (local, lost) = (hosts.local_ranks(me), self.lost_ranks(now));
        let first = local.iter().copied().find(|rank| lost.binary_search(rank).is_err());
        let first = first.unwrap_or(me);
        // A leader that leaves with an error tells its neighbours itself.
        let departure = self.losses.get(&local[0]).and_then(|loss| loss.reason.departure());
        let is_known = self.relayed_fault.is_some() || departure.is_some_and(|d| d.cause.is_some());
        if me != local[0] && is_known {
            return;
        }
        // Waiting lets the first cause arrive, if this rank has only seen an exit that followed it.
        let seen_by = if first == me { now } else { now - SUSPICION_TIME };
        let Some((rank, mut reason)) = self.first_fault(seen_by, now) else { return };
        if self.other_failure(rank, now).is_some() {
            let departure = reason.departure().cloned().unwrap_or_default();
            let cause = Some(self.describe(rank, &reason, now));
            reason = LossReason::Left(Departure { cause, ..departure });
        }
        let receivers = match first == me {
            true => self.neighbours().into_iter().chain(local.iter().copied()).collect(),
            false if self.is_remote(rank) => vec![first],
            false => return,
        };
        self.has_relayed = true;
        for receiver in receivers {
            self.probe(receiver, ControlMessage::RelayedFault { rank, reason: reason.clone() });
        }
    }

    /// Starts this rank's own query, or passes on one that it has not had before.
    pub(super) fn relay_query(
        &mut self,
        parent: usize,
        asker: usize,
        number: u64,
        purpose: Purpose,
    ) {
        let me = self.roster.rank;
        if self.relayed_queries.get(&asker).is_some_and(|known| known.number >= number) {
            return;
        }
        let awaited = BTreeSet::from_iter(self.hosts.local_ranks(me).iter().copied());
        self.probe(parent, ControlMessage::QueryTaken { asker });
        for neighbour in self.neighbours().into_iter().filter(|&rank| rank != parent) {
            self.probe(neighbour, ControlMessage::RelayedQuery { asker, number, purpose });
        }
        awaited.iter().for_each(|&rank| self.probe(rank, ControlMessage::StatusQuery(purpose)));
        self.relayed_queries.insert(asker, RelayedQuery { number, purpose, parent, awaited });
    }

    /// Of all the neighbours that pass a query to `child`, only its parent asks for its status.
    pub(super) fn ask_child(&mut self, child: usize, asker: usize) {
        if let Some(query) = self.relayed_queries.get_mut(&asker)
            && query.awaited.insert(child)
        {
            let message = ControlMessage::StatusQuery(query.purpose);
            self.probe(child, message);
        }
    }

    /// The askers for which this rank has asked `rank`, which has now answered.
    pub(super) fn take_askers(&mut self, rank: usize) -> Vec<usize> {
        let queries = self.relayed_queries.iter_mut();
        queries.filter_map(|(&asker, query)| query.awaited.remove(&rank).then_some(asker)).collect()
    }

    /// Takes an answer one hop towards the rank that asked.
    pub(super) fn relay_status(
        &mut self,
        asker: usize,
        rank: usize,
        status: Status,
        mut connections: Connections,
    ) {
        if let Some(query) = self.relayed_queries.get(&asker) {
            connections.present.truncate(MOST_PRESENT);
            self.probe(
                query.parent,
                ControlMessage::RelayedStatus { asker, rank, status, connections },
            );
        }
    }
}
