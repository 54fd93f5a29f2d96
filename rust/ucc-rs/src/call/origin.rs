//! Where a call came from, in terms that are the same on every rank of its group.

use serde::{Deserialize, Serialize};

use crate::base::id::TeamId;

/// Numbers a callback. Later ones have higher numbers.
pub type CallbackId = u64;

/// The code that posts a collective, or attaches a callback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// No callback that we know of.
    Program,
    /// A callback of a collective's future.
    Callback(CallbackId),
    /// A callback of a send's or a receive's future, which has no place.
    MessageCallback,
    /// A callback of a future that is not ours, within the callback that completes or attaches it.
    /// It counts as the program, since that is who runs it on a rank where it is inline.
    Foreign(Option<CallbackId>),
}

impl Caller {
    /// The callback in whose place it runs.
    pub(crate) fn callback(self) -> Option<CallbackId> {
        match self {
            Self::Callback(id) | Self::Foreign(Some(id)) => Some(id),
            Self::Program | Self::MessageCallback | Self::Foreign(None) => None,
        }
    }
}

/// The part of a signature that says who posted the call.
///
/// A callback is known by the collective whose future it follows, directly or down a chain. That
/// depends neither on when it ran nor on which other callbacks a rank has. What a callback
/// attaches counts as part of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Origin {
    #[default]
    Program,
    /// A callback of this group's call number `sequence`.
    SameGroup { sequence: u32 },
    /// A callback of a call on a group that has all members of this one. `group` is its number in
    /// the process of this group's rank 0.
    SharedGroup { group: TeamId, sequence: u32 },
    /// A callback of a group that some members lack. In a hierarchical reduction each has another
    /// such group, with its own count of calls.
    UnsharedGroup,
    /// A callback of a send or a receive. Ranks do not number those alike.
    Message,
}

impl Origin {
    /// A code below 8, and a word.
    pub(crate) fn pack(self) -> (u8, u64) {
        match self {
            Self::Program => (0, 0),
            Self::SameGroup { sequence } => (1, sequence.into()),
            Self::SharedGroup { group, sequence } => {
                (2, u64::from(group) << 32 | u64::from(sequence))
            }
            Self::UnsharedGroup => (3, 0),
            Self::Message => (4, 0),
        }
    }

    pub(crate) fn unpack(code: u8, word: u64) -> Self {
        let (group, sequence) = ((word >> 32) as u32, word as u32);
        match code {
            0 => Self::Program,
            1 => Self::SameGroup { sequence },
            2 => Self::SharedGroup { group, sequence },
            3 => Self::UnsharedGroup,
            _ => Self::Message,
        }
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Program => write!(f, "the program itself"),
            Self::SameGroup { sequence: 0 } => write!(f, "a callback of a later call"),
            Self::SameGroup { sequence } => write!(f, "a callback of call #{sequence}"),
            Self::SharedGroup { sequence: 0, .. } | Self::UnsharedGroup => {
                write!(f, "a callback of a call on another group")
            }
            Self::SharedGroup { sequence, .. } => {
                write!(f, "a callback of call #{sequence} on another group")
            }
            Self::Message => write!(f, "a callback of a send or a receive"),
        }
    }
}
