//! How a wait ends when a team will not form, so that every rank names the same first cause.
//!
//! A rank knows only whom it waits for, and that one may be waiting too. So a rank whose time is up
//! calls the roll through the store. Every rank that runs answers, and looks for the answers of
//! those that it waits for. Whoever finds one missing has the cause, and publishes it.

use std::time::Duration;

use super::io::{Io, LinkError, Suspect};
use super::rendezvous::{Rendezvous, Stage};
use super::store::{Card, DEATH_KEY, Key, State, decode, encode, store_failed};
use crate::base::error::{Error, ErrorKind, Result};
use crate::fault::blame::{died, unreachable};
use crate::fault::timing::FAILURE_CHECK;

pub(crate) const NETWORK_HINT: &str = "If that rank is running, UCX has no working path to it: name an interface that connects the hosts in UCX_NET_DEVICES, and check the firewall.";

/// In a large team each rank adds this to the time between two polls of the store, which then gets
/// about 40,000 polls a second whatever the size. Trades a slower start against a flooded store.
const STORE_TIME_PER_RANK: Duration = Duration::from_micros(25);

/// In ticks, how long a roll call lasts until a rank that has not answered is called stopped. Trades
/// a later error against blaming a starved rank.
const ANSWER_TICKS: u32 = 5;

/// The same until the network is blamed, and until the caller blames nobody. Each verdict leaves
/// the ones before it the time to arrive.
const NETWORK_TICKS: u32 = 8;
const LAST_TICKS: u32 = 11;

/// How long a death is ignored once some ranks may have their team. The rank may have done its
/// part, and then the others must form too. Trades a later error against failing a slow rank.
const FINISHING_TIME: Duration = Duration::from_secs(1);

/// Why a rank takes part in a roll call.
enum Reason {
    /// This timeout has run out, on this rank or on another.
    Timeout { limit: Duration, is_own: bool },
    /// The connection to the awaited rank broke.
    Lost(String),
    /// Another rank will soon publish the cause.
    Other,
}

