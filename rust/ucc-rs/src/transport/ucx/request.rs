//! A team's sends and receives, as futures.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::operation::{Operation, Payload};
use super::tag::{Tag, TagKind};
use super::tagged::{TagClass, Tagged};
use super::team::UcxTeam;
use super::transfer::exchange;
use super::transfer::flow::allowance;
use super::transfer::receiver::Receiver;
use super::transfer::sender::Sender;
use super::worker::Worker;
use crate::call::owner::Owner;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::memory::loan;

impl UcxTeam {
    pub(crate) fn is_tcp(&self, rank: usize) -> bool {
        self.watch(rank);
        self.endpoint(rank).is_some_and(|endpoint| endpoint.is_tcp())
    }

    /// How many bytes of a transfer may always leave before its receiver has begun it.
    pub(crate) fn longest_head(&self) -> usize {
        allowance(self.size()) / 2
    }

    /// Asks the owner of a failed call for its memory, if UCX may still read any of this team's.
    pub(crate) fn retain(&self, owner: &mut dyn Owner) {
        loan::retain_for_team(self.team_id(), || owner.retain());
    }

    /// See [`Worker::abandon`].
    pub(super) fn abandon(&self, operations: impl ExactSizeIterator<Item = Operation>) {
        if operations.len() > 0 {
            self.network.with(|state| operations.for_each(|each| state.worker.abandon(each)));
        }
    }

    pub(super) fn start(
        self: &Arc<Self>,
        post: impl FnOnce(&mut Worker) -> Option<Operation>,
    ) -> UcxRequest {
        let operation = self.network.with(|state| post(&mut state.worker)).flatten();
        UcxRequest { ucx: self.clone(), operation }
    }

    pub(super) fn start_send(
        &self,
        kind: TagKind,
        to: usize,
        data: BounceBuffer,
    ) -> Option<Operation> {
        self.watch(to);
        let tag = Tag { kind, team_id: self.team_id_of(to), from: self.rank }.pack();
        let endpoint = self.endpoint(to)?;
        self.network.with(|state| state.worker.send(endpoint, tag, Payload::Bounce(data)))
    }
}

/// A transfer that gives its bounce buffer back when it succeeds, and otherwise never ends.
pub(crate) struct UcxRequest {
    ucx: Arc<UcxTeam>,
    operation: Option<Operation>,
}

impl UcxRequest {
    /// Polls it once, outside any task.
    pub(crate) fn test(&mut self) -> Option<BounceBuffer> {
        match Pin::new(self).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(bounce) => Some(bounce),
            Poll::Pending => None,
        }
    }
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
        self.ucx.abandon(self.operation.take().into_iter());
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
        self.start(|worker| Some(worker.receive(tag, Payload::Bounce(BounceBuffer::new(len)))))
    }

    async fn sendrecv(
        &self,
        class: TagClass,
        (to, data): (usize, Buffer<'_>),
        incoming: (usize, usize),
        overwrites: bool,
        consume: impl FnMut(usize, Buffer<'_>) + Send,
    ) {
        let receiver = Receiver::new(self, class, incoming, consume);
        exchange(Sender::new(self, class, to, data), receiver, overwrites).await;
    }
}
