//! How the ranks of a new team find each other through a store.
//!
//! Keys may hold leftovers of an earlier team of the same name, or of a job that was restarted. So
//! rank 0 opens a random *epoch*, everyone appends an entry under it, and rank 0 publishes the full
//! list. A rank accepts a list only if it holds the random number in the rank's own entry. The
//! number of store calls depends on how long a rank waits, and not on the number of ranks.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::random;
use crate::fault::roster::Ranks;
use crate::fault::timing::FAILURE_CHECK;
use crate::team::TeamSpec;

const EPOCH_KEY: &str = "ucc_rs/epoch";

/// A key-value store that all ranks of a team can reach, and that no other team uses at once.
pub trait Store {
    /// Sets a key.
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String>;

    /// Atomically adds to a key's value, which starts out empty.
    fn append(&self, key: &str, value: &[u8]) -> Result<(), String>;

    /// A key's value, without waiting for the key to appear.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String>;

    /// Whether the user wants to stop waiting. Asked at least ten times a second.
    fn interrupted(&self) -> bool {
        false
    }
}

/// Every release must be able to read this much, to tell users that their versions differ.
#[derive(Serialize, Deserialize)]
struct Entry {
    version: String,
    rank: usize,
    size: usize,
    nonce: u128,
    body: Vec<u8>,
}

/// The entries of a list by rank. A rank's later entry replaces its earlier one.
fn parse(mut list: &[u8]) -> Result<BTreeMap<usize, Entry>> {
    let mut entries = BTreeMap::new();
    while !list.is_empty() {
        let (entry, rest) = postcard::take_from_bytes::<Entry>(list).map_err(garbled)?;
        entries.insert(entry.rank, entry);
        list = rest;
    }
    Ok(entries)
}

fn garbled(error: postcard::Error) -> Error {
    let cure = "Give the job a store of its own.";
    Error::new(ErrorKind::System, format!("the store holds unreadable data ({error}). {cure}"))
}

fn store_failed(reason: String) -> Error {
    // A FileStore opens its file for every call.
    if reason.contains("Too many open files") {
        return Error::os("use the store", Errno::MFILE);
    }
    let reason = reason.trim_end_matches(['.', '\n']);
    let hint = "If rank 0 hosts the store, look for an error in its log.";
    Error::new(ErrorKind::System, format!("the store failed: {reason}. {hint}"))
}

pub(crate) struct Rendezvous<'a> {
    store: &'a dyn Store,
    spec: &'a TeamSpec,
    started: Instant,
    nonce: u128,
    /// Known from the start on rank 0, and elsewhere after the first exchange.
    epoch: Option<String>,
    exchanges: u32,
    /// Where ranks say why they gave up. Unset until all have met, as the epoch may be a stale one.
    failure_key: Option<String>,
    failure_checked: Cell<Instant>,
}

impl<'a> Rendezvous<'a> {
    pub(crate) fn open(store: &'a dyn Store, spec: &'a TeamSpec) -> Result<Self> {
        let nonce = random().map_err(|errno| Error::os("get a random number", errno))?;
        let epoch = (spec.rank == 0).then(|| format!("{nonce:032x}"));
        if let Some(epoch) = &epoch {
            store.set(EPOCH_KEY, epoch.as_bytes()).map_err(store_failed)?;
        }
        let (started, exchanges, failure_key) = (Instant::now(), 0, None);
        let failure_checked = Cell::new(started);
        Ok(Self { store, spec, started, nonce, epoch, exchanges, failure_key, failure_checked })
    }

    /// Gives every rank's value to every rank.
    pub(crate) fn all_gather<T>(&mut self, value: &T) -> Result<Vec<T>>
    where
        T: Serialize + for<'de> Deserialize<'de>,
    {
        let TeamSpec { rank, size, .. } = *self.spec;
        let (version, nonce) = (env!("CARGO_PKG_VERSION"), self.nonce);
        let body = postcard::to_stdvec(value).map_err(garbled)?;
        let entry = Entry { version: version.to_owned(), rank, size, nonce, body };
        self.exchanges += 1;
        let entries = self.exchange(&postcard::to_stdvec(&entry).map_err(garbled)?)?;
        let mismatch = |other: &Entry, theirs: String, mine: String, cure: &str| {
            let (other, me) = (self.spec.global(other.rank), self.spec.global(rank));
            let message = format!("rank {other} {theirs}, but rank {me} {mine}. {cure}");
            Err(Error::new(ErrorKind::Mismatch, message))
        };
        if let Some(other) = entries.values().find(|other| other.version != version) {
            let (theirs, mine) =
                (format!("runs ucc_rs {}", other.version), format!("runs {version}"));
            return mismatch(other, theirs, mine, "Install one version everywhere.");
        }
        if let Some(other) = entries.values().find(|o| o.size != size || o.rank >= size) {
            let (theirs, mine) =
                (format!("expects {} ranks", other.size), format!("expects {size}"));
            return mismatch(other, theirs, mine, "Pass the same world size.");
        }
        if entries.len() != size {
            return Err(garbled(postcard::Error::DeserializeUnexpectedEnd));
        }
        entries.values().map(|entry| postcard::from_bytes(&entry.body).map_err(garbled)).collect()
    }

