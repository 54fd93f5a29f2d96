//! What one rank knows about the other members of a team, and what it tells them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::blame;
use super::control::{ControlMessage, Departure, LossReason, Purpose, Status};
use super::query::Query;
use super::relay::RelayedQuery;
use super::roster::{CallName, Roster};
use super::timeout::Decided;
use super::timing::{LEAVE_ACK_TIME, OTHER_FAILURE_TIME, SUSPICION_TIME};
use crate::base::error::Error;
use crate::base::host_map::HostMap;

/// Something that has happened to this rank. Repeating one of the first four changes nothing.
#[derive(Clone, Debug)]
pub(crate) enum FaultEvent {
    /// The team has connected to this rank through UCX, and sent it `Subscribe`.
    Connected(usize),
    /// UCX has lost its connection to this rank of another host, for this reason.
    ConnectionLost(usize, String),
    /// This rank of the same host has closed its socket, which may still hold messages.
    HungUp(usize),
    /// This rank of the same host has closed its socket, and all its messages have been handled.
    SocketClosed(usize),
    /// A message from this rank.
    Received(usize, ControlMessage),
    /// This rank has sent a status query, to which this is the team's answer.
    Asked(usize, Purpose, Status),
    /// Every rank has reached the end of the bootstrap, and can take connections.
    Bootstrapped,
    /// Another team of this process has failed.
    OtherTeamFailed(Error),
    /// Time has passed, so a suspected loss may have begun to count.
    Tick,
}

pub(super) struct Loss {
    pub(super) reason: LossReason,
    /// In the future while the loss is only suspected.
    counts_from: Instant,
}

#[derive(Default)]
pub(crate) struct Detector {
    pub(super) roster: Arc<Roster>,
    pub(super) hosts: Arc<HostMap>,
    /// Whether collectives go through UCX or libucc.
    pub(super) uses_network: bool,
    pub(super) losses: BTreeMap<usize, Loss>,
    /// The first fault that a leader relayed to this rank.
    pub(super) relayed_fault: Option<(usize, LossReason)>,
    pub(super) has_relayed: bool,
    /// By the rank that asks.
    pub(super) relayed_queries: BTreeMap<usize, RelayedQuery>,
    /// When this rank last answered the status query of a timeout.
    pub(super) last_asked: Option<Instant>,
    /// Each rank's last failure on another team, this rank's included.
    other_failures: BTreeMap<usize, (Instant, Error)>,
    /// The ranks of other hosts that would notice this process's end.
    pub(super) connected: BTreeSet<usize>,
    /// Those of them that have sent `Subscribe`. They are sure to say so when they leave.
    pub(super) subscribers: BTreeSet<usize>,
    /// Those of them that a call or the bootstrap has connected to, and not only a probe.
    pub(super) in_use: BTreeSet<usize>,
    /// The ranks from which no `LeaveAck` is to be awaited.
    acknowledged: BTreeSet<usize>,
    /// The last collective that this rank completed, and so that every member has entered.
    pub(crate) last_completed: Option<CallName>,
    /// The collective that is to become `last_completed`.
    pub(crate) last_started: Option<CallName>,
    /// When and how this rank left.
    departure: Option<(Instant, Departure)>,
    pub(super) query: Option<Query>,
    /// The latest answers to this rank's stack queries.
    pub(super) stacks: BTreeMap<usize, String>,
    pub(super) decided: Option<Decided>,
    outbox: Vec<(usize, ControlMessage)>,
}

impl Detector {
    pub(crate) fn new(roster: Arc<Roster>, hosts: Arc<HostMap>, uses_network: bool) -> Self {
        Self { roster, hosts, uses_network, ..Self::default() }
    }

    /// The messages to send, in order, each with its receiver. Sending to another host connects.
    pub(crate) fn take_messages(&mut self) -> Vec<(usize, ControlMessage)> {
        std::mem::take(&mut self.outbox)
    }

    pub(crate) fn handle(&mut self, event: FaultEvent, now: Instant) {
        match event {
            FaultEvent::Connected(rank) => {
                let is_new = self.is_remote(rank) && self.connected.insert(rank);
                self.in_use.extend(is_new.then_some(rank));
            }
            FaultEvent::ConnectionLost(rank, reason) => {
                self.acknowledged.insert(rank);
                // A rank that was only queried, and never answered, may have left in good order.
                if self.in_use.contains(&rank) || self.subscribers.contains(&rank) {
                    self.suspect(rank, LossReason::Unreachable(reason), now);
                }
            }
            FaultEvent::HungUp(rank) => _ = self.suspect(rank, LossReason::Died, now),
            FaultEvent::SocketClosed(rank) => {
                self.suspect(rank, LossReason::Died, now).counts_from = now
            }
            FaultEvent::Received(from, message) => self.receive(from, message, now),
            FaultEvent::Asked(from, purpose, status) => {
                self.last_asked = (purpose == Purpose::Timeout).then_some(now).or(self.last_asked);
                self.was_probed_by(from);
                self.send(from, ControlMessage::Status(status, self.connections()));
            }
            FaultEvent::Bootstrapped => {
                self.standing().into_iter().for_each(|rank| self.connect(rank))
            }
            FaultEvent::OtherTeamFailed(cause) if self.departure.is_none() => {
                self.other_failures.insert(self.roster.rank, (now, cause.clone()));
                self.announce(&ControlMessage::OtherTeamFailed(cause));
            }
            FaultEvent::OtherTeamFailed(_) | FaultEvent::Tick => {}
        }
        self.relay_fault(now);
    }

