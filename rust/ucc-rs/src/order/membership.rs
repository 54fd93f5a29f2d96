//! The groups and calls that callbacks refer to, and the [`Origin`] that follows from them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::base::id::TeamId;
use crate::call::origin::Origin;
use crate::progress::request::Completion;

/// This process's view of one group.
pub(crate) struct Membership {
    pub(crate) id: TeamId,
    pub(super) rank: usize,
    /// Each rank's process, and the number that it has for this group.
    pub(super) members: Arc<[(u128, TeamId)]>,
    /// What [`Origin::SharedGroup`] calls each other group here, once that has been worked out.
    shared_ids: Mutex<HashMap<TeamId, Option<TeamId>>>,
    pub(super) is_active: AtomicBool,
}

impl Membership {
    pub(crate) fn new(rank: usize, members: Arc<[(u128, TeamId)]>) -> Self {
        let (id, is_active) = (members[rank].1, AtomicBool::new(false));
        Self { id, rank, members, shared_ids: Mutex::default(), is_active }
    }

    /// While this is false, the program's calls need not go through the order at all.
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    fn shared_id(&self, other: &Self) -> Option<TeamId> {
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
    pub(super) fn is_held_on(&self, group: TeamId) -> bool {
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
