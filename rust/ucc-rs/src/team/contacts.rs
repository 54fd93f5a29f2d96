//! How a rank reaches the other members with its notices.

use std::sync::Arc;

use crate::cluster::Hosts;
use crate::context::{Notice, Packet, Peer, Port};
use crate::network::Links;

pub(crate) struct Contacts {
    pub(super) rank: usize,
    pub(crate) hosts: Arc<Hosts>,
    pub(super) ports: Vec<Port>,
    /// The sockets to the other ranks of this host.
    pub(super) peers: Vec<Option<Arc<Peer>>>,
    /// `None` for a team that never leaves shared memory.
    pub(crate) links: Option<Arc<Links>>,
}

impl Contacts {
    pub(super) fn packet_for(&self, rank: usize, notice: Notice) -> Packet {
        Packet::Team { port: self.ports[rank], from: self.rank, notice }
    }

    /// The links, if `rank` is on another host.
    pub(super) fn links_to(&self, rank: usize) -> Option<&Links> {
        self.links.as_deref().filter(|_| self.hosts.place_beside(self.rank, rank).is_none())
    }

    pub(super) fn tell(&self, rank: usize, notice: &Notice) {
        if let Some(peer) = &self.peers[rank] {
            peer.send(&self.packet_for(rank, notice.clone()));
        } else if let Some(links) = self.links_to(rank) {
            links.tell(rank, notice);
        }
    }

    pub(super) fn is_leader(&self) -> bool {
        self.hosts.place_of(self.rank) == 0
    }

    /// If this rank leads its host, the leaders before and after it. Each leader watches those two,
    /// so a host's death is noticed whether or not any data was ever sent to it.
    pub(super) fn watch_ring(&self) -> impl Iterator<Item = usize> {
        let (host, count) = (self.hosts.host_of(self.rank), self.hosts.count());
        let sides = if self.is_leader() { (count - 1).min(2) } else { 0 };
        [host + 1, host + count - 1]
            .map(|host| self.hosts.leaders[host % count])
            .into_iter()
            .take(sides)
    }
}
