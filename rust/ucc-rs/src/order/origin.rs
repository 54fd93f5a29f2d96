//! Where a call came from, in terms that are the same on every rank of its group.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::progress::Completion;

/// One process's number for one of its groups. Each member has its own.
pub(crate) type GroupId = u32;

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
    SharedGroup { group: GroupId, sequence: u32 },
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

/// This process's view of one group.
pub(crate) struct Membership {
    pub(crate) id: GroupId,
    pub(super) rank: usize,
    /// Each rank's process, and the number that it has for this group.
    pub(super) members: Vec<(u128, GroupId)>,
    /// What [`Origin::SharedGroup`] calls each other group here, once that has been worked out.
    shared_ids: Mutex<HashMap<GroupId, Option<GroupId>>>,
    pub(super) is_active: AtomicBool,
}

impl Membership {
    pub(crate) fn new(rank: usize, members: Vec<(u128, GroupId)>) -> Self {
        let (id, is_active) = (members[rank].1, AtomicBool::new(false));
        Self { id, rank, members, shared_ids: Mutex::default(), is_active }
    }

    /// While this is false, the program's calls need not go through the order at all.
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    fn shared_id(&self, other: &Self) -> Option<GroupId> {
        *self.shared_ids.lock().entry(other.id).or_insert_with(|| {
            let ids = HashMap::<_, _>::from_iter(other.members.iter().copied());
            let has_all = self.members.iter().all(|(process, _)| ids.contains_key(process));
            has_all.then(|| ids[&self.members[0].0])
        })
    }
}

/// Names a collective, whether it is held back, running or over.
#[derive(Clone)]
pub(crate) struct CallRef {
    pub(crate) group: Arc<Membership>,
    pub(crate) completion: Arc<Completion>,
}

impl CallRef {
    pub(super) fn is_held_on(&self, group: GroupId) -> bool {
        self.group.id == group && self.completion.sequence() == 0 && !self.completion.has_ended()
    }

    /// The origin of what a callback of this call posts on `target`.
    pub(super) fn origin_on(&self, target: &Membership) -> Origin {
        let sequence = self.completion.sequence() as u32;
        if self.group.id == target.id {
            return Origin::SameGroup { sequence };
        }
        let shared = |group| Origin::SharedGroup { group, sequence };
        target.shared_id(&self.group).map_or(Origin::UnsharedGroup, shared)
    }
}

/// An [`Origin`] before it is known which group the call is for.
#[derive(Clone)]
pub(super) enum Source {
    Program,
    Collective(CallRef),
    Message,
}

impl Source {
    pub(super) fn origin_on(&self, target: &Membership) -> Origin {
        match self {
            Self::Program => Origin::Program,
            Self::Collective(call) => call.origin_on(target),
            Self::Message => Origin::Message,
        }
    }

    /// Whether callbacks from these two sources keep the program's order among themselves on
    /// `target`. Those of one group do, and so do any that could have the same origin there.
    pub(super) fn is_ordered_with(&self, other: &Self, target: &Membership) -> bool {
        let (Self::Collective(a), Self::Collective(b)) = (self, other) else { return false };
        a.group.id == b.group.id
            || [a, b].iter().all(|call| call.origin_on(target) == Origin::UnsharedGroup)
    }
}
