//! A team's control channel: the small messages that ranks exchange beside their data.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::local::connection::{Connection, Packet};
use super::ucx::team::UcxTeam;
use crate::base::error::{Error, Result};
use crate::base::host_map::HostMap;
use crate::base::id::{ProcessId, TeamId};
use crate::fault::control::ControlMessage;
use crate::memory::segment::Segment;
use crate::order::vote::VoteMessage;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum TeamMessage {
    /// Comes with the descriptor of the sender's segment.
    Segment,
    /// The sender has mapped the receiver's segment, and closed the descriptor.
    Mapped,
    Vote(VoteMessage),
    Fault(ControlMessage),
    /// While the team forms, to a neighbour in its tree.
    Table(Piece),
    /// The same: the team will not form, for this cause.
    GaveUp(Error),
}

/// Part of a table that may be larger than a packet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub(crate) bytes: Vec<u8>,
    pub(crate) is_last: bool,
}

impl TeamMessage {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("messages hold only plain data")
    }
}

/// What the progress thread has for a team. A sender's rank is not checked yet.
pub(crate) enum Delivery {
    Message(usize, TeamMessage),
    Segment(usize, Result<Segment>),
    /// Some process of this host has connected.
    Connected,
    /// This process has closed its socket. All its messages were delivered before.
    Disconnected(ProcessId),
    /// Some UCX endpoint has failed.
    EndpointLost,
}

pub(crate) struct ControlChannel {
    pub(crate) rank: usize,
    pub(crate) hosts: Arc<HostMap>,
    /// Each rank's process, and the number that it has for this team.
    pub(crate) members: Arc<[(ProcessId, TeamId)]>,
    /// The sockets to the other ranks of this host.
    pub(crate) sockets: Vec<Option<Arc<Connection>>>,
    /// `None` for a team that never leaves shared memory.
    pub(crate) ucx: Option<Arc<UcxTeam>>,
}

impl ControlChannel {
    pub(crate) fn packet_for(&self, rank: usize, message: &TeamMessage) -> Packet {
        Packet::Team { team_id: self.members[rank].1, from: self.rank, message: message.encode() }
    }

    /// The team's UCX connections, if `rank` is on another host.
    pub(crate) fn ucx_to(&self, rank: usize) -> Option<&Arc<UcxTeam>> {
        self.ucx.as_ref().filter(|_| self.hosts.local_peer(self.rank, rank).is_none())
    }

    pub(crate) fn send(&self, rank: usize, message: &TeamMessage) {
        match (&self.sockets[rank], self.ucx_to(rank), message) {
            (Some(socket), ..) => socket.send(&self.packet_for(rank, message)),
            // Connecting sends this one.
            (_, Some(ucx), TeamMessage::Fault(ControlMessage::Subscribe)) => ucx.watch(rank),
            (_, Some(ucx), _) => ucx.send_control(rank, &message.encode()),
            _ => {}
        }
    }
}