    fn exchange(&mut self, entry: &[u8]) -> Result<BTreeMap<usize, Entry>> {
        let (store, exchange) = (self.store, self.exchanges);
        let key = |epoch: &str, what: &str| format!("ucc_rs/{epoch}/{exchange}/{what}");
        let get = |key: &str| store.get(key).map_err(store_failed);
        let mut joined: Option<String> = None;
        loop {
            let current = match &self.epoch {
                Some(epoch) => Some(epoch.clone()),
                None => get(EPOCH_KEY)?.map(|epoch| String::from_utf8_lossy(&epoch).into_owned()),
            };
            // The list comes first: rank 0 may have opened its next epoch since publishing it.
            if let Some(epoch) = &joined {
                let is_leader = self.spec.rank == 0;
                let list = get(&key(epoch, if is_leader { "open" } else { "full" }))?;
                let entries = parse(list.as_deref().unwrap_or_default())?;
                let is_mine = entries.get(&self.spec.rank).is_some_and(|e| e.nonce == self.nonce);
                if is_mine && (!is_leader || entries.len() >= self.spec.size) {
                    if is_leader {
                        let list = list.unwrap_or_default();
                        store.set(&key(epoch, "full"), &list).map_err(store_failed)?;
                        store.set(&key(epoch, "open"), &[]).map_err(store_failed)?;
                    }
                    self.failure_key = Some(format!("ucc_rs/{epoch}/failures"));
                    self.failure_checked.set(Instant::now());
                    self.epoch = joined;
                    return Ok(entries);
                }
            }
            if let Some(epoch) = current.filter(|epoch| Some(epoch) != joined.as_ref()) {
                store.append(&key(&epoch, "open"), entry).map_err(store_failed)?;
                joined = Some(epoch);
                continue;
            }
            if self.is_overdue()? {
                let list = joined.map(|epoch| get(&key(&epoch, "open"))).transpose()?.flatten();
                return Err(self.never_arrived(&parse(&list.unwrap_or_default())?));
            }
            std::thread::sleep(self.poll_interval());
        }
    }

    fn never_arrived(&self, present: &BTreeMap<usize, Entry>) -> Error {
        let ranks = if present.contains_key(&0) { 0..self.spec.size } else { 0..1 };
        let mut missing = Vec::from_iter(ranks.filter(|rank| !present.contains_key(rank)));
        if missing.is_empty() {
            missing.push(0);
        }
        let missing = Ranks(missing.into_iter().map(|rank| self.spec.global(rank)).collect());
        self.timed_out(&format!("{missing} never arrived"))
    }

    pub(crate) fn timed_out(&self, finding: &str) -> Error {
        let cure = "Every member must make the group, and make its groups in the same order.";
        let limit = self.spec.timeout;
        Error::new(ErrorKind::Timeout, format!("timed out after {limit:?}: {finding}. {cure}"))
    }

    /// The first reason that any rank gave for giving up.
    fn first_failure(&self) -> Option<Error> {
        let failures = self.store.get(self.failure_key.as_ref()?).ok()??;
        postcard::from_bytes(&failures).ok()
    }

    /// Tells the ranks that still wait why this one stops, and returns the first cause.
    pub(crate) fn give_up(&self, cause: Error) -> Error {
        if let Some(first) = self.first_failure() {
            return first;
        }
        if let (Some(key), Ok(bytes)) = (&self.failure_key, postcard::to_stdvec(&cause)) {
            // With no store, the others find out from their own next call to it.
            _ = self.store.append(key, &bytes);
        }
        cause
    }

    /// Whether the time is up. An interruption is an error, and so is another rank's giving up.
    pub(crate) fn is_overdue(&self) -> Result<bool> {
        if self.store.interrupted() {
            let message = format!("rank {} was interrupted.", self.spec.global(self.spec.rank));
            return Err(Error::new(ErrorKind::Interrupted, message));
        }
        if self.failure_checked.get().elapsed() >= FAILURE_CHECK {
            self.failure_checked.set(Instant::now());
            self.first_failure().map_or(Ok(()), Err)?;
        }
        Ok(self.started.elapsed() >= self.spec.timeout)
    }

    /// A pause that grows with the wait, so that early ranks do not flood the store.
    pub(crate) fn poll_interval(&self) -> Duration {
        (self.started.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(100))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn any_bytes_from_the_store_parse_or_give_an_error(bytes: Vec<u8>) {
            if let Err(error) = super::parse(&bytes) {
                prop_assert!(error.to_string().contains("unreadable data"));
            }
        }
    }
}
