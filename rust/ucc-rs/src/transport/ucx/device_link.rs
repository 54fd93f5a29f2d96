//! One lane's tagged messages of device memory to one rank, and from it.

use std::sync::Arc;

use ucc_sys::ucp::{UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_HOST};

use super::tag::Tag;
use super::team::{UcxRequest, UcxTeam};
use crate::memory::bounce::BounceBuffer;
use crate::memory::stream::Allocation;
use crate::transport::LaneKind;

const LONGEST_TEXT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum MemoryType {
    Host = UCS_MEMORY_TYPE_HOST,
    Cuda = UCS_MEMORY_TYPE_CUDA,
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

    pub(crate) fn supports(&self, memory_type: MemoryType) -> bool {
        let types = self.ucx.network.with(|state| state.worker.memory_types());
        types.is_some_and(|types| types & 1 << memory_type as u32 != 0)
    }

    fn outward(&self) -> u64 {
        Tag::of_device(self.lane, self.ucx.targets[self.peer].team_id, self.ucx.rank)
    }

    fn inward(&self) -> u64 {
        Tag::of_device(self.lane, self.ucx.team_id(), self.peer)
    }

    /// Ends only once the peer has posted its receive, which is the route's flow control.
    pub(crate) fn send(&self, data: Allocation, memory_type: MemoryType) -> UcxRequest {
        let id = self.ucx.targets[self.peer].id;
        self.ucx.start(|worker| worker.send_device(id, self.outward(), data, memory_type))
    }

    pub(crate) fn receive(&self, data: Allocation, memory_type: MemoryType) -> UcxRequest {
        self.ucx.start(|worker| worker.receive_device(self.inward(), data, memory_type))
    }

    /// Swaps a short text with the peer, between two chunks.
    pub(crate) async fn exchange(&self, text: &str) -> String {
        let id = self.ucx.targets[self.peer].id;
        let bounce = BounceBuffer::from_bytes(&text.as_bytes()[..text.len().min(LONGEST_TEXT)]);
        let sent = self.ucx.start(|worker| worker.send(id, self.outward(), bounce));
        let answer = self.ucx.start(|worker| worker.receive(self.inward(), LONGEST_TEXT)).await;
        sent.await;
        String::from_utf8_lossy(&answer.buffer().to_vec()).into_owned()
    }
}
