//! Connects a team's failure detector to its control channel and the clock, and keeps its failure.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::control::{ControlChannel, Delivery, TeamMessage};
use super::ucx::endpoint::Shortage;
use super::ucx::{descriptors, locked_memory};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::interpreter::note_hang;
use crate::fault::detector::{Detector, FaultEvent};
use crate::fault::roster::{CallName, Roster};
use crate::fault::verdict::Wait;

type FailureHook = Box<dyn Fn(&Error) + Send + Sync>;

pub(crate) struct Monitor {
    pub(crate) control: ControlChannel,
    pub(super) roster: Arc<Roster>,
    /// It is locked after a lane, and before the sockets and the network.
    detector: Mutex<Detector>,
    changed: Condvar,
    /// Set once any member may be lost, so that a healthy team reads one word and takes no lock.
    has_suspects: AtomicBool,
    /// One more than the number of the last collective that has succeeded.
    completed: AtomicU64,
    failure: OnceLock<Error>,
    on_failure: FailureHook,
}

impl Monitor {
    pub(crate) fn new(roster: Arc<Roster>, control: ControlChannel, hook: FailureHook) -> Self {
        let detector = Detector::new(roster.clone(), control.hosts.clone(), control.ucx.is_some());
        let (detector, (changed, has_suspects, completed, failure)) =
            (detector.into(), Default::default());
        Self {
            control,
            roster,
            detector,
            changed,
            has_suspects,
            completed,
            failure,
            on_failure: hook,
        }
    }

    /// Lets the detector act at the present time, and sends its messages.
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Detector, Instant) -> T) -> T {
        let (mut detector, now) = (self.detector.lock(), Instant::now());
        self.update_completed(&mut detector);
        for rank in self.control.ucx.iter().flat_map(|ucx| ucx.take_new_connections()) {
            detector.handle(FaultEvent::Connected(rank), now);
        }
        let result = action(&mut detector, now);
        // Pairs with the load in `has_suspects`.
        self.has_suspects.store(!detector.is_healthy(), Ordering::Release);
        for (rank, message) in detector.take_messages() {
            self.control.send(rank, &TeamMessage::Fault(message));
        }
        self.changed.notify_all();
        result
    }

    pub(crate) fn handle(&self, event: FaultEvent) {
        self.with(|detector, now| detector.handle(event, now));
    }

    /// Passes on what concerns the detector, and drops the rest.
    pub(crate) fn receive(&self, delivery: Delivery) {
        let mut ranks = 0..self.roster.size();
        match delivery {
            Delivery::Message(from, TeamMessage::Fault(message)) => {
                self.handle(FaultEvent::Received(from, message));
            }
            Delivery::Disconnected(process) => {
                let rank = ranks.find(|&rank| self.control.members[rank].0 == process);
                rank.inspect(|&rank| self.handle(FaultEvent::SocketClosed(rank)));
            }
            Delivery::EndpointLost => ranks.for_each(|rank| self.check_endpoint(rank)),
            _ => {}
        }
    }

    fn check_endpoint(&self, rank: usize) {
        let Some(endpoint) = self.control.ucx_to(rank).and_then(|ucx| ucx.endpoint(rank)) else {
            return;
        };
        let Some(reason) = endpoint.lost() else { return };
        // The peer is not to blame if this process has run into a limit.
        if let Some(shortage) = endpoint.shortage() {
            let (action, size) = (format!("reach {}", self.roster.label(rank)), self.roster.size());
            let error = match shortage {
                Shortage::Descriptors(errno) => {
                    let (error, enough) =
                        (Error::os(&action, errno), descriptors::enough_for(size));
                    let advice = format!("The connections of {size} ranks fit in {enough}.");
                    Error::new(ErrorKind::System, format!("{error} {advice}"))
                }
                Shortage::LockedMemory => {
                    Error::new(ErrorKind::System, format!("cannot {action} (UCX: {reason})."))
                        .with_locked_memory_limit()
                }
            };
            self.fail(self.roster.own_error(error));
        }
        self.handle(FaultEvent::ConnectionLost(rank, reason.clone()));
    }

    pub(crate) fn has_suspects(&self) -> bool {
        self.has_suspects.load(Ordering::Acquire)
    }

    /// Whether the team has not failed, and no member may be lost.
    pub(crate) fn is_healthy(&self) -> bool {
        self.failure().is_none() && !self.has_suspects()
    }

    /// See [`Detector::lost_ranks`].
    #[inline]
    pub(crate) fn lost_ranks(&self) -> Vec<usize> {
        if self.has_suspects() { self.with(|d, now| d.lost_ranks(now)) } else { Vec::new() }
    }

    /// See [`Detector::verdict`]. It takes no lock until a rank is lost or a wait is due at `now`.
    pub(crate) fn check<'a>(
        &self,
        waits: impl IntoIterator<Item = Wait<'a>, IntoIter: Clone>,
        lost: &[usize],
        now: Instant,
    ) -> Result<()> {
        let waits = waits.into_iter();
        if waits.clone().any(|wait| wait.is_due(now)) {
            note_hang();
        } else if lost.is_empty() {
            return Ok(());
        }
        match self.with(|detector, now| detector.verdict(waits, lost, now)) {
            Some(error)
                if error.kind() == ErrorKind::Timeout && locked_memory::is_nearly_used_up() =>
            {
                let own = self.roster.label(self.roster.rank);
                let message = format!("{error} UCX may be waiting for locked memory on {own}.");
                Err(Error::new(ErrorKind::Timeout, message).with_locked_memory_limit())
            }
            verdict => verdict.map_or(Ok(()), Err),
        }
    }

    /// Names the collective that [`Self::record_completed`] will be called for next.
    pub(crate) fn record_started(&self, collective: CallName) {
        let mut detector = self.detector.lock();
        self.update_completed(&mut detector);
        detector.last_started = Some(collective);
    }

    /// It takes no lock, as it adds to the time of every short call.
    pub(crate) fn record_completed(&self, sequence: u64) {
        self.completed.store(sequence + 1, Ordering::Relaxed);
    }

    fn update_completed(&self, detector: &mut Detector) {
        let completed = self.completed.load(Ordering::Relaxed);
        let last = detector.last_started.filter(|call| call.sequence() + 1 == completed);
        detector.last_completed = last.or(detector.last_completed);
    }

    /// Why the team cannot go on, if it cannot.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Fails the team, unless an earlier cause has. Returns the first cause.
    pub(crate) fn fail(&self, cause: Error) -> &Error {
        if self.failure.set(cause.clone()).is_ok() {
            log::info!("group {:?} has failed: {cause}", self.roster.name.lock());
            self.with(|detector, now| detector.leave(Some(cause.clone()), now));
            (self.on_failure)(&cause);
        }
        self.failure.get_or_init(|| cause)
    }

    /// Leaves the team with no fault. Returns what its remaining calls end with.
    pub(crate) fn close(&self) -> &Error {
        self.with(|detector, now| detector.leave(None, now));
        self.failure.get_or_init(|| Error::new(ErrorKind::Closed, "the group was destroyed."))
    }

    /// See [`Detector::time_to_linger`].
    pub(crate) fn linger(&self) {
        let mut detector = self.detector.lock();
        self.update_completed(&mut detector);
        while let Some(limit) = detector.time_to_linger(Instant::now()) {
            self.changed.wait_for(&mut detector, limit);
        }
    }
}
