//! How the ranks of a group agree that a held-back call may pass unfinished callbacks.
//!
//! In a round every rank says what it would run as call number `sequence`: the call that it has
//! released already, or else its first held one, once the callbacks before that have stalled. A
//! rank with neither does not vote yet. The held calls go if all votes are equal, since a call that
//! a callback had posted would show in its vote. Rank 0 counts, so a round is 3 messages a rank.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::Posted;
use crate::call::origin::Origin;

const COORDINATOR: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Vote {
    sequence: u64,
    origin: Origin,
    is_foreign: bool,
    /// The last of the C++ callbacks that the call would pass, whose calls have its own origin.
    /// Another rank's call might be one of theirs, unless that rank is stuck behind the same one.
    behind: Option<Origin>,
}

impl Vote {
    pub(super) fn new(sequence: u64, call: &Posted, behind: Option<Origin>) -> Self {
        Self { sequence, origin: call.origin, is_foreign: call.is_foreign, behind }
    }
}

/// Messages may overtake each other, so each names its round.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum VoteMessage {
    /// From rank 0: another rank has voted on this call.
    Question { round: u64, sequence: u64 },
    /// To rank 0.
    Vote { round: u64, vote: Vote },
    /// From rank 0: whether the call passes the callbacks.
    Outcome { round: u64, passes: bool },
}

/// One rank's part in the rounds. Its methods give the outcome when a round ends.
pub(super) struct Election {
    rank: usize,
    size: usize,
    round: u64,
    /// The round and the sequence number of the latest question.
    question: Option<(u64, u64)>,
    has_voted: bool,
    votes: HashMap<usize, Vote>,
}

impl Election {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, round: 0, question: None, has_voted: false, votes: HashMap::new() }
    }

    pub(super) fn has_voted(&self) -> bool {
        self.has_voted
    }

    /// The call on which the others wait for this rank's vote.
    pub(super) fn question(&self) -> Option<u64> {
        let (round, sequence) = self.question?;
        (round == self.round && !self.has_voted).then_some(sequence)
    }

    pub(super) fn cast(&mut self, vote: Vote, send: impl Fn(usize, VoteMessage)) -> Option<bool> {
        self.has_voted = true;
        if self.rank == COORDINATOR {
            return self.count(COORDINATOR, vote, send);
        }
        send(COORDINATOR, VoteMessage::Vote { round: self.round, vote });
        None
    }

    pub(super) fn receive(
        &mut self,
        from: usize,
        message: VoteMessage,
        send: impl Fn(usize, VoteMessage),
    ) -> Option<bool> {
        match message {
            VoteMessage::Question { round, sequence } => {
                self.question = self.question.max(Some((round, sequence)));
                None
            }
            VoteMessage::Vote { round, vote } if round == self.round => {
                self.count(from, vote, send)
            }
            VoteMessage::Outcome { round, passes } if round == self.round => Some(self.end(passes)),
            _ => None,
        }
    }

    fn count(
        &mut self,
        from: usize,
        vote: Vote,
        send: impl Fn(usize, VoteMessage),
    ) -> Option<bool> {
        let (round, others) = (self.round, (0..self.size).filter(|&rank| rank != COORDINATOR));
        if self.votes.is_empty() {
            self.question = Some((round, vote.sequence));
            let question = VoteMessage::Question { round, sequence: vote.sequence };
            others.clone().filter(|&rank| rank != from).for_each(|rank| send(rank, question));
        }
        self.votes.insert(from, vote);
        if self.votes.len() < self.size {
            return None;
        }
        let passes = self.votes.values().all(|other| *other == vote);
        others.for_each(|rank| send(rank, VoteMessage::Outcome { round, passes }));
        Some(self.end(passes))
    }

    fn end(&mut self, passes: bool) -> bool {
        self.round += 1;
        self.has_voted = false;
        self.votes.clear();
        passes
    }
}
