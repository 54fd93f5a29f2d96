//! One team's connections through the [`Network`]. Each is made when first used.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use super::Network;
use super::tag::{Kind, Tag};
use super::worker::{Endpoint, Operation, Worker};
use crate::across::{Channel, Wire};
use crate::context::{Notice, Port, ProcessId};
use crate::parcel::Parcel;
use crate::team::Meter;

/// How one member is reached.
pub(crate) struct Target {
    pub(super) id: ProcessId,
    pub(super) port: Port,
    address: Vec<u8>,
    endpoint: OnceLock<Arc<Endpoint>>,
}

impl Target {
    pub(crate) fn new(id: ProcessId, port: Port, address: Vec<u8>) -> Self {
        Self { id, port, address, endpoint: OnceLock::new() }
    }
}

pub(crate) struct Links {
    pub(crate) network: Arc<Network>,
    pub(super) rank: usize,
    pub(super) targets: Vec<Target>,
    pub(crate) meter: Meter,
}

impl Links {
    pub(crate) fn new(network: Arc<Network>, rank: usize, targets: Vec<Target>) -> Self {
        Self { network, rank, targets, meter: Meter::default() }
    }

    pub(super) fn port(&self) -> Port {
        self.targets[self.rank].port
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
            self.tell(rank, &Notice::Watching);
            // The endpoint may have been lost long ago, on behalf of another team.
            self.network.with(|state| {
                state.news.has_loss |= endpoint.get().is_some_and(|e| e.lost().is_some())
            });
        }
    }

    pub(crate) fn tell(&self, rank: usize, notice: &Notice) {
        let bytes = postcard::to_stdvec(notice).expect("notices hold only plain data");
        let sent = self.start_send(Kind::Notice, rank, Parcel::from_bytes(&bytes));
        // UCX cannot cancel a send, so an abandoned one still goes out.
        self.network.with(|state| sent.map(|sent| state.worker.abandon(sent)));
    }

    pub(super) fn fly(self: &Arc<Self>, start: impl FnOnce(&mut Worker) -> Operation) -> Flight {
        Flight {
            links: self.clone(),
            operation: self.network.with(|state| start(&mut state.worker)),
        }
    }

    pub(super) fn start_send(&self, kind: Kind, to: usize, parcel: Parcel) -> Option<Operation> {
        self.watch(to);
        let Target { id, port, .. } = self.targets[to];
        let tag = Tag { kind, port, from: self.rank }.pack();
        self.network.with(|state| state.worker.send(id, tag, parcel))
    }
}

/// A transfer that gives its parcel back when it succeeds, and otherwise never ends.
pub(crate) struct Flight {
    links: Arc<Links>,
    operation: Option<Operation>,
}

impl Future for Flight {
    type Output = Parcel;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Parcel> {
        let Self { links, operation } = self.get_mut();
        let has_succeeded = |operation: &mut Operation| {
            links.network.with(|state| state.worker.test(operation)) == Some(Poll::Ready(true))
        };
        let Some(operation) = operation.take_if(has_succeeded) else { return Poll::Pending };
        context.waker().wake_by_ref();
        let parcel = operation.into_parcel();
        links.meter.count(parcel.buffer().len());
        Poll::Ready(parcel)
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if let Some(operation) = self.operation.take() {
            self.links.network.with(|state| state.worker.abandon(operation));
        }
    }
}

impl Wire for Arc<Links> {
    type Transfer = Flight;

    fn send(&self, channel: Channel, to: usize, parcel: Parcel) -> Flight {
        let operation = self.start_send(Kind::Expected(channel), to, parcel);
        Flight { links: self.clone(), operation }
    }

    fn receive(&self, channel: Channel, from: usize, len: usize) -> Flight {
        self.watch(from);
        let tag = Tag { kind: Kind::Expected(channel), port: self.port(), from }.pack();
        let operation = self.network.with(|state| state.worker.receive(tag, len));
        Flight { links: self.clone(), operation }
    }
}

/// A lane's request to be woken by the network. Dropping it withdraws the request.
pub(crate) struct NetBell {
    pub(crate) network: Arc<Network>,
    is_set: bool,
}

impl NetBell {
    pub(crate) fn new(links: &Links) -> Self {
        Self { network: links.network.clone(), is_set: false }
    }

    pub(crate) fn set(&mut self, wanted: bool) {
        if wanted || self.is_set {
            self.network.set_bell(std::mem::replace(&mut self.is_set, wanted), wanted);
        }
    }
}

impl Drop for NetBell {
    fn drop(&mut self) {
        self.set(false);
    }
}
