//! Point-to-point messages.
//!
//! A small message is written at once, within a credit that bounds what its receiver must hold.
//! Any other is offered by a header, and its data moves only when a receive has accepted it. So a
//! channel never holds a frame that its reader cannot take, and no message blocks another.

mod bulk;
mod channels;
pub(crate) mod device;
mod fast_path;
mod frame;
#[cfg(all(test, not(loom)))]
mod fuzz;
mod matching;
mod pair;
pub(crate) mod transfer;
mod unmatched;
mod zero_copy;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use self::channels::Channels;
use self::device::Devices;
use self::matching::Matching;
use self::pair::Pair;
use self::transfer::Transfer;
use crate::base::error::{Error, ErrorKind, Result};
use crate::fault::roster::CallName;
use crate::fault::timing::CHECK_INTERVAL;
use crate::progress::lane::{Driver, Pending, Progress, poll};
use crate::progress::sleep_word::SleepWord;
use crate::transport::LaneKind;
use crate::transport::shm::team::ShmTeam;
use crate::transport::team::TeamState;

pub(crate) struct Messages {
    state: Arc<TeamState>,
    /// `None` once the team has failed or closed.
    channels: Option<Channels>,
    /// Goes with the channels.
    devices: Option<Arc<Devices>>,
    /// Calls that were posted since the last poll.
    fresh: VecDeque<Transfer>,
    matching: Matching,
    /// No call times out before this. `None` if none ever does.
    first_deadline: Option<Instant>,
    /// When the detector last saw the calls, and how many were posted and ranks lost by then.
    checked: (Instant, (u64, usize)),
    pub(crate) posted: u64,
    pub(crate) last_call: Option<CallName>,
}

impl Messages {
    pub(crate) fn new(state: Arc<TeamState>, shm: Arc<ShmTeam>) -> Self {
        let (hosts, ucx) = (state.monitor.control.hosts.clone(), state.monitor.control.ucx.clone());
        Self {
            devices: Some(Arc::new(Devices::new(state.clone(), shm.clone()))),
            channels: Some(Channels::new(state.roster.rank, hosts, shm, ucx)),
            state,
            fresh: VecDeque::new(),
            matching: Matching::default(),
            first_deadline: None,
            checked: (Instant::now(), (0, 0)),
            posted: 0,
            last_call: None,
        }
    }

    /// `None` if a new call is sure to fail.
    pub(crate) fn devices(&self) -> Option<Arc<Devices>> {
        self.devices.clone().filter(|_| self.state.monitor.failure().is_none())
    }

    pub(crate) fn push(&mut self, mut transfer: Transfer) {
        self.posted += 1;
        let size = self.state.roster.size();
        if let Some(peer) = transfer.call.peer().filter(|&peer| peer >= size) {
            let message = format!("the peer is {peer}, but the ranks are 0 to {}.", size - 1);
            return transfer.fail(&self.state, &Error::new(ErrorKind::Invalid, message));
        }
        self.last_call = Some(transfer.call);
        self.state.stats.was_last_call_a_message.store(true, Relaxed);
        if self.channels.is_some() {
            let (control, peer) = (&self.state.monitor.control, transfer.call.peer());
            // Connects, so that this rank hears of it if the peer is lost.
            let ucx = peer.and_then(|peer| control.ucx_to(peer).inspect(|ucx| ucx.watch(peer)));
            let is_local = peer.map_or(control.hosts.count() == 1, |_| ucx.is_none());
            if is_local && transfer.device.is_none() {
                self.state.stats.shm_messages.count_alone(transfer.data.buffer().len());
            }
        }
        transfer.start_staging(&self.state);
        self.first_deadline = self.first_deadline.into_iter().chain(transfer.deadline()).min();
        self.fresh.push_back(transfer);
    }

    /// See [`Matching::stop_receiving`]. Messages that have already come are matched first.
    pub(crate) fn stop_receiving(&mut self) {
        let start = Instant::now();
        while poll(self) == Progress::Advanced && start.elapsed() < CHECK_INTERVAL {}
        self.matching.stop_receiving(&self.state);
        self.transfers().for_each(Transfer::start_timeout);
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.channels.as_ref().map_or(0, |channels| channels.rings.allocated())
    }

    fn shm(&self) -> Option<&ShmTeam> {
        self.channels.as_ref().map(|channels| channels.rings.shm())
    }

    fn transfers(&self) -> impl Iterator<Item = &Transfer> + Clone {
        self.fresh.iter().chain(self.matching.transfers())
    }

