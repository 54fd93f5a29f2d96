//! How the ranks of a new team learn, through the store, that all have arrived.
//!
//! A rank marks its card complete once its children's are, and then rank 0 sets the epoch's state.
//! A rank joins only an epoch whose state is still unset. So a state that it sees was set after it
//! came, by a rank that runs, and until then it acts on nothing that it has read.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::engine_choice::EngineConfig;
use super::io::Io;
use super::stall::Election;
use super::store::{
    Card, EPOCH_KEY, Key, Preamble, State, Terms, decode, encode, garbled, store_failed,
};
use super::tree;
use crate::base::error::{Error, ErrorKind, Result};
use crate::fault::roster::{Identity, Ranks, Roster};
use crate::team::TeamSpec;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Meeting,
    Agreeing,
    /// Other ranks may have their team already.
    Finishing,
}

/// One rank's dealings with the store. `failure` has the waits, which may end in an error.
pub(super) struct Rendezvous<'a, I> {
    pub(super) io: I,
    pub(super) spec: &'a TeamSpec,
    pub(super) identity: Identity,
    pub(super) replaces_gloo: bool,
    /// The epoch that this rank has joined.
    pub(super) epoch: Option<String>,
    pub(super) stage: Stage,
    pub(super) stage_began: Duration,
    /// When this rank last looked for a failure.
    pub(super) checked: Duration,
    /// When it first found that a member had died.
    pub(super) death_found: Option<Duration>,
    /// The neighbours that it reaches over UCX.
    pub(super) remote: Vec<usize>,
    /// Why it has given up.
    pub(super) failure: Option<Error>,
    pub(super) election: Election,
}

/// What a rank knows of the epoch that it has joined.
struct Joined {
    /// Rank 0's, unless this rank objects to them.
    terms: Option<Terms>,
    parent: usize,
    incomplete: Vec<usize>,
}

impl<'a, I: Io> Rendezvous<'a, I> {
    pub(super) fn new(io: I, spec: &'a TeamSpec, identity: Identity) -> Self {
        let (epoch, stage_began, checked, death_found, remote, failure) = Default::default();
        let stage = Stage::Meeting;
        Self {
            io,
            spec,
            identity,
            replaces_gloo: false,
            epoch,
            stage,
            stage_began,
            checked,
            death_found,
            remote,
            failure,
            election: Election::default(),
        }
    }

    fn read_under(&self, epoch: &str, key: Key) -> Result<Option<Vec<u8>>> {
        self.io.store().get(&key.under(epoch)).map_err(store_failed)
    }

    /// With no epoch joined, every key is unset.
    pub(super) fn get<T: DeserializeOwned>(&self, key: Key) -> Result<Option<T>> {
        let Some(epoch) = &self.epoch else { return Ok(None) };
        self.read_under(epoch, key)?.as_deref().map(decode).transpose()
    }

    /// With no epoch joined, nobody would read it.
    pub(super) fn set(&self, key: Key, value: &impl Serialize) -> Result<()> {
        let Some(epoch) = &self.epoch else { return Ok(()) };
        self.io.store().set(&key.under(epoch), &encode(value)).map_err(store_failed)
    }

    pub(super) fn enter(&mut self, stage: Stage) {
        (self.stage, self.stage_began) = (stage, self.io.now());
    }

