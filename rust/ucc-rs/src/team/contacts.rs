//! How a rank reaches the other members with its notices.

use std::sync::Arc;

use crate::base::host_map::HostMap;
use crate::base::id::TeamId;
use crate::context::message::Notice;
use crate::transport::local::connection::{Connection, Packet};
use crate::transport::ucx::team::UcxTeam;

pub(crate) struct Contacts {
    pub(super) rank: usize,
    pub(crate) hosts: Arc<HostMap>,
    pub(super) team_ids: Vec<TeamId>,
    /// The sockets to the other ranks of this host.
    pub(super) peers: Vec<Option<Arc<Connection>>>,
    /// `None` for a team that never leaves shared memory.
    pub(crate) ucx: Option<Arc<UcxTeam>>,
}

impl Contacts {
    pub(super) fn packet_for(&self, rank: usize, notice: &Notice) -> Packet {
        Packet::Team { team_id: self.team_ids[rank], from: self.rank, message: notice.encode() }
    }

    /// The links, if `rank` is on another host.
    pub(super) fn ucx_to(&self, rank: usize) -> Option<&UcxTeam> {
        self.ucx.as_deref().filter(|_| self.hosts.local_peer(self.rank, rank).is_none())
    }

    pub(super) fn tell(&self, rank: usize, notice: &Notice) {
        if let Some(peer) = &self.peers[rank] {
            peer.send(&self.packet_for(rank, notice));
        } else if let Some(ucx) = self.ucx_to(rank) {
            ucx.send_control(rank, &notice.encode());
        }
    }

    pub(super) fn is_leader(&self) -> bool {
        self.hosts.local_rank(self.rank) == 0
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