    fn receive(&mut self, from: usize, message: ControlMessage, now: Instant) {
        match message {
            _ if from >= self.roster.size() => {}
            ControlMessage::Subscribe => {
                self.subscribers.insert(from);
                // Subscribing in return shows that this rank is still there to report its leaving.
                self.connect(from);
                if let Some(cause) = self.other_failure(self.roster.rank, now) {
                    self.send(from, ControlMessage::OtherTeamFailed(cause.clone()));
                }
                if let Some((_, departure)) = &self.departure {
                    self.send(from, ControlMessage::Leave(departure.clone()));
                }
            }
            ControlMessage::Leave(departure) => {
                let loss = Loss { reason: LossReason::Left(departure), counts_from: now };
                self.losses.insert(from, loss);
                self.acknowledged.insert(from);
                if self.departure.is_none() && self.is_remote(from) {
                    self.send(from, ControlMessage::LeaveAck);
                }
            }
            ControlMessage::LeaveAck => _ = self.acknowledged.insert(from),
            ControlMessage::OtherTeamFailed(cause) => {
                self.other_failures.insert(from, (now, cause));
            }
            ControlMessage::RelayedFault { rank, reason }
                if rank < self.roster.size() && self.relayed_fault.is_none() =>
            {
                // About a rank of this host, its own socket says more.
                if self.is_remote(rank) {
                    let loss = self.suspect(rank, reason.clone(), now);
                    if matches!(loss.reason, LossReason::Unreachable(_)) {
                        loss.reason = reason.clone();
                    }
                }
                self.relayed_fault = Some((rank, reason));
            }
            ControlMessage::Status(status, connections) => {
                self.record_answer(from, status.clone(), &connections, now);
                for asker in self.take_askers(from) {
                    self.relay_status(asker, from, status.clone(), connections.clone());
                }
            }
            ControlMessage::RelayedQuery { asker, number, purpose }
                if asker < self.roster.size() =>
            {
                self.was_probed_by(from);
                self.relay_query(from, asker, number, purpose);
            }
            ControlMessage::QueryTaken { asker } => self.ask_child(from, asker),
            ControlMessage::RelayedStatus { asker, rank, status, connections } => {
                match asker == self.roster.rank {
                    true => self.record_answer(rank, status, &connections, now),
                    false => self.relay_status(asker, rank, status, connections),
                }
            }
            ControlMessage::Stack(stack) => _ = self.stacks.insert(from, stack),
            // These are the process's to answer.
            ControlMessage::StatusQuery(_) | ControlMessage::StackQuery(_) => {}
            ControlMessage::RelayedFault { .. } | ControlMessage::RelayedQuery { .. } => {}
        }
    }

    /// Records a loss, unless one is known for that rank.
    fn suspect(&mut self, rank: usize, reason: LossReason, now: Instant) -> &mut Loss {
        self.losses.entry(rank).or_insert(Loss { reason, counts_from: now + SUSPICION_TIME })
    }

    pub(super) fn is_remote(&self, rank: usize) -> bool {
        self.hosts.host_of(rank) != self.hosts.host_of(self.roster.rank)
    }

    fn connect(&mut self, rank: usize) {
        if self.is_remote(rank) && self.connected.insert(rank) {
            self.in_use.insert(rank);
            self.outbox.push((rank, ControlMessage::Subscribe));
        }
    }

    pub(super) fn send(&mut self, rank: usize, message: ControlMessage) {
        if rank != self.roster.rank {
            self.connect(rank);
            self.outbox.push((rank, message));
        }
    }

    /// Sends to a rank that may have left in good order before this one could hear of it. So it is
    /// no fault if the connection fails.
    pub(super) fn probe(&mut self, rank: usize, message: ControlMessage) {
        let is_new = !self.connected.contains(&rank);
        self.send(rank, message);
        if is_new {
            self.in_use.remove(&rank);
        }
    }

    /// Its `Subscribe` may have been for that alone.
    fn was_probed_by(&mut self, rank: usize) {
        if self.in_use.contains(&rank) && !self.standing().contains(&rank) {
            self.in_use.remove(&rank);
        }
    }

    /// Tells all that would notice this process's end.
    fn announce(&mut self, message: &ControlMessage) {
        let local = self.hosts.local_ranks(self.roster.rank);
        let ranks = Vec::from_iter(local.iter().chain(&self.connected).copied());
        ranks.into_iter().for_each(|rank| self.send(rank, message.clone()));
    }

