//! A snapshot of a team, for people and for tests that must prove which route ran.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Team;
use crate::vector_instructions;

/// What [`Team::describe`] returns. Read it by serialising it, to JSON for example.
#[derive(Clone, Debug, Serialize)]
pub struct Description {
    group: String,
    rank: usize,
    size: usize,
    vector_instructions: &'static str,
    peers: Vec<PeerRoute>,
    routes: BTreeMap<&'static str, Traffic>,
    shared_memory: SharedMemory,
    pending: Vec<String>,
    error: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
struct PeerRoute {
    rank: usize,
    host: String,
    pid: u32,
    route: &'static str,
    reason: &'static str,
}

/// The bytes that this rank has allocated for the team.
#[derive(Clone, Debug, Serialize)]
struct SharedMemory {
    collectives: usize,
    messages: usize,
}

/// The calls that a route has carried, and the size of their buffers.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Traffic {
    calls: u64,
    bytes: u64,
}

impl Traffic {
    pub(crate) fn count(&mut self, bytes: usize) {
        self.calls += 1;
        self.bytes += bytes as u64;
    }

    fn plus(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, bytes: self.bytes + other.bytes }
    }
}

impl Team {
    /// The team's routes, their traffic and its pending calls. Any thread may ask at any time.
    pub fn describe(&self) -> Description {
        let roster = &self.core.health.roster;
        let peers = roster.members.iter().enumerate().filter(|&(rank, _)| rank != roster.rank);
        let peers = peers.map(|(rank, member)| PeerRoute {
            rank,
            host: member.host.clone(),
            pid: member.pid,
            route: "shm",
            reason: "it shares this host",
        });
        let mut description = Description {
            group: roster.name.lock().clone(),
            rank: roster.rank,
            size: roster.size(),
            vector_instructions: vector_instructions(),
            peers: peers.collect(),
            routes: BTreeMap::new(),
            shared_memory: SharedMemory { collectives: 0, messages: 0 },
            pending: Vec::new(),
            error: self.error().map(|error| error.to_string()),
        };
        // In a forked child the lanes may be locked for good.
        if self.generation.is_current() {
            let (collectives, messages) = (&self.core.collectives, &self.core.messages);
            let pending = collectives.pending().into_iter().rev();
            let pending = pending.chain(messages.pending().into_iter().rev());
            description.pending = pending.map(|pending| pending.call).collect();
            description.shared_memory.collectives = collectives.lock().shared_bytes();
            description.shared_memory.messages = messages.lock().shared_bytes();
            let traffic = collectives.lock().traffic;
            description.routes.insert("shm", traffic.plus(messages.lock().traffic));
        }
        description
    }
}
