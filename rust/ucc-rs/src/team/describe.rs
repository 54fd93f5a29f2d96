//! A snapshot of a team, for people and for tests that must prove which route ran.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use super::Team;
use crate::base::counter::Traffic;
use crate::base::settings::Engine;
use crate::reduce::vector_instructions;
use crate::transport::cuda::report::DeviceReport;

/// What [`Team::describe`] returns. Read it by serialising it, to JSON for example.
#[derive(Clone, Debug, Serialize)]
pub struct Description {
    group: String,
    rank: usize,
    size: usize,
    vector_instructions: &'static str,
    engine: String,
    deterministic: bool,
    peers: Vec<PeerRoute>,
    routes: BTreeMap<&'static str, Traffic>,
    /// The part of the route `shm` that needed no staging copy.
    shared_tensors: Traffic,
    /// The part that was spread over intra-op threads.
    intra_op_threads: Traffic,
    shared_memory: SharedBytes,
    /// `None` until this rank has passed a tensor on a device.
    devices: Option<DeviceReport>,
    waiting: Waiting,
    pending: Vec<String>,
    error: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
struct PeerRoute {
    rank: usize,
    host: String,
    pid: u32,
    /// What carries the collectives.
    route: &'static str,
    reason: String,
    /// UCX's transports and devices, once this team has connected to the peer.
    transports: Vec<String>,
}

/// Who has waited for whom.
#[derive(Clone, Debug, Default, Serialize)]
struct Waiting {
    /// This rank's time.
    collective_seconds: f64,
    message_seconds: f64,
    /// By rank: how often it came last to a collective, and how long after the first in all.
    came_last: Vec<u64>,
    delay_seconds: Vec<f64>,
    stragglers: Vec<usize>,
}

/// The bytes that this rank has allocated for the team.
#[derive(Clone, Debug, Default, Serialize)]
struct SharedBytes {
    collectives: usize,
    messages: usize,
}

impl Team {
    /// The team's routes, their traffic and its pending calls. Any thread may ask at any time.
    pub fn describe(&self) -> Description {
        let (state, chosen) = (&self.core.state, &self.chosen);
        let roster = &state.roster;
        let uses_libucc = chosen.reason_for_native.is_none();
        let peers = (0..roster.size()).filter(|&rank| rank != roster.rank);
        let mut description = Description {
            group: roster.name.lock().clone(),
            rank: roster.rank,
            size: roster.size(),
            vector_instructions: vector_instructions(),
            engine: if uses_libucc { Engine::Ucc } else { Engine::Native }.to_string(),
            deterministic: chosen.is_deterministic,
            peers: peers.map(|rank| self.route_to(rank)).collect(),
            routes: self.routes(),
            shared_tensors: state.stats.zero_copy.read(),
            intra_op_threads: self.spreading.spread.read(),
            shared_memory: SharedBytes::default(),
            devices: None,
            waiting: Waiting::default(),
            pending: Vec::new(),
            error: self.error().map(|error| error.to_string()),
        };
        // In a forked child the lanes may be locked for good.
        if self.fork_guard.is_current() {
            let pending = self.core.pending_calls(usize::MAX, Instant::now());
            description.pending =
                pending.iter().map(|call| call.on_group(&description.group)).collect();
            description.waiting = self.waiting();
            description.devices = state.cuda.report();
            description.shared_memory.collectives = self.core.collectives.lock().shared_bytes();
            description.shared_memory.messages = self.core.messages.lock().shared_bytes();
        }
        description
    }

    fn waiting(&self) -> Waiting {
        let collectives = self.core.collectives.lock();
        let counted = collectives.stragglers();
        let (came_last, delay_seconds) = counted.ranks.iter().copied().unzip();
        Waiting {
            collective_seconds: counted.waited,
            message_seconds: self.core.state.stats.message_seconds(),
            came_last,
            delay_seconds,
            stragglers: counted.named(),
        }
    }

    fn routes(&self) -> BTreeMap<&'static str, Traffic> {
        let (state, chosen) = (&self.core.state, &self.chosen);
        let uses_libucc = chosen.reason_for_native.is_none();
        let shm = state.stats.shm_collectives.read() + state.stats.shm_messages.read();
        let mut routes = BTreeMap::from([("shm", shm)]);
        routes.extend(state.monitor.control.ucx.as_ref().map(|ucx| ("ucx", ucx.traffic.read())));
        routes.extend(uses_libucc.then(|| ("ucc", chosen.libucc_traffic.read())));
        routes
    }

    /// Shows what the team carried, in a program that cannot be made to call `describe`.
    pub(super) fn log_traffic(&self) {
        let (roster, routes) = (&self.core.state.roster, self.routes());
        log::info!(
            "rank {} has left group {:?}, after {} calls with {} bytes",
            roster.rank,
            roster.name.lock(),
            routes.values().map(|route| route.calls).sum::<u64>(),
            routes.values().map(|route| route.bytes).sum::<u64>(),
        );
    }

    fn route_to(&self, rank: usize) -> PeerRoute {
        let (member, control) =
            (&self.core.state.roster.members[rank], &self.core.state.monitor.control);
        let apart = "it cannot share memory with this rank";
        let (route, reason) = match (control.ucx_to(rank), &self.chosen.reason_for_native) {
            (Some(_), Some(reason)) => ("ucx", format!("{apart}, and {reason}")),
            (Some(_), None) => ("ucc", format!("{apart}, and libucc was asked for")),
            (None, None) if control.hosts.count() == 1 => {
                ("ucc", "libucc was asked for".to_owned())
            }
            (None, _) => ("shm", "it shares this host".to_owned()),
        };
        let ucx = control.ucx.as_ref().filter(|_| self.fork_guard.is_current());
        let transports = ucx.map(|ucx| ucx.transports(rank)).unwrap_or_default();
        PeerRoute { rank, host: member.host.clone(), pid: member.pid, route, reason, transports }
    }
}
