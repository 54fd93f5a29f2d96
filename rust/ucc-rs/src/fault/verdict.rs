//! Whether a blocked call must end. Collectives, messages and GPU streams all ask here.

use std::time::{Duration, Instant};

use super::blame;
use super::detector::Detector;
use super::timing::{AFTER_FAULT_TIME, DECLINE_DELAY, DEFERRED_ERROR_TIME};
use crate::base::error::{Error, Result};
use crate::call::origin::Origin;

/// What a call is blocked on.
#[derive(Clone, Copy)]
pub(crate) enum Awaited<'a> {
    /// Every rank's part of the collective with this number.
    Collective(u64),
    /// Every rank's vote to release a held call, which would get this number.
    Vote(u64),
    /// The return of this callback, which holds this rank's calls back.
    Callback(Origin),
    /// A lost rank that would explain this error of libucc, in the collective with this number.
    DeferredError(u64, &'a Error),
    /// One rank, or with `None` any other: for a message, its memory or its GPU's work.
    Peer(Option<usize>),
    /// This rank's own GPU.
    Device,
    /// No data: this never times out, and fails only if that rank leaves with an error. It is for a
    /// declined send, and for finished GPU work, whose data may be wrong if the peer has failed.
    PeerFailure(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Wait<'a> {
    pub(crate) on: Awaited<'a>,
    /// When the call's data last moved.
    pub(crate) since: Instant,
    pub(crate) timeout: Duration,
}

impl Wait<'_> {
    /// Whether the call's time is up. Until then, only a lost rank can end it.
    pub(crate) fn is_due(&self, now: Instant) -> bool {
        match self.on {
            Awaited::DeferredError(..) => now - self.since >= DEFERRED_ERROR_TIME,
            Awaited::PeerFailure(_) => false,
            _ => now - self.since >= self.timeout,
        }
    }
}

impl Detector {
    /// The error that fails the team, if one of these waits must end. `lost` is what
    /// [`Detector::lost_ranks`] gave before the calls last looked for their data.
    pub(crate) fn verdict<'a>(
        &mut self,
        waits: impl Iterator<Item = Wait<'a>> + Clone,
        lost: &[usize],
        now: Instant,
    ) -> Option<Error> {
        let faults = lost.iter().copied().filter(|rank| self.losses[rank].reason.is_fault());
        let fault = self.likeliest(faults, now);
        let culprits = waits.clone().filter_map(|wait| self.culprit(wait, lost, fault, now));
        if let Some(rank) = self.likeliest(culprits, now) {
            return Some(self.explain(rank, now));
        }
        let wait = waits.filter(|wait| wait.is_due(now)).min_by_key(|wait| wait.since)?;
        match wait.on {
            Awaited::DeferredError(_, error) => Some(error.clone()),
            _ => self.timed_out(wait, now),
        }
    }

    /// The lost rank that ends this wait, if any does. `fault` is the likeliest that did not leave
    /// in good order.
    fn culprit(
        &self,
        wait: Wait,
        lost: &[usize],
        fault: Option<usize>,
        now: Instant,
    ) -> Option<usize> {
        // Even a short timeout reports a known fault, and not a rank that left because of it.
        let is_long = now - wait.since >= AFTER_FAULT_TIME.min(wait.timeout);
        let if_lost = |rank: usize| lost.binary_search(&rank).is_ok().then_some(rank);
        match wait.on {
            Awaited::Collective(sequence) | Awaited::DeferredError(sequence, _) => {
                let is_needed = |rank: &usize| !self.losses[rank].reason.has_finished(sequence);
                let fault = fault.filter(|_| is_long && self.uses_network);
                self.likeliest(lost.iter().copied().filter(is_needed).chain(fault), now)
            }
            Awaited::Vote(_) | Awaited::Callback(_) => self.likeliest(lost.iter().copied(), now),
            Awaited::Peer(None) if lost.len() + 1 < self.roster.size() => fault,
            Awaited::Peer(None) => self.likeliest(lost.iter().copied(), now),
            Awaited::Peer(Some(peer)) => {
                let may_leave_silently = self.is_remote(peer) && !self.subscribers.contains(&peer);
                if_lost(peer).or(fault.filter(|_| is_long && may_leave_silently))
            }
            Awaited::PeerFailure(peer) => if_lost(peer).filter(|peer| {
                self.losses[peer].reason.departure().is_some_and(|left| left.cause.is_some())
            }),
            Awaited::Device => None,
        }
    }

    /// The error of a send that `peer` declined at `since`, once that is certain. A fault that the
    /// peer has reported fails the team instead, since only a failed team passes its cause on.
    pub(crate) fn declined(
        &self,
        peer: usize,
        since: Instant,
        now: Instant,
    ) -> Result<Option<Error>> {
        match self.other_failure(peer, now) {
            Some(cause) => Err(blame::reported(&self.roster, peer, cause)),
            None => Ok((now - since >= DECLINE_DELAY).then(|| blame::declined(&self.roster, peer))),
        }
    }
}
