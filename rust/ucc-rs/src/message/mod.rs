//! Point-to-point messages.
//!
//! A small message is written at once, within a credit that bounds what its receiver must hold.
//! Any other is offered by a header, and its data moves only when a receive has accepted it. So a
//! ring never holds a frame that its reader cannot take, and no message blocks another.

mod frame;
mod matching;
mod pair;
mod transfer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use frame::Frame;
use matching::Matching;
pub(crate) use transfer::Transfer;

use crate::context::Pending;
use crate::progress::{Driver, Progress};
use crate::shm::{Host, Rings};
use crate::team::{Awaited, Call, Health, Traffic};
use crate::{Error, ErrorKind};

/// How often a blocked lane goes through its calls to find one whose time is up.
const TIMEOUT_CHECK: Duration = Duration::from_millis(10);

/// One poll stops reading a ring after this many bytes, and counts a frame as at least 1 KiB.
const READ_BUDGET: usize = 64 << 10;

pub(crate) struct Messages {
    health: Arc<Health>,
    /// `None` once the team has failed or closed.
    rings: Option<Rings>,
    /// Calls whose memory is not ready, and those posted after them.
    unready: VecDeque<Transfer>,
    matching: Matching,
    timeouts_checked: Instant,
    pub(crate) posted: u64,
    pub(crate) last_call: Option<(Instant, Call)>,
    pub(crate) traffic: Traffic,
}

impl Messages {
    pub(crate) fn new(health: Arc<Health>, host: Arc<Host>) -> Self {
        Self {
            health,
            rings: Some(Rings::new(host)),
            unready: VecDeque::new(),
            matching: Matching::default(),
            timeouts_checked: Instant::now(),
            posted: 0,
            last_call: None,
            traffic: Traffic::default(),
        }
    }

    pub(crate) fn push(&mut self, transfer: Transfer) {
        self.posted += 1;
        let size = self.health.roster.size();
        if let Some(peer) = transfer.peer().filter(|&peer| peer >= size) {
            let message = format!("the peer is {peer}, but the ranks are 0 to {}.", size - 1);
            return transfer.fail(&self.health, &Error::new(ErrorKind::Invalid, message));
        }
        self.last_call = Some((transfer.since, transfer.call));
        self.traffic.count(transfer.data.len());
        self.unready.push_back(transfer);
    }

    /// See [`Matching::stop_receiving`]. Messages that have already come are matched first.
    pub(crate) fn stop_receiving(&mut self) {
        let start = Instant::now();
        while self.poll() == Progress::Advanced && start.elapsed() < TIMEOUT_CHECK {}
        self.matching.stop_receiving(&self.health);
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.rings.as_ref().map_or(0, Rings::allocated)
    }

    fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.unready.iter().chain(self.matching.transfers())
    }

    fn advance(&mut self) -> Result<Progress, Error> {
        let Self { health, rings, unready, matching, .. } = self;
        let rings = match (health.failure(), rings) {
            (None, Some(rings)) => rings,
            (cause, _) => return Err(cause.cloned().expect("only a failure takes the rings")),
        };
        while unready.front_mut().is_some_and(|transfer| transfer.owner.is_ready()) {
            let Some(transfer) = unready.pop_front() else { break };
            match transfer.call {
                Call::Send { peer, .. } => matching.pair(peer).unannounced.push_back(transfer),
                _ => matching.post_receive(transfer, health),
            }
        }

        let absentees = health.absentees();
        let mut advanced = false;
        for peer in 0..health.roster.size() {
            let mut spent = 0;
            while spent < READ_BUDGET
                && let Some(handled) = rings.read(peer, |header, payload| {
                    spent += payload.len().max(1 << 10);
                    matching.handle(peer, Frame::from_bytes(header)?, payload, health)
                })
            {
                handled.ok_or_else(|| {
                    let who = health.roster.label(peer);
                    Error::new(ErrorKind::System, format!("{who} sent a corrupt frame."))
                })?;
                advanced = true;
            }
        }
        for (&peer, pair) in &mut matching.pairs {
            if absentees.iter().any(|absentee| absentee.rank == peer) {
                pair.replies.clear();
            } else {
                advanced |= pair.write(peer, rings, health)?;
            }
        }
        if advanced {
            return Ok(Progress::Advanced);
        }

        // Everything that the absent ranks wrote has been read, so what needs them now never ends.
        let all_gone = absentees.len() + 1 == health.roster.size();
        for absentee in &absentees {
            let is_needed = |receive: &Transfer| match receive.peer() {
                Some(peer) => peer == absentee.rank,
                None => all_gone || !absentee.is_blameless(),
            };
            if matching.pairs.get(&absentee.rank).is_some_and(|pair| pair.has_transfers())
                || matching.receives.iter().any(is_needed)
            {
                return Err(health.explain(absentee));
            }
        }
        if self.is_idle() {
            return Ok(Progress::Idle);
        }
        self.check_timeouts()?;
        Ok(if self.unready.is_empty() { Progress::Blocked } else { Progress::Polling })
    }

    fn check_timeouts(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        if now - self.timeouts_checked < TIMEOUT_CHECK {
            return Ok(());
        }
        self.timeouts_checked = now;
        let overdue = self.transfers().filter(|transfer| now - transfer.since >= transfer.timeout);
        let cause = overdue
            .min_by_key(|transfer| transfer.since)
            .and_then(|late| self.health.timed_out(late.timeout, Awaited::Message(late.peer())));
        cause.map_or(Ok(()), Err)
    }
}

impl Driver for Messages {
    fn poll(&mut self) -> Progress {
        self.advance().unwrap_or_else(|cause| {
            self.fail(cause);
            Progress::Idle
        })
    }

    fn is_idle(&self) -> bool {
        self.transfers().next().is_none()
            && self.matching.pairs.values().all(|pair| pair.replies.is_empty())
    }

    fn set_bell(&mut self, wanted: bool) {
        self.rings.iter().for_each(|rings| rings.set_bell(wanted));
    }

    fn fail(&mut self, cause: Error) {
        let cause = self.health.fail(cause);
        self.rings = None;
        let matched = std::mem::take(&mut self.matching).into_transfers();
        self.unready.drain(..).chain(matched).for_each(|t| t.fail(&self.health, cause));
    }

    fn pending(&self) -> Vec<Pending> {
        let roster = &self.health.roster;
        let mut transfers = Vec::from_iter(self.transfers());
        transfers.sort_by_key(|transfer| std::cmp::Reverse(transfer.sequence()));
        let pending = |transfer: &Transfer| Pending {
            call: roster.place(transfer.call),
            peer: transfer.peer().map(|peer| roster.global(peer)),
        };
        transfers.into_iter().map(pending).collect()
    }
}