    /// Returns rank 0's terms once all ranks have arrived and none objects. A rank that cannot take
    /// part passes its error for `own`, so that nobody waits for it. `nonce` is random.
    pub(super) async fn meet(
        &mut self,
        nonce: u128,
        own: Result<&Terms, &Error>,
        card: &mut Card,
    ) -> Result<Terms> {
        let is_root = self.spec.rank == 0;
        let opened = is_root.then(|| self.open(nonce, own.ok())).transpose()?;
        let (mut seen, mut joined, mut looked) = (None, None::<Joined>, Duration::ZERO);
        loop {
            // A poll reads the one key that this rank waits for, and the others once in a tick.
            let reads_all = self.io.now() - looked >= self.tick() || self.is_overdue();
            if reads_all {
                looked = self.io.now();
            }
            let latest = match &opened {
                Some(epoch) => Some(epoch.clone()),
                None if joined.is_some() && !reads_all => None,
                None => (self.io.store().get(EPOCH_KEY).map_err(store_failed)?)
                    .map(|epoch| String::from_utf8_lossy(&epoch).into_owned()),
            };
            // The state comes first: rank 0 may have opened its next epoch since setting it.
            if let Some(joined) = &mut joined
                && self.have_all_arrived(joined, card, reads_all).await?
            {
                self.enter(Stage::Agreeing);
                let objection = || self.get(Key::Objection)?.map_or(Err(garbled("no terms")), Err);
                return joined.terms.take().map_or_else(objection, Ok);
            }
            if let Some(epoch) = latest.filter(|epoch| Some(epoch) != seen.as_ref()) {
                joined = self.join(&epoch, own, card)?;
                seen = Some(epoch);
                continue;
            }
            if reads_all && self.replaces_gloo {
                self.require_no_gloo()?;
            }
            if self.is_overdue() {
                return Err(self.explain_timeout(seen.as_deref(), joined.as_ref()).await?);
            }
            self.pause(&[], self.poll_interval()).await?;
        }
    }

    fn open(&self, nonce: u128, terms: Option<&Terms>) -> Result<String> {
        let (store, epoch) = (self.io.store(), format!("{nonce:032x}"));
        let preamble = Preamble { version: VERSION.to_owned(), size: self.spec.size };
        store.set(&Key::Terms.under(&epoch), &encode(&(preamble, terms))).map_err(store_failed)?;
        store.set(EPOCH_KEY, epoch.as_bytes()).map_err(store_failed)?;
        Ok(epoch)
    }

    /// `None` if the epoch is over, or was opened by an older release.
    fn join(
        &mut self,
        epoch: &str,
        own: Result<&Terms, &Error>,
        card: &mut Card,
    ) -> Result<Option<Joined>> {
        let rank = self.spec.rank;
        self.epoch = None;
        let (None, Some(record)) =
            (self.read_under(epoch, Key::State)?, self.read_under(epoch, Key::Terms)?)
        else {
            return Ok(None);
        };
        self.epoch = Some(epoch.to_owned());
        let preamble: Preamble = decode(&record)?;
        let terms = self.compare(&preamble, &record, own).or_else(|objection| {
            self.set(Key::Objection, &objection)?;
            Ok::<_, Error>(None)
        })?;
        // Some stores, such as PyTorch's EtcdStore, cannot append. A broken one fails the next call.
        _ = self.io.store().append(&Key::Arrivals.under(epoch), &encode(&rank));
        // The tree is rank 0's, so that a rank which expects another size is still heard.
        let (parent, mut incomplete) = match preamble.size {
            size if rank < size => (tree::parent(rank, size), tree::children(rank, size)),
            _ => Default::default(),
        };
        self.drop_complete(&mut incomplete)?;
        card.is_complete = incomplete.is_empty();
        self.set(Key::Card(rank), card)?;
        Ok(Some(Joined { terms, parent: parent.unwrap_or(0), incomplete }))
    }

    /// Rank 0's terms, unless it cannot take part. The error is this rank's objection.
    fn compare(
        &self,
        Preamble { version, size }: &Preamble,
        record: &[u8],
        own: Result<&Terms, &Error>,
    ) -> Result<Option<Terms>> {
        let (root, me) = (self.spec.global(0), self.identity.global_rank);
        let mismatch = |theirs: String, mine: String, cure: &str| {
            let message = format!("rank {root} {theirs}, but rank {me} {mine}. {cure}");
            Err(Error::new(ErrorKind::Mismatch, message))
        };
        if version != VERSION {
            let (theirs, mine) = (format!("runs ucc_rs {version}"), format!("runs {VERSION}"));
            return mismatch(theirs, mine, "Install one version everywhere.");
        }
        if *size != self.spec.size {
            let (theirs, mine) =
                (format!("expects {size} ranks"), format!("expects {}", self.spec.size));
            return mismatch(theirs, mine, "Pass the same world size.");
        }
        let own = own.map_err(|error| error.clone().at(&self.identity))?;
        let (_, terms): (Preamble, Option<Terms>) = decode(record)?;
        if let Some(terms) = &terms {
            let members = [terms.identity.clone(), own.identity.clone()].into();
            let pair = Roster { rank: 1, members, ..Roster::default() };
            EngineConfig::common(&pair, &[terms.config, own.config])?;
        }
        Ok(terms)
    }

