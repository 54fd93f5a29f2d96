//! Whether a team can go on: who has gone, who answers, and the first cause of a failure.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::blame::{self, Awaited};
use super::roster::{Call, Roster};
use crate::context::{Departure, Hub, Mail, Mailbox, Notice, Packet, Peer, Port, Status};
use crate::{Error, ErrorKind};

/// How long members get to answer a roll call. Their background threads answer, so a rank that is
/// merely busy is in time.
const ROLL_CALL_TIME: Duration = Duration::from_millis(500);

/// For so long, a failure that a rank reported elsewhere explains its going.
const TROUBLE_MEMORY: Duration = Duration::from_secs(60);

/// How a member's team is reached.
pub(super) struct Contact {
    pub(super) port: Port,
    /// `None` for this rank itself.
    pub(super) peer: Option<Arc<Peer>>,
}

pub(crate) struct Health {
    pub(crate) roster: Roster,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) contacts: Vec<Contact>,
    hub: Weak<Hub>,
    failure: OnceLock<Error>,
    has_left: AtomicBool,
    /// How many collectives this rank has completed.
    pub(super) finished: AtomicU64,
    /// The last collective that every member is known to have entered.
    pub(super) last_agreed: Mutex<Option<Call>>,
    roll_called: Mutex<Option<Instant>>,
}

impl Health {
    pub(super) fn new(
        roster: Roster,
        contacts: Vec<Contact>,
        mailbox: Arc<Mailbox>,
        hub: Weak<Hub>,
    ) -> Self {
        Self {
            roster,
            mailbox,
            contacts,
            hub,
            failure: OnceLock::new(),
            has_left: AtomicBool::new(false),
            finished: AtomicU64::new(0),
            last_agreed: Mutex::new(None),
            roll_called: Mutex::new(None),
        }
    }

    /// Why the team cannot go on, if it cannot.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Fails the team, unless an earlier cause has. Returns the first cause.
    pub(crate) fn fail(&self, cause: Error) -> &Error {
        if self.failure.set(cause.clone()).is_ok() {
            log::info!("group {:?} has failed: {cause}", self.roster.name.lock());
            self.leave(Some(cause.clone()));
            if let Some(hub) = self.hub.upgrade() {
                if cause.kind() != ErrorKind::Closed {
                    hub.clients().iter().for_each(|client| client.warn(&cause));
                }
                // The other lane's calls must end too.
                hub.kick();
            }
        }
        self.failure.get_or_init(|| cause)
    }

    /// Leaves the team with no fault. Returns what its remaining calls end with.
    pub(super) fn close(&self) -> &Error {
        self.leave(None);
        self.failure.get_or_init(|| Error::new(ErrorKind::Closed, "the group was destroyed."))
    }

    fn leave(&self, cause: Option<Error>) {
        if !self.has_left.swap(true, Relaxed) {
            self.tell_all(&Notice::Left(Departure {
                finished: self.finished.load(Relaxed),
                cause,
            }));
        }
    }

    pub(super) fn packet_for(&self, rank: usize, notice: Notice) -> Packet {
        Packet::Team { port: self.contacts[rank].port, from: self.roster.rank, notice }
    }

    pub(super) fn tell(&self, rank: usize, notice: Notice) {
        if let Some(peer) = &self.contacts[rank].peer {
            peer.send(&self.packet_for(rank, notice));
        }
    }

    pub(super) fn tell_all(&self, notice: &Notice) {
        (0..self.roster.size()).for_each(|rank| self.tell(rank, notice.clone()));
    }

    /// The members that have gone, those that went with a fault first.
    ///
    /// All that they wrote is visible once this returns. So a call asks first, then reads, and
    /// blames a member only if it is still blocked.
    pub(crate) fn absentees(&self) -> Vec<Absentee> {
        if !self.mailbox.is_alarmed() {
            return Vec::new();
        }
        self.absentees_in(&self.mailbox.open())
    }

    pub(super) fn absentees_in(&self, mail: &Mail) -> Vec<Absentee> {
        let mut absentees =
            Vec::from_iter(self.contacts.iter().enumerate().filter_map(|(rank, contact)| {
                match mail.departures.get(&rank) {
                    Some(departure) => Some(Absentee { rank, departure: Some(departure.clone()) }),
                    None if contact.peer.as_ref()?.is_gone() => {
                        Some(Absentee { rank, departure: None })
                    }
                    None => None,
                }
            }));
        absentees.sort_by_key(|absentee| {
            (absentee.is_blameless(), mail.troubles.contains_key(&absentee.rank))
        });
        absentees
    }

    /// The first cause behind a member's going.
    pub(crate) fn explain(&self, absentee: &Absentee) -> Error {
        let Absentee { rank, departure } = absentee;
        if let Some(Departure { cause: Some(cause), .. }) = departure {
            return cause.clone();
        }
        let trouble = self.mailbox.open().troubles.get(rank).cloned();
        match (trouble.filter(|(at, _)| at.elapsed() < TROUBLE_MEMORY), departure) {
            (Some((_, cause)), _) => {
                let witness = self.roster.label(*rank);
                Error::new(cause.kind(), format!("{cause} (Reported by {witness} before it left.)"))
            }
            (None, Some(_)) => blame::left(&self.roster, *rank),
            (None, None) => blame::died(&self.roster, *rank),
        }
    }

    /// For a call whose time is up: asks the members where they stand, and gives the error once
    /// they have answered or had their chance.
    pub(crate) fn timed_out(&self, limit: Duration, awaited: Awaited) -> Option<Error> {
        let mut roll_called = self.roll_called.lock();
        let Some(since) = roll_called.filter(|since| since.elapsed() < 4 * ROLL_CALL_TIME) else {
            self.mailbox.open().statuses.clear();
            self.tell_all(&Notice::RollCall);
            *roll_called = Some(Instant::now());
            return None;
        };
        let mail = self.mailbox.open();
        let mut answers = mail.statuses.clone();
        // A member that left in good order after finishing this call is neither silent nor missing.
        for (&rank, departure) in &mail.departures {
            let last_call = Some("its last call before it left".to_owned());
            let posted = departure.finished;
            answers.entry(rank).or_insert(Status { posted, last_call, waiting_in: None });
        }
        if answers.len() + 1 < self.roster.size() && since.elapsed() < ROLL_CALL_TIME {
            return None;
        }
        let last_seen = self.last_agreed.lock().map(|call| self.roster.short(call));
        Some(blame::timeout(&self.roster, limit, awaited, &answers, last_seen))
    }
}

/// A member that has gone: in good order if it has a departure, else by dying.
pub(crate) struct Absentee {
    pub(crate) rank: usize,
    departure: Option<Departure>,
}

impl Absentee {
    pub(crate) fn is_blameless(&self) -> bool {
        self.departure.as_ref().is_some_and(|departure| departure.cause.is_none())
    }

    pub(super) fn has_finished(&self, sequence: u64) -> bool {
        self.departure.as_ref().is_some_and(|departure| departure.finished >= sequence)
    }
}
