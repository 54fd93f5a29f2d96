//! Whether a team can go on, and how a rank leaves it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::absence::TROUBLE_MEMORY;
use super::blame::{self, Awaited};
use super::contacts::Contacts;
use super::roster::{Call, Roster};
use crate::base::counter::TrafficCounter;
use crate::base::error::{Error, ErrorKind};
use crate::context::Context;
use crate::context::mailbox::{Mail, Mailbox};
use crate::context::message::{Departure, Notice, Status};
use crate::progress::offload::Offload;
use crate::transport::cuda::report::Devices;

/// How long members get to answer a roll call. Their progress threads answer, so a rank that is
/// merely busy is in time.
const ROLL_CALL_TIME: Duration = Duration::from_millis(500);

/// A roll call connects to every member. So only this many hosts start one when their time is up,
/// and the others first give those the time to announce what they found.
const FIRST_CALLERS: usize = 4;

/// How long a closing rank waits to hear that other hosts have all that it sent.
const FAREWELL_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Health {
    pub(crate) roster: Roster,
    pub(crate) contacts: Contacts,
    pub(crate) devices: Devices,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) context: Weak<Context>,
    pub(super) offload: Arc<Offload>,
    failure: OnceLock<Error>,
    departure: OnceLock<(Instant, Notice)>,
    /// The last failure of another team of this process.
    trouble: Mutex<Option<(Instant, Error)>>,
    /// How many collectives this rank has completed.
    pub(super) finished: AtomicU64,
    /// The last collective that every member is known to have entered.
    pub(super) last_agreed: Mutex<Option<Call>>,
    was_message: AtomicBool,
    roll_called: Mutex<Option<Instant>>,
    /// Counts the collectives that ran on shared tensors, with no staging copy.
    pub(super) zero_copy_traffic: TrafficCounter,
}

impl Health {
    pub(super) fn new(
        roster: Roster,
        contacts: Contacts,
        mailbox: Arc<Mailbox>,
        context: Weak<Context>,
    ) -> Self {
        Self {
            roster,
            contacts,
            devices: Devices::default(),
            mailbox,
            context,
            offload: Arc::default(),
            failure: OnceLock::new(),
            departure: OnceLock::new(),
            trouble: Mutex::new(None),
            finished: AtomicU64::new(0),
            last_agreed: Mutex::new(None),
            was_message: AtomicBool::new(false),
            roll_called: Mutex::new(None),
            zero_copy_traffic: TrafficCounter::default(),
        }
    }

    /// Why the team cannot go on, if it cannot.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Whether the team has not failed, and no member is known to have gone.
    pub(crate) fn is_calm(&self) -> bool {
        self.failure().is_none() && !self.mailbox.is_alarmed()
    }

    /// Runs a call's long work under no lock, and then has its lane polled.
    pub(crate) fn offload(&self, job: impl FnOnce() + Send + 'static) {
        let context = self.context.clone();
        self.offload.submit(move || {
            job();
            context.upgrade().inspect(|context| context.reactor.wake());
        });
    }

    /// Notes which lane has the latest call, for the answer to a roll call.
    pub(crate) fn note_call(&self, is_message: bool) {
        self.was_message.store(is_message, Relaxed);
    }

    pub(super) fn was_last_call_a_message(&self) -> bool {
        self.was_message.load(Relaxed)
    }

    /// Fails the team, unless an earlier cause has. Returns the first cause.
    pub(crate) fn fail(&self, cause: Error) -> &Error {
        if self.failure.set(cause.clone()).is_ok() {
            log::info!("group {:?} has failed: {cause}", self.roster.name.lock());
            self.leave(Some(cause.clone()));
            if let Some(context) = self.context.upgrade() {
                if cause.kind() != ErrorKind::Closed {
                    context.teams.all().iter().for_each(|team| team.warn(&cause));
                }
                // The other lane's calls must end too.
                context.reactor.wake();
            }
        }
        self.failure.get_or_init(|| cause)
    }

    /// Leaves the team with no fault. Returns what its remaining calls end with.
    pub(super) fn close(&self) -> &Error {
        if self.failure().is_none() && !self.devices.is_flushed() {
            self.fail(blame::left_early(&self.roster));
        }
        self.leave(None);
        self.failure.get_or_init(|| Error::new(ErrorKind::Closed, "the group was destroyed."))
    }

    fn leave(&self, cause: Option<Error>) {
        let is_formed = self.last_agreed.lock().is_some();
        let is_formed = is_formed || self.mailbox.open().shows_a_formed_member();
        let finished = self.finished.load(Relaxed);
        let notice = Notice::Left(Departure { is_formed, finished, cause });
        if self.departure.set((Instant::now(), notice.clone())).is_ok() {
            self.announce(&notice);
        }
    }

    /// Whether some member was known to have finished forming when this rank left.
    pub(super) fn left_a_formed_team(&self) -> bool {
        matches!(self.departure.get(), Some((_, Notice::Left(Departure { is_formed: true, .. }))))
    }

