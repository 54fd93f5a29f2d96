//! The receiving half of a transfer.
//!
//! Over TCP, a fragment is copied or added to its target straight from UCX's segment. On RDMA the
//! card itself writes, and UCX cannot stop it without closing an endpoint that other teams share.
//! So there a fragment lands in a bounce buffer first.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::flow::{Inflow, allowance};
use super::revocable::Sink;
use super::{FRAGMENT, fragment_len};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::operation::{Operation, Payload};
use crate::transport::ucx::tag::{Tag, TagKind};
use crate::transport::ucx::tagged::TagClass;
use crate::transport::ucx::team::UcxTeam;
use crate::transport::ucx::worker::Worker;

/// A receive with no bounce buffer takes no memory. With this many posted, fragments need not wait
/// in UCX's memory while another lane drives the network.
const DIRECT_RECEIVES: usize = 16;

/// It must be dropped, and not leaked, before what its function borrows.
pub(crate) struct Receiver<'a> {
    ucx: Arc<UcxTeam>,
    class: TagClass,
    peer: usize,
    len: usize,
    sink: Sink,
    is_direct: bool,
    /// Where this transfer lies in its stream.
    start: u64,
    posted: usize,
    received: usize,
    /// Each with its start, and how many were in flight then.
    in_flight: VecDeque<(Operation, Instant, usize)>,
    borrows: PhantomData<&'a mut ()>,
}

impl<'a> Receiver<'a> {
    /// Receives the next transfer of this class and peer, which has `len` bytes. `consume` gets each
    /// fragment with its offset, on whichever thread drives the network.
    pub(crate) fn new(
        ucx: &Arc<UcxTeam>,
        class: TagClass,
        (peer, len): (usize, usize),
        consume: impl FnMut(usize, Buffer<'_>) + Send + 'a,
    ) -> Self {
        // SAFETY: the receiver owns the sink, and is dropped within `'a`.
        let sink = unsafe { Sink::new(Box::new(consume)) };
        let (ucx, is_direct) = (ucx.clone(), len > 0 && ucx.is_tcp(peer));
        let (start, posted, received, in_flight, borrows) = Default::default();
        let mut new = Self {
            ucx,
            class,
            peer,
            len,
            sink,
            is_direct,
            start,
            posted,
            received,
            in_flight,
            borrows,
        };
        if len > 0 {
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
        Self::new(ucx, class, (peer, target.len()), target.filler())
    }

    pub(crate) fn is_done(&self) -> bool {
        self.received == self.len
    }

    /// True if anything moved.
    pub(crate) fn advance(&mut self) -> bool {
        self.advance_to(usize::MAX)
    }

    /// The same, but a fragment is consumed only if it ends within `limit`.
    pub(super) fn advance_to(&mut self, limit: usize) -> bool {
        if self.is_done() {
            return false;
        }
        let before = (self.posted, self.received);
        let step = |this: &mut Self, flow: &mut Inflow, worker: &mut Worker| {
            this.post(flow, worker, limit);
            let bounced = this.collect(flow, worker, limit);
            this.post(flow, worker, limit);
            (bounced, flow.credit(allowance(this.ucx.size())))
        };
        let (bounced, credit) = self.with_flow(step).unwrap_or_default();
        self.sink.resume_panic();
        if let Some(limit) = credit {
            let message = BounceBuffer::from_bytes(&limit.to_le_bytes());
            let sent = self.ucx.start_send(TagKind::Credit(self.class), self.peer, message);
            self.ucx.abandon(sent.into_iter());
        }
        if let Some(bounce) = bounced {
            self.sink.consume(before.1, bounce.buffer().part(0, self.received - before.1));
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
    fn post(&mut self, flow: &mut Inflow, worker: &mut Worker, limit: usize) {
        let kind = TagKind::Expected(self.class);
        let tag = Tag { kind, team_id: self.ucx.team_id(), from: self.peer }.pack();
        while self.posted < self.len && flow.posted == self.start + self.posted as u64 {
            let (len, count) = (fragment_len(self.len - self.posted), self.in_flight.len());
            let payload = match self.is_direct {
                true if count < DIRECT_RECEIVES && self.posted + len <= limit => {
                    Payload::Revocable(self.sink.target(self.posted, len))
                }
                // One is always posted. If UCX sends by rendezvous, the limit moves only after that.
                true if count > 0 => return,
                _ if flow.window.has_room(count) => Payload::Bounce(BounceBuffer::new(len)),
                _ => return,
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
            let len = fragment_len(self.len - self.received);
            let (operation, ..) =
                self.in_flight.front_mut().filter(|_| self.received + len <= limit)?;
            (worker.test(operation) == Poll::Ready(true)).then_some(())?;
            let (operation, start, count) = self.in_flight.pop_front()?;
            self.received += len;
            flow.received += len as u64;
            self.ucx.traffic.count(len);
            if !self.is_direct && len == FRAGMENT {
                flow.window.record(start.elapsed(), count);
            }
            if operation.has_bounce() {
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