    /// Asks the detector about the blocked calls, at most once in [`CHECK_INTERVAL`]. True if it
    /// skipped the check although a call was posted, or a rank lost, since the last one.
    fn check_calls(&mut self, lost: &[usize]) -> Result<bool> {
        let (now, counts) = (Instant::now(), (self.posted, lost.len()));
        let is_due = !lost.is_empty() || self.first_deadline.is_some_and(|first| now >= first);
        if !is_due || now - self.checked.0 < CHECK_INTERVAL {
            return Ok(!lost.is_empty() && counts != self.checked.1);
        }
        self.checked = (now, counts);
        self.first_deadline = self.transfers().filter_map(Transfer::deadline).min();
        let has_senders = lost.len() + 1 < self.state.roster.size();
        let may_end = |transfer: &&Transfer| {
            !(has_senders && transfer.outlasts_losses()) || transfer.wait().is_due(now)
        };
        let waits = self.transfers().filter(may_end).map(Transfer::wait);
        self.state.monitor.check(waits, lost, now).map(|()| false)
    }
}

impl Driver for Messages {
    fn advance(&mut self) -> Result<Progress> {
        // With no call to serve, the network is left to the progress thread. And a new call goes out
        // before a system call is spent on looking for what has come.
        let drives_network = !self.is_idle() && self.fresh.is_empty();
        let Self { state, channels, devices, fresh, matching, .. } = self;
        let (channels, devices) = match (state.monitor.failure(), channels, devices) {
            (None, Some(channels), Some(devices)) => (channels, devices),
            (cause, ..) => return Err(cause.cloned().expect("only a failure takes the channels")),
        };
        while let Some(transfer) = fresh.pop_front() {
            match transfer.call {
                CallName::Send { peer, .. } => matching.pair(peer).unannounced.push_back(transfer),
                _ => matching.post_receive(transfer, state),
            }
        }

        let lost = state.monitor.lost_ranks();
        if drives_network || !lost.is_empty() {
            channels.drive_network();
        }
        let read =
            channels.read(|peer, frame, payload| matching.handle(peer, frame, payload, state));
        let mut advanced = read.map_err(|peer| {
            let message = format!("{} sent a corrupt frame.", state.roster.label(peer));
            Error::new(ErrorKind::System, message)
        })?;
        let mut waiting = Progress::Blocked;
        for (&peer, pair) in &mut matching.pairs {
            let is_lost = lost.binary_search(&peer).is_ok();
            if !pair.device.is_idle() {
                waiting = waiting.max(pair.device.advance(devices, (peer, is_lost), channels)?);
                advanced |= waiting == Progress::Advanced;
            }
            if is_lost {
                pair.replies.clear();
                pair.device.outbox.clear();
            } else {
                advanced |= pair.write(peer, channels, state)?;
            }
            advanced |= pair.advance_copy(peer, channels, state)?;
            advanced |= pair.advance_bulk(peer, state);
            pair.fail_declined(peer, state)?;
            advanced |= pair.end_delivered(channels.delivered(peer), state);
        }
        if advanced || self.is_idle() {
            return Ok(if advanced { Progress::Advanced } else { Progress::Idle });
        }
        // All that the lost ranks wrote has been read, so a call that still needs them never ends.
        let is_check_pending = self.check_calls(&lost)?;
        Ok(waiting.max(if is_check_pending { Progress::Polling } else { Progress::Blocked }))
    }

    fn is_idle(&self) -> bool {
        let Matching { receives, pairs, .. } = &self.matching;
        self.fresh.is_empty() && receives.0.is_empty() && pairs.values().all(Pair::is_idle)
    }

    /// An eager sender does not wait for its receive. A blocking `recv` is posted just like an
    /// `irecv`, and setting the doorbell for that moment would often wake the progress thread.
    fn can_defer(&self) -> bool {
        let Matching { receives, pairs, .. } = &self.matching;
        self.fresh.is_empty()
            && receives.0.len() <= 16
            && receives.0.values().all(|receive| receive.data.buffer().len() <= pair::EAGER_LIMIT)
            && pairs.values().all(|pair| !pair.has_transfers() && pair.replies.is_empty())
    }

    fn set_doorbell(&mut self, wanted: bool) {
        self.channels.iter_mut().for_each(|channels| channels.set_doorbell(wanted));
    }

    fn sleep_word(&self) -> Option<SleepWord> {
        self.shm().map(|shm| shm.sleep_word(LaneKind::Messages))
    }

    fn is_cpu_shared(&self) -> bool {
        self.shm().is_some_and(|shm| shm.is_cpu_shared(LaneKind::Messages))
    }

    fn fail(&mut self, cause: Error) {
        let cause = self.state.monitor.fail(cause);
        if self.transfers().any(|transfer| transfer.is_exported) {
            self.shm().inspect(|shm| shm.revoke_export());
        }
        (self.channels, self.devices) = (None, None);
        let matched = std::mem::take(&mut self.matching).into_transfers();
        self.fresh.drain(..).chain(matched).for_each(|t| t.fail(&self.state, cause));
    }

    fn pending(&self, count: usize) -> Vec<Pending> {
        let mut transfers = Vec::from_iter(self.transfers());
        transfers.sort_by_key(|each| (each.waited_since().is_none(), each.call.sequence()));
        transfers.truncate(count);
        transfers.sort_by_key(|transfer| transfer.call.sequence());
        transfers.iter().map(|transfer| transfer.pending(&self.state.roster)).collect()
    }
}