    /// Tells the members that another team of this process has failed.
    pub(super) fn warn(&self, cause: &Error) {
        if self.failure().is_none() {
            *self.trouble.lock() = Some((Instant::now(), cause.clone()));
            self.announce(&Notice::Troubled(cause.clone()));
        }
    }

    /// The ranks of other hosts that would notice this process's end.
    fn acquaintances(&self, mail: &Mail) -> Vec<usize> {
        let knows = |&rank: &usize| {
            let ucx = self.contacts.ucx_to(rank);
            ucx.is_some_and(|ucx| ucx.endpoint(rank).is_some() || mail.watchers.contains(&rank))
        };
        (0..self.roster.size()).filter(knows).collect()
    }

    /// Tells all that would notice this process's end.
    fn announce(&self, notice: &Notice) {
        let neighbours = self.contacts.hosts.local_ranks(self.roster.rank).iter().copied();
        let acquaintances = self.acquaintances(&self.mailbox.open());
        neighbours.chain(acquaintances).for_each(|rank| self.contacts.tell(rank, notice));
    }

    /// Answers a notice from another host.
    pub(super) fn acknowledge(&self, from: usize, notice: &Notice) {
        match (notice, self.departure.get()) {
            (Notice::Watching, left) => {
                // Watching back shows the other rank that this one is still there to be watched.
                self.contacts.ucx_to(from).inspect(|ucx| ucx.watch(from));
                let trouble = self.trouble.lock().clone();
                if let Some((_, cause)) = trouble.filter(|(at, _)| at.elapsed() < TROUBLE_MEMORY) {
                    self.contacts.tell(from, &Notice::Troubled(cause));
                }
                left.inspect(|(_, left)| self.contacts.tell(from, left));
            }
            (Notice::Left(_), None) if self.contacts.ucx_to(from).is_some() => {
                self.contacts.tell(from, &Notice::Farewell);
            }
            _ => {}
        }
    }

    /// Waits until the other hosts have heard that this rank left, and so have all it sent before.
    /// Closing a connection any earlier could discard a completed send.
    pub(super) fn await_farewells(&self) {
        let Some((start, _)) = self.departure.get() else { return };
        let mut mail = self.mailbox.open();
        let is_owed = |mail: &Mail, rank: usize| {
            let is_lost =
                self.contacts.ucx_to(rank).and_then(|ucx| ucx.endpoint(rank)?.lost()).is_some();
            !(is_lost || mail.farewells.contains(&rank) || mail.departures.contains_key(&rank))
        };
        while self.acquaintances(&mail).into_iter().any(|rank| is_owed(&mail, rank)) {
            let Some(limit) = FAREWELL_TIME.checked_sub(start.elapsed()) else { return };
            self.mailbox.wait(&mut mail, limit);
        }
    }

    /// For a call that is `overdue` past its `limit`: asks the members where they stand, and gives
    /// the error once they have answered or had their chance.
    pub(crate) fn timed_out(
        &self,
        limit: Duration,
        overdue: Duration,
        awaited: Awaited,
    ) -> Option<Error> {
        if self.contacts.hosts.host_of(self.roster.rank) >= FIRST_CALLERS
            && overdue < 4 * ROLL_CALL_TIME
        {
            return None;
        }
        let mut roll_called = self.roll_called.lock();
        let Some(since) = roll_called.filter(|since| since.elapsed() < 4 * ROLL_CALL_TIME) else {
            self.mailbox.open().statuses.clear();
            (0..self.roster.size()).for_each(|rank| self.contacts.tell(rank, &Notice::RollCall));
            *roll_called = Some(Instant::now());
            return None;
        };
        let mail = self.mailbox.open();
        let mut answers = mail.statuses.clone();
        // A member that left after finishing this call is neither silent nor missing.
        for (&rank, departure) in &mail.departures {
            let (posted, last_call) =
                (departure.finished, Some("its last call before it left".to_owned()));
            answers.entry(rank).or_insert(Status { posted, last_call, waiting_in: None });
        }
        if answers.len() + 1 < self.roster.size() && since.elapsed() < ROLL_CALL_TIME {
            return None;
        }
        let missing = blame::missing(&self.roster, awaited, &answers);
        let is_silent = |rank: &usize| !answers.contains_key(rank);
        let report = missing.iter().find_map(|&rank| Some((rank, mail.recent_trouble(rank)?)));
        let report = report.filter(|_| !missing.iter().any(is_silent));
        // A rank that waits on another group is probably about to time out there, and say for whom.
        let is_waiting = |rank| answers.get(rank).is_some_and(|status| status.waiting_in.is_some());
        if !missing.is_empty()
            && missing.iter().all(is_waiting)
            && report.is_none()
            && since.elapsed() < 3 * ROLL_CALL_TIME
        {
            return None;
        }
        let last_seen = self.last_agreed.lock().map(|call| self.roster.short(call));
        Some(blame::timeout(&self.roster, limit, awaited, &missing, &answers, last_seen, report))
    }
}
