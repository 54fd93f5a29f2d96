//! Point-to-point messages.
//!
//! A small message is written at once, within a credit that bounds what its receiver must hold.
//! Any other is offered by a header, and its data moves only when a receive has accepted it. So a
//! channel never holds a frame that its reader cannot take, and no message blocks another.

mod channels;
mod device;
mod fast_path;
mod frame;
#[cfg(all(test, not(loom)))]
mod fuzz;
mod matching;
mod pair;
pub(crate) mod transfer;
mod unmatched;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::channels::Channels;
use self::device::DeviceStaging;
use self::matching::Matching;
use self::pair::Pair;
use self::transfer::Transfer;
use crate::base::counter::TrafficCounter;
use crate::base::error::{Error, ErrorKind};
use crate::context::message::Absentee;
use crate::progress::lane::{Driver, PendingCall, Progress};
use crate::team::absence::STRANDED_TIME;
use crate::team::blame::Awaited;
use crate::team::health::Health;
use crate::team::roster::Call;
use crate::transport::shm::team::ShmTeam;

/// How often a blocked lane goes through its calls, while the time of one is up or a rank has failed.
const TIMEOUT_CHECK: Duration = Duration::from_millis(10);

pub(crate) struct Messages {
    health: Arc<Health>,
    /// `None` once the team has failed or closed.
    channels: Option<Channels>,
    /// Goes with the channels.
    device_staging: Option<DeviceStaging>,
    /// Calls that were posted since the last poll.
    fresh: VecDeque<Transfer>,
    matching: Matching,
    /// No call times out before this. `None` if none ever does.
    first_deadline: Option<Instant>,
    calls_checked: Instant,
    pub(crate) posted: u64,
    pub(crate) last_call: Option<Call>,
    shm_traffic: Arc<TrafficCounter>,
}

impl Messages {
    pub(crate) fn new(
        health: Arc<Health>,
        shm: Arc<ShmTeam>,
        shm_traffic: Arc<TrafficCounter>,
    ) -> Self {
        let (hosts, ucx) = (health.contacts.hosts.clone(), health.contacts.ucx.clone());
        Self {
            device_staging: Some(DeviceStaging::new(health.clone(), shm.clone())),
            channels: Some(Channels::new(health.roster.rank, hosts, shm, ucx)),
            health,
            fresh: VecDeque::new(),
            matching: Matching::default(),
            first_deadline: None,
            calls_checked: Instant::now(),
            posted: 0,
            last_call: None,
            shm_traffic,
        }
    }

    pub(crate) fn push(&mut self, mut transfer: Transfer) {
        self.posted += 1;
        let size = self.health.roster.size();
        if let Some(peer) = transfer.peer().filter(|&peer| peer >= size) {
            let message = format!("the peer is {peer}, but the ranks are 0 to {}.", size - 1);
            return transfer.fail(&self.health, &Error::new(ErrorKind::Invalid, message));
        }
        self.last_call = Some(transfer.call);
        self.health.note_call(true);
        if let Some(channels) = &self.channels {
            transfer.peer().inspect(|&peer| channels.watch(peer));
            if let (Some(device), Some(device_staging)) =
                (&mut transfer.device, &mut self.device_staging)
            {
                device_staging.admit(device);
            } else if transfer
                .peer()
                .map_or(self.health.contacts.hosts.count() == 1, |peer| channels.is_local(peer))
            {
                self.shm_traffic.count(transfer.data.buffer().len());
            }
        }
        transfer.start_staging(&self.health);
        self.first_deadline = self.first_deadline.into_iter().chain(transfer.deadline()).min();
        self.fresh.push_back(transfer);
    }

    /// See [`Matching::stop_receiving`]. Messages that have already come are matched first.
    pub(crate) fn stop_receiving(&mut self) {
        let start = Instant::now();
        while self.poll() == Progress::Advanced && start.elapsed() < TIMEOUT_CHECK {}
        self.matching.stop_receiving(&self.health);
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.channels.as_ref().map_or(0, |channels| channels.rings.allocated())
    }

    fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.fresh.iter().chain(self.matching.transfers())
    }

    fn advance(&mut self) -> Result<Progress, Error> {
        // With no call to serve, the network is left to the progress thread.
        let was_idle = self.is_idle();
        let Self { health, channels, device_staging, fresh, matching, .. } = self;
        let (channels, device_staging) = match (health.failure(), channels, device_staging) {
            (None, Some(channels), Some(device_staging)) => (channels, device_staging),
            (cause, ..) => return Err(cause.cloned().expect("only a failure takes the channels")),
        };
        while let Some(transfer) = fresh.pop_front() {
            match transfer.call {
                Call::Send { peer, .. } => matching.pair(peer).unannounced.push_back(transfer),
                _ => matching.post_receive(transfer, health),
            }
        }

        let absentees = health.absentees();
        if !was_idle {
            channels.drive_network();
        }
        let read =
            channels.read(|peer, frame, payload| matching.handle(peer, frame, payload, health));
        let mut advanced = read.map_err(|peer| {
            Error::new(
                ErrorKind::System,
                format!("{} sent a corrupt frame.", health.roster.label(peer)),
            )
        })?;
        // A device rings no doorbell.
        let mut awaits_device = !matching.uploads.is_empty();
        if awaits_device {
            advanced |= device_staging.upload_next(&mut matching.uploads)?;
        }
        for (&peer, pair) in &mut matching.pairs {
            if pair.is_next_on_device() {
                awaits_device = true;
                advanced |= device_staging.serve(peer, pair, channels)?;
            }
            if absentees.iter().any(|absentee| absentee.rank == peer) {
                pair.replies.clear();
            } else {
                advanced |= pair.write(peer, channels, health)?;
            }
            pair.fail_declined(peer, health);
            advanced |= pair.settle(channels.delivered(peer), health);
        }
        if advanced {
            return Ok(Progress::Advanced);
        }

        // Everything that the absent ranks wrote has been read, so what needs them now never ends.
        let all_gone = absentees.len() + 1 == health.roster.size();
        for absentee in &absentees {
            if matching.pairs.get(&absentee.rank).is_some_and(|pair| pair.has_transfers())
                || matching.receives.has_from(Some(absentee.rank))
                || (all_gone || !absentee.is_blameless()) && matching.receives.has_from(None)
            {
                return Err(health.explain(absentee));
            }
        }
        if self.is_idle() {
            return Ok(Progress::Idle);
        }
        self.check_calls(absentees.first().filter(|absentee| !absentee.is_blameless()))?;
        Ok(if awaits_device { Progress::Polling } else { Progress::Blocked })
    }

    fn is_stranded(&self, transfer: &Transfer) -> bool {
        transfer.since.elapsed() >= STRANDED_TIME
            && transfer.peer().is_some_and(|peer| !self.health.is_in_touch(peer))
    }

    /// Looks for a call that has timed out, or that `fault` has stranded.
    fn check_calls(&mut self, fault: Option<&Absentee>) -> Result<(), Error> {
        let now = Instant::now();
        let is_due = fault.is_some() || self.first_deadline.is_some_and(|deadline| now >= deadline);
        if !is_due || now - self.calls_checked < TIMEOUT_CHECK {
            return Ok(());
        }
        self.calls_checked = now;
        if let Some(fault) = fault
            && self.transfers().any(|transfer| self.is_stranded(transfer))
        {
            return Err(self.health.explain(fault));
        }
        self.first_deadline = self.transfers().filter_map(Transfer::deadline).min();
        let overdue = self.transfers().filter(|t| !t.is_staging() && now - t.since >= t.timeout);
        let cause = overdue.min_by_key(|transfer| transfer.since).and_then(|late| {
            self.health.timed_out(
                late.timeout,
                now - late.since - late.timeout,
                Awaited::Message(late.peer()),
            )
        });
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
        let Matching { receives, pairs, .. } = &self.matching;
        self.fresh.is_empty() && receives.is_empty() && pairs.values().all(Pair::is_idle)
    }

    /// An eager sender does not wait for its receive. A blocking `recv` is posted just like an
    /// `irecv`, and setting the doorbell for that moment would often wake the progress thread.
    fn can_defer(&self) -> bool {
        let Matching { receives, pairs, .. } = &self.matching;
        self.fresh.is_empty()
            && self.matching.uploads.is_empty()
            && receives.len() <= 16
            && receives.iter().all(|receive| receive.data.buffer().len() <= pair::EAGER_LIMIT)
            && pairs.values().all(|pair| !pair.has_transfers() && pair.replies.is_empty())
    }

    fn set_doorbell(&mut self, wanted: bool) {
        self.channels.iter_mut().for_each(|channels| channels.set_doorbell(wanted));
    }

    fn fail(&mut self, cause: Error) {
        let cause = self.health.fail(cause);
        (self.channels, self.device_staging) = (None, None);
        let matched = std::mem::take(&mut self.matching).into_transfers();
        self.fresh.drain(..).chain(matched).for_each(|t| t.fail(&self.health, cause));
    }

    fn pending(&self) -> Vec<PendingCall> {
        let mut transfers = Vec::from_iter(self.transfers());
        transfers.sort_by_key(|transfer| transfer.sequence());
        transfers.into_iter().map(|transfer| transfer.pending(&self.health)).collect()
    }

    fn oldest(&self) -> Option<PendingCall> {
        let oldest = self.transfers().min_by_key(|transfer| transfer.sequence());
        oldest.map(|transfer| transfer.pending(&self.health))
    }
}
