//! Asks a team's members for their status and their stacks: for a timeout, or for a survey.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::control::{Connections, ControlMessage, LossReason, Purpose, Status};
use super::detector::Detector;
use super::timing::{ANSWER_TIME, CHAIN_TIME, MOST_ASKED, QUERY_TIME, RELAY_TIME};

/// The last status query. All overdue calls of a team share it.
pub(super) struct Query {
    number: u64,
    pub(super) purpose: Purpose,
    pub(super) sent: Instant,
    /// The ranks that this one has asked itself, and when it last asked any.
    pub(super) asked: BTreeSet<usize>,
    last_asked: Instant,
    last_answered: Instant,
    pub(super) answers: BTreeMap<usize, Status>,
    /// The answers' [`Connections`] and this rank's, merged.
    pub(super) is_present: Vec<bool>,
    has_seen_exit: bool,
}

/// What a survey has found of a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Standing<R> {
    Answered(R),
    Died,
    Left,
    Silent,
    /// It lies behind a silent rank, or in a team that the survey did not cover.
    NotAsked,
}

impl<R> Standing<R> {
    /// An answer that cannot be read counts as none.
    pub(crate) fn map<T>(self, read: impl FnOnce(R) -> Option<T>) -> Standing<T> {
        match self {
            Self::Answered(report) => read(report).map_or(Standing::Silent, Standing::Answered),
            Self::Died => Standing::Died,
            Self::Left => Standing::Left,
            Self::Silent => Standing::Silent,
            Self::NotAsked => Standing::NotAsked,
        }
    }
}

impl Query {
    /// Once ranks have begun to exit, a silent one that nobody misses has probably done so too.
    pub(super) fn may_have_exited(&self, rank: usize) -> bool {
        self.has_seen_exit && !self.is_present[rank] && !self.answers.contains_key(&rank)
    }

    /// Whether a rank that this one has asked itself is missed.
    pub(super) fn has_silent(&self) -> bool {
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
    /// Starts a survey, which [`Self::surveyed`] ends. It never replaces a timeout's query, and an
    /// inspection shares any that is under way. Tells whether it has sent a query of its own.
    pub(crate) fn survey(&mut self, purpose: Purpose, now: Instant) -> bool {
        let shares =
            self.is_timing_out(now) || purpose == Purpose::Inspection && self.awaits_answers(now);
        if !shares {
            self.ask(purpose, now);
        }
        !shares
    }

    /// Each rank's encoded report, once all have answered or have had the time to.
    pub(crate) fn surveyed(&mut self, now: Instant) -> Option<Vec<Standing<&[u8]>>> {
        self.ask_unanswered(None, now);
        let query = self.query.as_ref().filter(|_| !self.awaits_answers(now))?;
        let standing = |rank| {
            let answer = query.answers.get(&rank).filter(|status| !status.report.is_empty());
            match (answer, self.losses.get(&rank).map(|loss| &loss.reason)) {
                (Some(status), _) => Standing::Answered(&status.report[..]),
                (_, Some(LossReason::Left(_))) => Standing::Left,
                (_, Some(_)) => Standing::Died,
                _ if query.may_have_exited(rank) => Standing::Left,
                _ if query.asked.contains(&rank) => Standing::Silent,
                _ => Standing::NotAsked,
            }
        };
        Some((0..self.roster.size()).map(standing).collect())
    }

    /// The answer comes to [`Self::stack_of`].
    pub(crate) fn ask_for_stack(&mut self, rank: usize, purpose: Purpose) {
        self.stacks.remove(&rank);
        self.probe(rank, ControlMessage::StackQuery(purpose));
    }

    pub(crate) fn stack_of(&self, rank: usize) -> Option<&String> {
        self.stacks.get(&rank)
    }

    /// Also true if it is gone, and never will.
    pub(crate) fn has_shown_stack(&self, rank: usize) -> bool {
        self.stacks.contains_key(&rank) || self.losses.contains_key(&rank)
    }

    pub(crate) fn send_stack(&mut self, asker: usize, stack: String) {
        self.probe(asker, ControlMessage::Stack(stack));
    }

    /// Whether a timeout has sent a query whose answers are still fresh.
    pub(super) fn is_timing_out(&self, now: Instant) -> bool {
        let is_live = |q: &Query| q.purpose == Purpose::Timeout && now - q.sent < QUERY_TIME;
        self.query.as_ref().is_some_and(is_live)
    }

    pub(super) fn awaits_answers(&self, now: Instant) -> bool {
        let Some(query) = &self.query else { return false };
        let is_early = now - query.last_asked < ANSWER_TIME
            || now - query.last_answered < RELAY_TIME && self.is_query_relayed();
        query.answers.len() + 1 < self.roster.size() && is_early && now - query.sent < CHAIN_TIME
    }

    pub(super) fn is_query_relayed(&self) -> bool {
        self.roster.size() - self.hosts.local_ranks(self.roster.rank).len() > MOST_ASKED
    }

    pub(super) fn ask(&mut self, purpose: Purpose, now: Instant) {
        let (me, size, is_relayed) =
            (self.roster.rank, self.roster.size(), self.is_query_relayed());
        let number = self.query.as_ref().map_or(0, |last| last.number + 1);
        let mut query = Query {
            number,
            purpose,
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
            self.relay_query(me, me, number, purpose);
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
                let message = ControlMessage::StatusQuery(query.purpose);
                self.probe(rank, message);
            }
        }
    }

    /// A rank that a relayed query has not reached may only be behind a leader that is silent or
    /// has left. So this rank asks some itself, the likeliest first, and the `peer` of its call.
    pub(super) fn ask_unanswered(&mut self, peer: Option<usize>, now: Instant) {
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
        let (peer, mut ranks) = (peer.filter(is_open), Vec::new());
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
}
