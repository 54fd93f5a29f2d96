//! One team's connections through the [`Network`]. Each is made when first used.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Network;
use super::endpoint::Endpoint;
use super::tag::TagKind;
use crate::base::counter::TrafficCounter;
use crate::base::id::{ProcessId, TeamId};
use crate::memory::bounce::BounceBuffer;

/// How one member is reached.
pub(crate) struct Target {
    id: ProcessId,
    team_id: TeamId,
    address: Arc<[u8]>,
    endpoint: OnceLock<Arc<Endpoint>>,
}

impl Target {
    pub(crate) fn new(id: ProcessId, team_id: TeamId, address: Arc<[u8]>) -> Self {
        Self { id, team_id, address, endpoint: OnceLock::new() }
    }
}

pub(crate) struct UcxTeam {
    pub(crate) network: Arc<Network>,
    pub(super) rank: usize,
    targets: Vec<Target>,
    pub(crate) traffic: TrafficCounter,
    /// The control message that a rank gets when this one connects to it.
    greeting: Vec<u8>,
    new_connections: Mutex<Vec<usize>>,
}

impl UcxTeam {
    pub(crate) fn new(
        network: Arc<Network>,
        rank: usize,
        targets: Vec<Target>,
        greeting: Vec<u8>,
    ) -> Self {
        let (traffic, new_connections) = Default::default();
        Self { network, rank, targets, traffic, greeting, new_connections }
    }

    /// The ranks that this team has connected to since it was last asked.
    pub(crate) fn take_new_connections(&self) -> Vec<usize> {
        std::mem::take(&mut self.new_connections.lock())
    }

    pub(super) fn team_id(&self) -> TeamId {
        self.team_id_of(self.rank)
    }

    /// The number that `rank` has for this team.
    pub(super) fn team_id_of(&self, rank: usize) -> TeamId {
        self.targets[rank].team_id
    }

    pub(super) fn size(&self) -> usize {
        self.targets.len()
    }

    /// The connection to `rank`, if this team has used it.
    pub(crate) fn endpoint(&self, rank: usize) -> Option<&Arc<Endpoint>> {
        self.targets[rank].endpoint.get()
    }

    /// What the connection to `rank` runs over, if this team has used it.
    pub(crate) fn transports(&self, rank: usize) -> Vec<String> {
        let query = |to| self.network.with(|state| state.worker.transports(to));
        self.endpoint(rank).and_then(|endpoint| query(endpoint)).unwrap_or_default()
    }

    /// Connects to `rank`, after which this rank hears when that one leaves or dies.
    pub(crate) fn watch(&self, rank: usize) {
        let Target { id, address, endpoint, .. } = &self.targets[rank];
        if endpoint.get().is_none()
            && let Some(made) = self.network.with(|state| state.worker.connect(*id, address))
            && endpoint.set(made).is_ok()
        {
            self.new_connections.lock().push(rank);
            self.send_control(rank, &self.greeting);
            // The endpoint may have been lost long ago, on behalf of another team.
            self.network.with(|state| {
                state.events.has_loss |= endpoint.get().is_some_and(|e| e.lost().is_some())
            });
        }
    }

    pub(crate) fn send_control(&self, rank: usize, message: &[u8]) {
        let sent = self.start_send(TagKind::Control, rank, BounceBuffer::from_bytes(message));
        // UCX cannot cancel a send, so an abandoned one still goes out.
        self.network.with(|state| sent.map(|sent| state.worker.abandon(sent)));
    }
}

/// Control messages to one process, for a team that does not know all its members yet.
pub(crate) struct UcxLink {
    team: UcxTeam,
    /// No lane drives the worker for it.
    _doorbell: NetworkDoorbell,
}

impl UcxLink {
    /// Its messages come from `rank`. An empty one, which is dropped, opens the connection.
    pub(crate) fn connect(network: Arc<Network>, rank: usize, target: Target) -> Self {
        let team = UcxTeam::new(network, rank, vec![target], Vec::new());
        team.watch(0);
        let mut doorbell = NetworkDoorbell::new(&team);
        doorbell.set(true);
        Self { team, _doorbell: doorbell }
    }

    pub(crate) fn send(&self, message: &[u8]) {
        self.team.send_control(0, message);
    }

    /// UCX's reason, if the connection has failed.
    pub(crate) fn lost(&self) -> Option<String> {
        self.team.endpoint(0)?.lost().cloned()
    }
}

/// A lane's request to be woken by the network. Dropping it withdraws the request.
pub(crate) struct NetworkDoorbell {
    pub(crate) network: Arc<Network>,
    is_set: bool,
}

impl NetworkDoorbell {
    pub(crate) fn new(ucx: &UcxTeam) -> Self {
        Self { network: ucx.network.clone(), is_set: false }
    }

    pub(crate) fn set(&mut self, wanted: bool) {
        if wanted || self.is_set {
            self.network.set_doorbell(std::mem::replace(&mut self.is_set, wanted), wanted);
        }
    }
}

impl Drop for NetworkDoorbell {
    fn drop(&mut self) {
        self.set(false);
    }
}
