//! One team's connections through the [`Network`]. Each is made when first used.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use parking_lot::Mutex;

use super::Network;
use super::operation::{Operation, Payload};
use super::tag::{Tag, TagKind};
use super::tagged::{TagClass, Tagged};
use super::worker::{Endpoint, Worker};
use crate::base::counter::TrafficCounter;
use crate::base::id::{ProcessId, TeamId};
use crate::memory::bounce::BounceBuffer;

/// How one member is reached.
pub(crate) struct Target {
    pub(super) id: ProcessId,
    pub(super) team_id: TeamId,
    address: Vec<u8>,
    endpoint: OnceLock<Arc<Endpoint>>,
}

impl Target {
    pub(crate) fn new(id: ProcessId, team_id: TeamId, address: Vec<u8>) -> Self {
        Self { id, team_id, address, endpoint: OnceLock::new() }
    }
}

pub(crate) struct UcxTeam {
    pub(crate) network: Arc<Network>,
    pub(super) rank: usize,
    pub(super) targets: Vec<Target>,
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
        self.targets[self.rank].team_id
    }

    /// The connection to `rank`, if this team has used it.
    pub(crate) fn endpoint(&self, rank: usize) -> Option<&Endpoint> {
        self.targets[rank].endpoint.get().map(|endpoint| &**endpoint)
    }

    /// What the connection to `rank` runs over, if this team has used it.
    pub(crate) fn transports(&self, rank: usize) -> Vec<String> {
        let id = self.endpoint(rank).map(|_| self.targets[rank].id);
        id.and_then(|id| self.network.with(|state| state.worker.transports(id))).unwrap_or_default()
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

    pub(super) fn start(
        self: &Arc<Self>,
        post: impl FnOnce(&mut Worker) -> Operation,
    ) -> UcxRequest {
        let operation = self.network.with(|state| post(&mut state.worker));
        UcxRequest { ucx: self.clone(), operation }
    }

    pub(super) fn start_send(
        &self,
        kind: TagKind,
        to: usize,
        data: BounceBuffer,
    ) -> Option<Operation> {
        self.watch(to);
        let Target { id, team_id, .. } = self.targets[to];
        let tag = Tag { kind, team_id, from: self.rank }.pack();
        self.network.with(|state| state.worker.send(id, tag, Payload::Bounce(data)))
    }
}

/// A transfer that gives its bounce buffer back when it succeeds, and otherwise never ends.
pub(crate) struct UcxRequest {
    ucx: Arc<UcxTeam>,
    operation: Option<Operation>,
}

impl Future for UcxRequest {
    type Output = BounceBuffer;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<BounceBuffer> {
        let Self { ucx, operation } = self.get_mut();
        let has_succeeded = |operation: &mut Operation| {
            ucx.network.with(|state| state.worker.test(operation)) == Some(Poll::Ready(true))
        };
        let Some(operation) = operation.take_if(has_succeeded) else { return Poll::Pending };
        context.waker().wake_by_ref();
        let bounce = operation.into_bounce();
        ucx.traffic.count(bounce.buffer().len());
        Poll::Ready(bounce)
    }
}

impl Drop for UcxRequest {
    fn drop(&mut self) {
        if let Some(operation) = self.operation.take() {
            self.ucx.network.with(|state| state.worker.abandon(operation));
        }
    }
}

impl Tagged for Arc<UcxTeam> {
    type Request = UcxRequest;

    fn send(&self, class: TagClass, to: usize, bounce: BounceBuffer) -> UcxRequest {
        let operation = self.start_send(TagKind::Expected(class), to, bounce);
        UcxRequest { ucx: self.clone(), operation }
    }

    fn receive(&self, class: TagClass, from: usize, len: usize) -> UcxRequest {
        self.watch(from);
        let tag = Tag { kind: TagKind::Expected(class), team_id: self.team_id(), from }.pack();
        self.start(|worker| worker.receive(tag, Payload::Bounce(BounceBuffer::new(len))))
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