    /// The ranks that this one connects to at once, so that a host's death is noticed whether or not
    /// any data was ever sent to it.
    fn standing(&self) -> BTreeSet<usize> {
        if self.is_leader(self.roster.rank) { self.neighbours() } else { BTreeSet::new() }
    }

    /// Leaves the team, with the first cause if it has failed. Only the first call counts.
    pub(crate) fn leave(&mut self, cause: Option<Error>, now: Instant) {
        if self.departure.is_some() {
            return;
        }
        let finished = self.last_completed.map_or(0, CallName::sequence);
        let departure = Departure { is_formed: self.is_formed(), finished, cause };
        self.departure = Some((now, departure.clone()));
        self.announce(&ControlMessage::Leave(departure));
    }

    /// Whether some member is known to have passed the barrier that ends the bootstrap.
    pub(crate) fn is_formed(&self) -> bool {
        let relayed = self.relayed_fault.iter().map(|(_, reason)| reason);
        let reasons = self.losses.values().map(|loss| &loss.reason).chain(relayed);
        self.last_completed.is_some()
            || reasons.filter_map(LossReason::departure).any(|departure| departure.is_formed)
    }

    /// How much longer a rank that has left should wait for acknowledgements, if at all. Closing a
    /// connection before its `LeaveAck` could discard a completed send.
    pub(crate) fn time_to_linger(&self, now: Instant) -> Option<Duration> {
        let (left, _) = self.departure.as_ref()?;
        let rest = LEAVE_ACK_TIME.saturating_sub(now - *left);
        (!rest.is_zero() && !self.connected.is_subset(&self.acknowledged)).then_some(rest)
    }

    /// Whether no member is lost or suspected.
    pub(crate) fn is_healthy(&self) -> bool {
        self.losses.is_empty() && self.relayed_fault.is_none()
    }

    /// The ranks whose loss counts, ascending.
    ///
    /// All that they wrote is visible by now. So a call asks first, then reads, and passes these to
    /// [`Detector::verdict`] only if it is still blocked.
    pub(crate) fn lost_ranks(&self, now: Instant) -> Vec<usize> {
        let counted = self.losses.iter().filter(|(_, loss)| loss.counts_from <= now);
        counted.map(|(&rank, _)| rank).collect()
    }

    /// The failure that `rank` has lately had on another team.
    pub(super) fn other_failure(&self, rank: usize, now: Instant) -> Option<&Error> {
        let (at, cause) = self.other_failures.get(&rank)?;
        (now - *at < OTHER_FAILURE_TIME).then_some(cause)
    }

    /// Which of some lost ranks is likeliest to be the first cause.
    pub(super) fn likeliest(
        &self,
        ranks: impl IntoIterator<Item = usize>,
        now: Instant,
    ) -> Option<usize> {
        ranks.into_iter().min_by_key(|&rank| {
            let reason = &self.losses[&rank].reason;
            let is_unreachable = matches!(reason, LossReason::Unreachable(_));
            (!reason.is_fault(), self.other_failure(rank, now).is_some(), is_unreachable, rank)
        })
    }

    /// The fault that a leader has relayed, or else the likeliest that this rank had seen by then.
    pub(super) fn first_fault(
        &self,
        seen_by: Instant,
        now: Instant,
    ) -> Option<(usize, LossReason)> {
        self.relayed_fault.clone().or_else(|| {
            let is_fault = |rank: &usize| {
                self.losses[rank].reason.is_fault() || self.other_failure(*rank, now).is_some()
            };
            let rank =
                self.likeliest(self.lost_ranks(seen_by).into_iter().filter(is_fault), now)?;
            Some((rank, self.losses[&rank].reason.clone()))
        })
    }

    /// The first cause behind the loss of `rank`.
    pub(super) fn explain(&self, rank: usize, now: Instant) -> Error {
        let reason = &self.losses[&rank].reason;
        // A connection also breaks when its rank exits after an earlier fault.
        if matches!(reason, LossReason::Unreachable(_))
            && self.other_failure(rank, now).is_none()
            && let Some((earlier, reason)) = self.first_fault(now, now)
        {
            return self.describe(earlier, &reason, now);
        }
        self.describe(rank, reason, now)
    }

    pub(super) fn describe(&self, rank: usize, reason: &LossReason, now: Instant) -> Error {
        let roster = &self.roster;
        match (reason, self.other_failure(rank, now)) {
            (LossReason::Left(Departure { cause: Some(cause), .. }), _) => cause.clone(),
            (_, Some(cause)) => blame::reported(roster, rank, cause),
            (LossReason::Left(_), None) => blame::left(roster, rank),
            (LossReason::Died, None) => blame::died(&roster.label(rank)),
            (LossReason::Unreachable(why), None) => blame::unreachable(&roster.label(rank), why),
        }
    }
}
