//! What `ucc-rs status` and a process of the job say to each other, over that process's Unix socket.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::report::{GroupId, Member};
use crate::base::id::ProcessId;

/// Begins every message. It changes with any type that a message holds.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// For a [`Response::Own`].
    Own,
    /// For a [`Response::Survey`].
    Survey,
    /// For a [`Response::Stack`], of the process itself or of one that shares a team with it.
    Stack(ProcessId),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    /// The process, unless it has no team, and the teams that its survey would cover.
    Own(Option<Member>, Vec<GroupId>),
    Survey(Vec<Member>),
    Stack(ProcessId, String),
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    super::report::encode(&(VERSION, message))
}

/// `None` if it comes from another version.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (version, rest) = postcard::take_from_bytes::<u32>(bytes).ok()?;
    postcard::from_bytes(rest).ok().filter(|_| version == VERSION)
}