    fn drop_complete(&self, children: &mut Vec<usize>) -> Result<()> {
        while let Some(&child) = children.last()
            && self.get(Key::Card(child))? == Some(true)
        {
            children.pop();
        }
        Ok(())
    }

    async fn have_all_arrived(
        &mut self,
        joined: &mut Joined,
        card: &mut Card,
        reads_all: bool,
    ) -> Result<bool> {
        let rank = self.spec.rank;
        self.drop_complete(&mut joined.incomplete)?;
        if joined.incomplete.is_empty() && !card.is_complete && rank != 0 {
            card.is_complete = true;
            self.set(Key::Card(rank), card)?;
        }
        if !(reads_all || joined.incomplete.is_empty()) {
            return Ok(false);
        }
        match self.get(Key::State)? {
            Some(State::AllArrived) => Ok(true),
            Some(State::Stopping(limit)) => Err(self.answer(joined.awaited(), limit).await),
            None if rank == 0 && joined.incomplete.is_empty() => match self.get(Key::Objection)? {
                Some(objection) => Err(self.give_up(objection)),
                None => self.set(Key::State, &State::AllArrived).map(|()| true),
            },
            None => Ok(false),
        }
    }

    /// The ranks that have not arrived. Until rank 0 has, nothing is known of the others.
    pub(super) fn absent(&self) -> Result<Vec<usize>> {
        let Some(epoch) = &self.epoch else { return Ok(vec![0]) };
        let has_no_card = |&rank: &usize| self.read_under(epoch, Key::Card(rank)) == Ok(None);
        Ok(match self.read_under(epoch, Key::Arrivals)? {
            Some(arrivals) => missing(&arrivals, self.spec.size),
            None => (0..self.spec.size).filter(has_no_card).collect(),
        })
    }

    /// `seen` is the latest epoch, whether or not this rank could join it.
    async fn explain_timeout(
        &mut self,
        seen: Option<&str>,
        joined: Option<&Joined>,
    ) -> Result<Error> {
        let read = |key| seen.map_or(Ok(None), |epoch| self.read_under(epoch, key));
        if let Some(entries) = read(Key::OldEntries)? {
            // A list that was complete has been emptied, so it is an earlier job's.
            if let Ok((_, rank)) = decode::<(String, usize)>(&entries) {
                let (other, me) = (self.spec.global(rank), self.identity.global_rank);
                let finding = format!("rank {other} runs an older build of ucc_rs than rank {me}");
                return Ok(self.timed_out(&finding, "Install one version everywhere."));
            }
        }
        let (missing, note) = match joined {
            Some(joined) => {
                let missing = self.absent()?;
                if missing.is_empty() {
                    return Ok(self.call_roll(joined.awaited()).await);
                }
                (missing, read(Key::Objection)?.map(|error| ("Also,", error)))
            }
            None => (vec![0], read(Key::Failure)?.map(|error| ("Its last attempt failed:", error))),
        };
        self.await_stacks(&missing).await;
        let missing = Ranks(missing.into_iter().map(|rank| self.spec.global(rank)).collect());
        let mut cure =
            "Every member must make the group, and make its groups in the same order.".to_owned();
        if self.replaces_gloo {
            cure += " Each must have UCC_RS_REPLACE_GLOO=1.";
        }
        if let Some((opening, error)) = note {
            cure += &format!(" {opening} {}", decode::<Error>(&error)?);
        }
        Ok(self.timed_out(&format!("{missing} never arrived"), &cure))
    }
}

impl Joined {
    fn awaited(&self) -> &[usize] {
        if self.incomplete.is_empty() {
            std::slice::from_ref(&self.parent)
        } else {
            &self.incomplete
        }
    }
}

fn missing(mut arrivals: &[u8], size: usize) -> Vec<usize> {
    let mut has_arrived = vec![false; size];
    while let Ok((rank, rest)) = postcard::take_from_bytes::<usize>(arrivals) {
        has_arrived.get_mut(rank).into_iter().for_each(|flag| *flag = true);
        arrivals = rest;
    }
    (0..size).filter(|&rank| !has_arrived[rank]).collect()
}
