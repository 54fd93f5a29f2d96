//! The store, and what the ranks of a new team keep in it.
//!
//! Keys may hold leftovers of an earlier team of the same name, or of a job that was restarted. So
//! rank 0 opens a random *epoch*, and nearly every key lies under it.

use std::time::Duration;

use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::engine_choice::EngineConfig;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::id::TeamId;
use crate::context::directory::Process;
use crate::fault::roster::Identity;

/// A key-value store that all ranks of a team can reach, and that no other team uses at once.
///
/// It is used only while the team forms.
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

/// The latest epoch, as text.
pub(super) const EPOCH_KEY: &str = "ucc_rs/epoch";

/// A `Suspect`. It has no epoch, since rank 0 may be the one, and a process's id is never reused.
pub(super) const DEATH_KEY: &str = "ucc_rs/death";

/// The keys of an epoch.
#[derive(Clone, Copy)]
pub(super) enum Key {
    /// A [`Preamble`] and rank 0's [`Terms`].
    Terms,
    /// The error of some rank that differs from rank 0, or cannot take part.
    Objection,
    /// Each rank appends its number. It is read only to say who has not arrived.
    Arrivals,
    Card(usize),
    State,
    /// The first cause for which a rank gave up.
    Failure,
    /// A rank's answer to a roll call: the ranks that it waits for over UCX.
    Answer(usize),
    /// The rank that warns of a stall.
    Stall,
    /// Whether the absent ranks have printed their stacks for the timeout.
    StacksShown,
    /// Where ucc_rs put its ranks' entries before it had a tree. Each began with a version and a rank.
    OldEntries,
}

impl Key {
    pub(super) fn under(self, epoch: &str) -> String {
        let name = match self {
            Self::Card(rank) => return format!("ucc_rs/{epoch}/card/{rank}"),
            Self::Answer(rank) => return format!("ucc_rs/{epoch}/answer/{rank}"),
            Self::Terms => "terms",
            Self::Objection => "objection",
            Self::Arrivals => "arrivals",
            Self::State => "state",
            Self::Failure => "failure",
            Self::Stall => "stall",
            Self::StacksShown => "stacks",
            Self::OldEntries => "1/open",
        };
        format!("ucc_rs/{epoch}/{name}")
    }
}

/// Every release must keep this, the objection, the state, the failure and a card's first field as
/// they are, to tell users that their versions differ.
#[derive(Serialize, Deserialize)]
pub(super) struct Preamble {
    pub(super) version: String,
    pub(super) size: usize,
}

/// The settings that must be the same on every rank.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) identity: Identity,
    pub(super) config: EngineConfig,
    /// What the user has set of UCX's. They matter only to a rank that starts it.
    pub(super) ucx_settings: String,
}

/// What a rank tells its neighbours in the tree.
#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    /// Whether all of its subtree has arrived.
    pub(super) is_complete: bool,
    /// `None` if it cannot take part. It has a UCX address only if a neighbour needs that.
    pub(super) member: Option<(Process, TeamId)>,
    /// The neighbours whose UCX addresses it needs.
    pub(super) asks: Vec<usize>,
}

/// Unset until all ranks have arrived, or one gives up.
#[derive(Serialize, Deserialize)]
pub(super) enum State {
    AllArrived,
    /// There is a failure, or a roll call to find it. This is the timeout behind that, if any.
    Stopping(Option<Duration>),
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("forming exchanges only plain data")
}

/// Ignores what follows the value.
pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(garbled)
}

pub(super) fn garbled(reason: impl std::fmt::Display) -> Error {
    let cure = "Give the job a store of its own.";
    Error::new(ErrorKind::System, format!("the store holds unreadable data ({reason}). {cure}"))
}

pub(super) fn store_failed(reason: String) -> Error {
    // A FileStore opens its file for every call.
    if reason.contains("Too many open files") {
        return Error::os("use the store", Errno::MFILE);
    }
    let reason = reason.trim_end_matches(['.', '?', '\n']);
    let hint = "If rank 0 hosts the store, look for an error in its log.";
    Error::new(ErrorKind::System, format!("the store failed: {reason}. {hint}"))
}
