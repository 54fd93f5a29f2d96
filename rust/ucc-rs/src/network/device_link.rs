//! One lane's tagged messages of device memory to one rank, and from it.

use std::any::Any;
use std::sync::Arc;

use ucc_sys::ucp::{UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_HOST};

use super::links::{Flight, Links};
use super::tag::Tag;
use crate::Buffer;
use crate::parcel::Parcel;
use crate::shm::Topic;

const LONGEST_TEXT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum MemoryType {
    Host = UCS_MEMORY_TYPE_HOST,
    Cuda = UCS_MEMORY_TYPE_CUDA,
}

/// Memory that is not a parcel. UCX keeps its `owner` for as long as it may touch it.
pub(crate) struct Lent {
    pub(crate) data: Buffer,
    pub(crate) memory_type: MemoryType,
    pub(crate) owner: Box<dyn Any + Send + Sync>,
}

#[derive(Clone)]
pub(crate) struct DeviceLink {
    links: Arc<Links>,
    topic: Topic,
    peer: usize,
}

impl DeviceLink {
    pub(crate) fn new(links: Arc<Links>, topic: Topic, peer: usize) -> Self {
        links.watch(peer);
        Self { links, topic, peer }
    }

    pub(crate) fn supports(&self, memory_type: MemoryType) -> bool {
        let types = self.links.network.with(|state| state.worker.memory_types());
        types.is_some_and(|types| types & 1 << memory_type as u32 != 0)
    }

    fn outward(&self) -> u64 {
        Tag::of_device(self.topic, self.links.targets[self.peer].port, self.links.rank)
    }

    fn inward(&self) -> u64 {
        Tag::of_device(self.topic, self.links.port(), self.peer)
    }

    /// Ends only once the peer has posted its receive, which is the route's flow control.
    pub(crate) fn send(&self, lent: Lent) -> Flight {
        let id = self.links.targets[self.peer].id;
        self.links.fly(|worker| worker.send_lent(id, self.outward(), lent))
    }

    pub(crate) fn receive(&self, lent: Lent) -> Flight {
        self.links.fly(|worker| worker.receive_lent(self.inward(), lent))
    }

    /// Swaps a short text with the peer, between two chunks.
    pub(crate) async fn exchange(&self, text: &str) -> String {
        let id = self.links.targets[self.peer].id;
        let parcel = Parcel::from_bytes(&text.as_bytes()[..text.len().min(LONGEST_TEXT)]);
        let sent = self.links.fly(|worker| worker.send(id, self.outward(), parcel));
        let answer = self.links.fly(|worker| worker.receive(self.inward(), LONGEST_TEXT)).await;
        sent.await;
        String::from_utf8_lossy(&answer.buffer().to_vec()).into_owned()
    }
}
