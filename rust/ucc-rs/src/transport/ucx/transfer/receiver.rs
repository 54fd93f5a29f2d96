//! The receiving half of a transfer.
//!
//! Over TCP, UCX copies each fragment out of its segment, and that copy can go straight to the
//! target. On RDMA the card itself writes, and UCX cannot stop it without closing an endpoint that
//! other teams share. So there a fragment lands in a bounce buffer, and is copied once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::FRAGMENT;
use super::flow::{Inflow, allowance};
use super::revocable::RevocableTarget;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::operation::{Operation, Payload};
use crate::transport::ucx::tag::{Tag, TagKind};
use crate::transport::ucx::tagged::TagClass;
use crate::transport::ucx::team::UcxTeam;
use crate::transport::ucx::worker::Worker;

/// A receive into the target takes no memory. With this many posted, fragments need not wait in
/// UCX's memory while another lane drives the network.
const DIRECT_RECEIVES: usize = 16;

/// It must be dropped, and not leaked, before its target is.
pub(crate) struct Receiver<'a> {
    ucx: Arc<UcxTeam>,
    class: TagClass,
    peer: usize,
    len: usize,
    /// Empty unless the fragments are to be copied.
    target: Buffer<'a>,
    is_direct: bool,
    /// Where this transfer lies in its stream.
    start: u64,
    posted: usize,
    received: usize,
    /// Each with its start, and how many were in flight then.
    in_flight: VecDeque<(Operation, Instant, usize)>,
}

impl<'a> Receiver<'a> {
    /// Receives the next transfer of this class and peer, which has `len` bytes.
    pub(crate) fn new(ucx: &Arc<UcxTeam>, class: TagClass, peer: usize, len: usize) -> Self {
        let (target, in_flight, ucx) = (Buffer::EMPTY, VecDeque::new(), ucx.clone());
        let (start, posted, received, is_direct) = Default::default();
        let mut new =
            Self { ucx, class, peer, len, target, is_direct, start, posted, received, in_flight };
        if len > 0 {
            new.ucx.watch(peer);
            new.with_flow(|new, flow, _| {
                new.start = flow.reserved;
                flow.reserved += len as u64;
            });
        }
        new
    }

    /// The same, for a transfer that fills `target`.
    pub(crate) fn filling(
        ucx: &Arc<UcxTeam>,
        class: TagClass,
        peer: usize,
        target: Buffer<'a>,
    ) -> Self {
        let mut new = Self::new(ucx, class, peer, target.len());
        (new.target, new.is_direct) = (target, ucx.is_tcp(peer));
        new
    }

    pub(crate) fn is_done(&self) -> bool {
        self.received == self.len
    }

    /// Copies at most one fragment to the target, or with none drops it. True if anything moved.
    pub(crate) fn advance(&mut self) -> bool {
        let target = self.target;
        self.advance_with(usize::MAX, |at, fragment| {
            target.window(at, fragment.len()).copy_from(fragment)
        })
    }

    /// Hands at most one fragment to `consume`, with its offset, if it ends within `limit`.
    pub(super) fn advance_with(
        &mut self,
        limit: usize,
        consume: impl FnOnce(usize, Buffer<'_>),
    ) -> bool {
        if self.is_done() {
            return false;
        }
        let before = (self.posted, self.received);
        let step = |this: &mut Self, flow: &mut Inflow, worker: &mut Worker| {
            this.post(flow, worker);
            let arrived = this.collect(flow, worker, limit);
            this.post(flow, worker);
            (arrived, flow.credit(allowance(this.ucx.size())))
        };
        let (arrived, credit) = self.with_flow(step).unwrap_or_default();
        if let Some(limit) = credit {
            let message = BounceBuffer::from_bytes(&limit.to_le_bytes());
            self.ucx.abandon(
                self.ucx.start_send(TagKind::Credit(self.class), self.peer, message).into_iter(),
            );
        }
        if let Some(bounce) = arrived {
            consume(before.1, bounce.buffer().part(0, self.received - before.1));
        }
        before != (self.posted, self.received)
    }

    fn with_flow<T>(
        &mut self,
        action: impl FnOnce(&mut Self, &mut Inflow, &mut Worker) -> T,
    ) -> Option<T> {
        let (network, team_id) = (self.ucx.network.clone(), self.ucx.team_id());
        let result = network.with(|state| {
            let flow =
                state.inbox.flows(team_id)?.incoming.entry((self.class, self.peer)).or_default();
            Some(action(self, flow, &mut state.worker))
        });
        result.flatten()
    }

    /// Posts receives, once all earlier transfers of the stream have posted theirs.
    fn post(&mut self, flow: &mut Inflow, worker: &mut Worker) {
        let kind = TagKind::Expected(self.class);
        let tag = Tag { kind, team_id: self.ucx.team_id(), from: self.peer }.pack();
        while self.posted < self.len
            && flow.posted == self.start + self.posted as u64
            && let count = self.in_flight.len()
            && if self.is_direct { count < DIRECT_RECEIVES } else { flow.window.has_room(count) }
        {
            let len = (self.len - self.posted).min(FRAGMENT);
            let payload = match self.is_direct {
                // SAFETY: `drop` abandons the receive, which revokes it, while the target lives.
                true => Payload::Revocable(unsafe {
                    RevocableTarget::new(self.target.part(self.posted, len))
                }),
                false => Payload::Bounce(BounceBuffer::new(len)),
            };
            self.in_flight.push_back((worker.receive(tag, payload), Instant::now(), count + 1));
            self.posted += len;
            flow.posted += len as u64;
        }
    }

    /// Counts the fragments that have arrived, up to the first that is in a bounce buffer.
    fn collect(
        &mut self,
        flow: &mut Inflow,
        worker: &mut Worker,
        limit: usize,
    ) -> Option<BounceBuffer> {
        loop {
            let len = (self.len - self.received).min(FRAGMENT);
            let (operation, ..) =
                self.in_flight.front_mut().filter(|_| self.received + len <= limit)?;
            (worker.test(operation) == Poll::Ready(true)).then_some(())?;
            let (operation, start, count) = self.in_flight.pop_front()?;
            self.received += len;
            flow.received += len as u64;
            self.ucx.traffic.count(len);
            if !self.is_direct {
                if len == FRAGMENT {
                    flow.window.record(start.elapsed(), count);
                }
                return Some(operation.into_bounce());
            }
        }
    }
}

impl Drop for Receiver<'_> {
    fn drop(&mut self) {
        self.ucx.abandon(self.in_flight.drain(..).map(|(operation, ..)| operation));
    }
}
