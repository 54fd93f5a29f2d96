//! The sending half of a transfer.
//!
//! After a failed call the user may rewrite the tensor while UCX still reads it. So the last
//! fragment is a copy, and leaves only when UCX has read all others. A receiver that has the last
//! fragment therefore has the bytes as they were before the call ended.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::flow::allowance;
use super::{FRAGMENT, fragment_len};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::operation::{Operation, Payload};
use crate::transport::ucx::tag::{Tag, TagKind};
use crate::transport::ucx::tagged::TagClass;
use crate::transport::ucx::team::UcxTeam;

/// It must be dropped, and not leaked, before its data is.
pub(crate) struct Sender<'a> {
    ucx: Arc<UcxTeam>,
    class: TagClass,
    peer: usize,
    data: Buffer<'a>,
    /// How many bytes UCX has been given, and how many it is done with.
    posted: usize,
    sent: usize,
    /// Each with its start, and how many were in flight then.
    in_flight: VecDeque<(Operation, Instant, usize)>,
}

impl<'a> Sender<'a> {
    /// Sends nothing yet. A transfer begins only once the last one of its class and peer is done.
    pub(crate) fn new(ucx: &Arc<UcxTeam>, class: TagClass, peer: usize, data: Buffer<'a>) -> Self {
        if !data.is_empty() {
            ucx.watch(peer);
        }
        Self { ucx: ucx.clone(), class, peer, data, posted: 0, sent: 0, in_flight: VecDeque::new() }
    }

    /// Whether all bytes arrive even if this process exits.
    pub(crate) fn is_done(&self) -> bool {
        self.sent == self.data.len()
    }

    /// How far the data may be overwritten.
    pub(super) fn released(&self) -> usize {
        match self.posted == self.data.len() {
            true => usize::MAX,
            false if self.data.is_retained() => self.sent,
            false => self.posted,
        }
    }

    /// Sends at most one fragment. True if anything moved.
    pub(crate) fn advance(&mut self) -> bool {
        let before = (self.posted, self.sent);
        if !self.is_done() && self.collect() {
            self.post();
            self.collect();
        }
        before != (self.posted, self.sent)
    }

    /// Counts the fragments that UCX is done with, and tells whether the next may follow.
    fn collect(&mut self) -> bool {
        let Self { ucx, class, peer, data, posted, sent, in_flight } = self;
        let may_post = ucx.network.with(|state| {
            let flow =
                state.inbox.flows(ucx.team_id())?.outgoing.entry((*class, *peer)).or_default();
            while let Some((operation, start, count)) = in_flight.front_mut()
                && state.worker.test(operation) == Poll::Ready(true)
            {
                let len = fragment_len(data.len() - *sent);
                if len == FRAGMENT {
                    flow.window.record(start.elapsed(), *count);
                }
                ucx.traffic.count(len);
                *sent += len;
                in_flight.pop_front();
            }
            let next = fragment_len(data.len() - *posted);
            let must_wait = data.is_retained() && *posted + next == data.len() && sent < posted;
            let has_room = flow.window.has_room(in_flight.len());
            Some(next > 0 && !must_wait && has_room && flow.has_credit(next, allowance(ucx.size())))
        });
        may_post.flatten() == Some(true)
    }

    fn post(&mut self) {
        let (ucx, len) = (&self.ucx, fragment_len(self.data.len() - self.posted));
        let fragment = self.data.part(self.posted, len);
        let Some(endpoint) = ucx.endpoint(self.peer) else { return };
        let is_last = self.posted + fragment.len() == self.data.len();
        let payload = match fragment.is_retained() && !is_last {
            // SAFETY: the memory is retained, and `drop` abandons the send while it still lives.
            true => unsafe { Payload::borrowed(ucx.team_id(), fragment) },
            false => Payload::Bounce(BounceBuffer::copy_of(fragment)),
        };
        let (kind, team_id) = (TagKind::Expected(self.class), ucx.team_id_of(self.peer));
        let (tag, start) = (Tag { kind, team_id, from: ucx.rank }.pack(), Instant::now());
        ucx.network.with(|state| {
            let flow =
                state.inbox.flows(ucx.team_id())?.outgoing.get_mut(&(self.class, self.peer))?;
            flow.sent += fragment.len() as u64;
            self.posted += fragment.len();
            let count = self.in_flight.len() + 1;
            self.in_flight.push_back((state.worker.send(endpoint, tag, payload), start, count));
            Some(())
        });
    }
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        self.ucx.abandon(self.in_flight.drain(..).map(|(operation, ..)| operation));
    }
}