impl<I: Io> Rendezvous<'_, I> {
    /// The longest time between two polls of the store.
    pub(super) fn tick(&self) -> Duration {
        let size = u32::try_from(self.spec.size).unwrap_or(u32::MAX);
        FAILURE_CHECK.max(STORE_TIME_PER_RANK * size)
    }

    /// A pause that grows with the wait, so that early ranks do not flood the store.
    pub(super) fn poll_interval(&self) -> Duration {
        ((self.io.now() - self.stage_began) / 8).clamp(self.tick() / 500, self.tick())
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.io.now() >= self.spec.timeout
    }

    /// Waits for `awaited` until something comes or `limit` has passed, unless forming must end.
    pub(super) async fn wait(&mut self, awaited: &[usize], limit: Duration) -> Result<()> {
        if self.is_overdue() {
            return Err(self.call_roll(awaited).await);
        }
        self.pause(awaited, limit).await
    }

    /// The same, with no regard to the timeout.
    pub(super) async fn pause(&mut self, awaited: &[usize], limit: Duration) -> Result<()> {
        let end = self.io.now() + limit;
        loop {
            self.check(awaited).await?;
            let rest = end.saturating_sub(self.io.now());
            if self.io.pause(rest.min(FAILURE_CHECK)).await || rest <= FAILURE_CHECK {
                return Ok(());
            }
        }
    }

    /// An error if this rank was interrupted, another has given up, or a member has died.
    pub(super) async fn check(&mut self, awaited: &[usize]) -> Result<()> {
        self.require_no_interruption()?;
        if let Some(cause) = self.io.received_failure() {
            return Err(self.adopt(cause));
        }
        let now = self.io.now();
        if now - self.checked < self.tick() {
            return Ok(());
        }
        self.checked = now;
        self.report_stall(awaited);
        // The store's host may have its team by now, and be gone. So its errors are none of ours.
        if self.stage != Stage::Meeting
            && let Ok(Some(State::Stopping(limit))) = self.get(Key::State)
        {
            return Err(self.answer(awaited, limit).await);
        }
        self.require_no_death()
    }

    fn require_no_interruption(&self) -> Result<()> {
        if self.io.store().interrupted() {
            let message = format!("rank {} was interrupted.", self.identity.global_rank);
            return Err(Error::new(ErrorKind::Interrupted, message));
        }
        Ok(())
    }

    fn require_no_death(&mut self) -> Result<()> {
        if !self.io.shares_a_live_team() {
            return Ok(());
        }
        let report = self.io.store().get(DEATH_KEY).ok().flatten();
        let report = report.and_then(|bytes| decode::<Suspect>(&bytes).ok());
        let Some((suspect, mut cause)) = self.io.find_death(report) else { return Ok(()) };
        let now = self.io.now();
        let found = *self.death_found.get_or_insert(now);
        if self.stage == Stage::Finishing && now - found < FINISHING_TIME {
            return Ok(());
        }
        // A team that has failed relays no second death, so the others may hear of it only here.
        if report != Some(suspect)
            && let Err(reason) = self.io.store().set(DEATH_KEY, &encode(&suspect))
        {
            cause = Error::new(cause.kind(), format!("{cause} Also, {}", store_failed(reason)));
        }
        Err(self.give_up(cause))
    }

    /// Tells the ranks that still wait why this one stops, and returns the first cause.
    pub(super) fn give_up(&mut self, cause: Error) -> Error {
        let first = self.failure.clone().or_else(|| self.first_failure()).unwrap_or_else(|| {
            // With no store, the others hear it from their neighbours.
            _ = self.set(Key::Failure, &cause);
            _ = self.set(Key::State, &State::Stopping(None));
            cause
        });
        self.adopt(first)
    }

    fn first_failure(&self) -> Option<Error> {
        self.io.received_failure().or_else(|| self.get(Key::Failure).ok()?)
    }

    /// Gives up for a cause that is in the store already.
    fn adopt(&mut self, cause: Error) -> Error {
        if self.failure.is_none() {
            self.io.send_failure(&cause);
        }
        self.failure.get_or_insert(cause).clone()
    }

    pub(super) fn timed_out(&self, finding: &str, cure: &str) -> Error {
        timed_out(self.spec.timeout, finding, cure)
    }

    /// With its host and its pid, if its card can be read.
    pub(super) fn label(&self, rank: usize) -> String {
        let global = self.spec.global(rank);
        match self.get(Key::Card(rank)) {
            Ok(Some(Card { member: Some((process, _)), .. })) => {
                process.identity(global).to_string()
            }
            _ => format!("rank {global}"),
        }
    }

    pub(super) async fn explain_loss(&mut self, rank: usize, error: LinkError) -> Error {
        match error {
            LinkError::SocketClosed => died(&self.label(rank)),
            LinkError::Lost(reason) => self.roll_call(&[rank], Reason::Lost(reason)).await,
            LinkError::Unreadable(error) => self.unreadable(rank, error),
        }
    }

    pub(super) fn unreadable(&self, rank: usize, reason: impl std::fmt::Display) -> Error {
        let (who, cure) = (self.label(rank), "Install one build of ucc_rs everywhere.");
        Error::new(ErrorKind::System, format!("{who} sent an unreadable table ({reason}). {cure}"))
    }

    /// For a rank whose time is up.
    pub(super) async fn call_roll(&mut self, awaited: &[usize]) -> Error {
        self.roll_call(awaited, Reason::Timeout { limit: self.spec.timeout, is_own: true }).await
    }

    /// For a rank that finds the state [`State::Stopping`].
    pub(super) async fn answer(&mut self, awaited: &[usize], limit: Option<Duration>) -> Error {
        let timeout = |limit| Reason::Timeout { limit, is_own: false };
        self.roll_call(awaited, limit.map_or(Reason::Other, timeout)).await
    }

    async fn roll_call(&mut self, awaited: &[usize], reason: Reason) -> Error {
        if let Some(first) = self.first_failure() {
            return self.adopt(first);
        }
        let cause = self.find_cause(awaited, &reason).await.unwrap_or_else(|error| {
            let finding = self.inconclusive(awaited, &reason);
            Error::new(error.kind(), format!("{finding} Also, {error}"))
        });
        self.give_up(cause)
    }

    async fn find_cause(&mut self, awaited: &[usize], reason: &Reason) -> Result<Error> {
        let remote = Vec::from_iter(self.remote.iter().filter(|rank| awaited.contains(rank)));
        self.set(Key::Answer(self.spec.rank), &remote)?;
        // The caller's verdict comes before that of any rank that only answers.
        let last = match reason {
            Reason::Timeout { limit, is_own: true } => {
                self.set(Key::State, &State::Stopping(Some(*limit))).map(|()| LAST_TICKS)?
            }
            Reason::Lost(_) => self.set(Key::State, &State::Stopping(None)).map(|()| LAST_TICKS)?,
            _ => 2 * LAST_TICKS,
        };
        for ticks in 1..=last {
            let end = self.io.now() + self.tick();
            while let Some(rest) = end.checked_sub(self.io.now()).filter(|rest| !rest.is_zero()) {
                self.require_no_interruption()?;
                self.io.pause(rest.min(FAILURE_CHECK)).await;
            }
            if let Some(first) = self.first_failure() {
                return Ok(self.adopt(first));
            }
            if let Some(verdict) = self.verdict(awaited, reason, ticks)? {
                return Ok(verdict);
            }
        }
        Ok(self.inconclusive(awaited, reason))
    }

    fn verdict(&self, awaited: &[usize], reason: &Reason, ticks: u32) -> Result<Option<Error>> {
        if ![ANSWER_TICKS, NETWORK_TICKS].contains(&ticks) {
            return Ok(None);
        }
        for &rank in awaited {
            let answer: Option<Vec<usize>> = self.get(Key::Answer(rank))?;
            let no_path = || {
                let (me, other) = (&self.identity, self.label(rank));
                format!("{me} and {other} both run, but UCX has no working path between them")
            };
            let cure = "Name an interface that connects the hosts in UCX_NET_DEVICES, and check \
                        the firewall. After an outage, TCP may need two minutes to resume.";
            return Ok(Some(match (reason, answer) {
                (Reason::Timeout { limit, .. }, None) => {
                    let finding = format!("{} stopped half-way", self.label(rank));
                    timed_out(*limit, &finding, "It arrived, and now does not answer: check it.")
                }
                (Reason::Timeout { limit, .. }, Some(theirs))
                    if ticks == NETWORK_TICKS && theirs.contains(&self.spec.rank) =>
                {
                    timed_out(*limit, &no_path(), cure)
                }
                (Reason::Lost(why), Some(_)) => {
                    Error::new(ErrorKind::PeerLost, format!("{} ({why}). {cure}", no_path()))
                }
                (Reason::Lost(_), None) => self.inconclusive(awaited, reason),
                _ => continue,
            }));
        }
        Ok(None)
    }

    /// What this rank can say with no answer to go by.
    fn inconclusive(&self, awaited: &[usize], reason: &Reason) -> Error {
        let who = awaited.first().map_or("the others".to_owned(), |&rank| self.label(rank));
        let waits = format!("{} still waits for {who}", self.identity);
        match reason {
            Reason::Lost(why) => {
                let cause = unreachable(&who, why);
                Error::new(cause.kind(), format!("{cause} {NETWORK_HINT}"))
            }
            Reason::Timeout { limit, .. } => {
                timed_out(*limit, &waits, "If forming is only slow, raise the group's timeout.")
            }
            Reason::Other => {
                let message = format!("a rank gave up and never said why, while {waits}.");
                Error::new(ErrorKind::PeerLost, message)
            }
        }
    }
}

fn timed_out(limit: Duration, finding: &str, cure: &str) -> Error {
    Error::new(ErrorKind::Timeout, format!("timed out after {limit:?}: {finding}. {cure}"))
}
