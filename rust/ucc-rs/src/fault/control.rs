//! What the failure detectors of a team's ranks tell each other.

use serde::{Deserialize, Serialize};

use crate::base::error::Error;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ControlMessage {
    /// The first message on a connection between hosts: tell the sender when you leave.
    Subscribe,
    /// The sender takes no further part in the team.
    Leave(Departure),
    /// Between hosts: the sender has the receiver's `Leave`, and so all that was sent before it.
    LeaveAck,
    /// Another team of the sender has failed, which explains it if the sender leaves soon.
    OtherTeamFailed(Error),
    /// The team's first fault, on its way to every rank.
    RelayedFault { rank: usize, reason: LossReason },
    /// Asks for a [`ControlMessage::Status`].
    StatusQuery(Purpose),
    /// The answer to a `StatusQuery`.
    Status(Status, Connections),
    /// Between leaders: `asker` wants every rank's status, for the `number`th time.
    RelayedQuery { asker: usize, number: u64, purpose: Purpose },
    /// The sender had that query first from the receiver, and will send its answers there.
    QueryTaken { asker: usize },
    /// The answer of `rank`, on its way back to `asker`.
    RelayedStatus { asker: usize, rank: usize, status: Status, connections: Connections },
    /// Asks for a [`ControlMessage::Stack`]. The receiver also prints it, unless for an inspection.
    StackQuery(Purpose),
    /// The sender's Python stacks, or why it has none to give.
    Stack(String),
}

/// Why a rank asks others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Timeout,
    Stall,
    /// For `ucc-rs status`.
    Inspection,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Departure {
    /// Whether the rank knew of any that had passed the barrier that ends the bootstrap.
    pub(crate) is_formed: bool,
    /// How many of the team's collectives the rank completed.
    pub(crate) finished: u64,
    /// The first cause, if it left because the team failed.
    pub(crate) cause: Option<Error>,
}

/// Why a rank takes no further part in a team.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum LossReason {
    Left(Departure),
    /// Its socket closed with no `Leave` before.
    Died,
    /// UCX's connection to it failed, for this reason.
    Unreachable(String),
}

impl LossReason {
    pub(super) fn departure(&self) -> Option<&Departure> {
        match self {
            Self::Left(departure) => Some(departure),
            _ => None,
        }
    }

    /// False if the rank left in good order.
    pub(super) fn is_fault(&self) -> bool {
        self.departure().is_none_or(|departure| departure.cause.is_some())
    }

    /// Call 0 is the barrier that ends the bootstrap. A rank that left in good order has passed it.
    pub(super) fn has_finished(&self, sequence: u64) -> bool {
        match self.departure() {
            Some(departure) if departure.finished > 0 => departure.finished >= sequence,
            _ => sequence == 0 && !self.is_fault(),
        }
    }
}

/// How far a rank has got.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    /// How many collectives it has posted on this team.
    pub(crate) posted: u64,
    /// Its last call on this team.
    pub(crate) last_call: Option<String>,
    /// A call that it has pending, on any team.
    pub(crate) waiting_in: Option<PendingCall>,
    /// Whether it runs Python.
    pub(crate) has_stack: bool,
    /// All that it has to say, which `status::report` decodes.
    pub(crate) report: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PendingCall {
    pub(crate) call: String,
    /// The global rank that it waits for, if it waits for just one.
    pub(crate) peer: Option<usize>,
}

/// What a rank can say about the others. It tells a stopped rank from one that has finished and
/// gone, since neither answers a query.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Connections {
    /// Ranks that would have told it if they had left, and have not.
    pub(crate) present: Vec<usize>,
    /// Whether some rank has told it of leaving in good order.
    pub(crate) has_seen_exit: bool,
}
