//! One lane's tagged messages for calls on devices, to one rank and from it.

use std::sync::Arc;

use ucc_sys::ucp::ucs_memory_type_t;

use super::operation::Payload;
use super::request::UcxRequest;
use super::tag::{Tag, TagKind};
use super::team::UcxTeam;
use crate::memory::bounce::BounceBuffer;
use crate::transport::LaneKind;

const LONGEST_TEXT: usize = 1024;

impl UcxTeam {
    pub(crate) fn supports(&self, memory_type: ucs_memory_type_t) -> bool {
        let types = self.network.with(|state| state.worker.memory_types());
        types.is_some_and(|types| types & 1 << memory_type != 0)
    }
}

#[derive(Clone)]
pub(crate) struct DeviceLink {
    ucx: Arc<UcxTeam>,
    lane: LaneKind,
    peer: usize,
}

impl DeviceLink {
    pub(crate) fn new(ucx: Arc<UcxTeam>, lane: LaneKind, peer: usize) -> Self {
        ucx.watch(peer);
        Self { ucx, lane, peer }
    }

    /// Counts bytes of pinned memory as the team's traffic. A bounce buffer counts by itself.
    pub(crate) fn count(&self, bytes: usize) {
        self.ucx.traffic.count(bytes);
    }

    fn outward(&self) -> u64 {
        Tag {
            kind: TagKind::Device(self.lane),
            team_id: self.ucx.team_id_of(self.peer),
            from: self.ucx.rank,
        }
        .pack()
    }

    fn inward(&self) -> u64 {
        Tag { kind: TagKind::Device(self.lane), team_id: self.ucx.team_id(), from: self.peer }
            .pack()
    }

    /// Device memory is sent only once the peer has posted its receive, which is the flow control.
    pub(crate) fn send(&self, payload: Payload) -> UcxRequest {
        let to = self.ucx.endpoint(self.peer);
        self.ucx.start(|worker| Some(worker.send(to?, self.outward(), payload)))
    }

    pub(crate) fn receive(&self, payload: Payload) -> UcxRequest {
        self.ucx.start(|worker| Some(worker.receive(self.inward(), payload)))
    }

    /// Swaps a short text with the peer, between two chunks.
    pub(crate) async fn exchange(&self, text: &str) -> String {
        let text = &text.as_bytes()[..text.len().min(LONGEST_TEXT)];
        let sent = self.send(Payload::Bounce(BounceBuffer::from_bytes(text)));
        let answer = self.receive(Payload::Bounce(BounceBuffer::new(LONGEST_TEXT))).await;
        sent.await;
        String::from_utf8_lossy(&answer.buffer().to_vec()).into_owned()
    }
}
