//! What processes tell each other beside the data.

use serde::{Deserialize, Serialize};

use crate::base::error::Error;
use crate::order::vote::VoteMessage;
use crate::progress::lane::PendingCall;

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
    pub(crate) waiting_in: Option<PendingCall>,
}

impl Notice {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("notices hold only plain data")
    }
}
