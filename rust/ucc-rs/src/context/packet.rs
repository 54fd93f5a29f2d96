//! What processes tell each other beside the data.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::order::VoteMessage;

/// Random, because pids repeat between containers and ranks between teams.
pub(crate) type ProcessId = u128;

/// The number by which a process knows one of its teams. Each member picks its own.
pub(crate) type Port = u32;

/// All that is needed to connect to a process. It travels only through the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) id: ProcessId,
    /// Proves that the caller has read the store, since anyone on the host can list the sockets.
    pub(crate) token: u128,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Packet {
    /// Wake up: a flag that you wait for has changed.
    Bell,
    /// The first packet of a connection: who calls, and the token of the process that is called.
    Hello { caller: ProcessId, token: u128 },
    /// For the team at `port`, from its rank `from`.
    Team { port: Port, from: usize, notice: Notice },
    /// Comes with the descriptor of the sender's heap of shared tensors.
    Heap,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// Comes with the descriptor of the sender's segment.
    Segment,
    /// The sender has mapped the receiver's segment, and closed the descriptor.
    Mapped,
    /// The sender takes no further part in the team.
    Left(Departure),
    /// Another team of the sender has failed, which explains it if the sender leaves soon.
    Troubled(Error),
    /// From another host: the sender has connected, and wants to hear when the receiver leaves.
    Watching,
    /// From another host: the sender has heard that the receiver left.
    Farewell,
    /// A leader passes on that some member has gone.
    Hearsay(Absentee),
    /// Asks for a [`Notice::Status`].
    RollCall,
    Status(Status),
    /// About letting a call pass a stalled callback.
    Vote(VoteMessage),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Departure {
    /// Whether the rank, or one that it had heard of, had passed the barrier that ends the forming.
    pub(crate) is_formed: bool,
    /// How many of the team's collectives the rank completed.
    pub(crate) finished: u64,
    /// The first cause, if it left because the team failed.
    pub(crate) cause: Option<Error>,
}

/// A member that has gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Absentee {
    pub(crate) rank: usize,
    pub(crate) going: Going,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Going {
    Left(Departure),
    /// Its socket closed without a word.
    Died,
    /// UCX's connection to it failed, for this reason.
    Unreachable(String),
}

/// Where a rank stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    /// How many collectives it has posted on this team.
    pub(crate) posted: u64,
    /// Its last call on this team.
    pub(crate) last_call: Option<String>,
    /// A call that it has pending, on any team.
    pub(crate) waiting_in: Option<Pending>,
}

/// A call that has not ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pending {
    pub(crate) call: String,
    /// The global rank that it waits for, if it waits for just one.
    pub(crate) peer: Option<usize>,
}

impl Pending {
    /// Follows the name of a call that the staging thread has.
    pub(crate) const STAGING: &str = ", whose tensors it is copying or adding up";
}
