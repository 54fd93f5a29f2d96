//! The teams to close before the process exits.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use crate::base::fork::ForkGuard;
use crate::call::origin::Caller;
use crate::fault::timing::{EXIT_GRACE, FAILED_EXIT_GRACE};
use crate::team::Team;

/// A forked child chains a list of its own to its parent's, whose lock it may have inherited held.
struct List {
    owner: ForkGuard,
    teams: Mutex<Vec<Weak<Team>>>,
    of_child: OnceLock<Box<List>>,
}

fn lock_list() -> MutexGuard<'static, Vec<Weak<Team>>> {
    static FIRST: OnceLock<Box<List>> = OnceLock::new();
    let new =
        || List { owner: ForkGuard::current(), teams: <_>::default(), of_child: OnceLock::new() };
    let mut list = FIRST.get_or_init(|| new().into());
    while !list.owner.is_current() {
        list = list.of_child.get_or_init(|| new().into());
    }
    list.teams.lock()
}

impl Team {
    /// Makes this one of the [`open_teams`] until it is dropped or [`Team::close_and_unlist`]ed.
    pub fn into_listed(self) -> Arc<Self> {
        let team = Arc::new(self);
        lock_list().push(Arc::downgrade(&team));
        team
    }

    /// Closes the team, and tells whether it was the last open one.
    pub fn close_and_unlist(&self) -> bool {
        self.close();
        let mut list = lock_list();
        let was_listed = list.iter().any(|team| std::ptr::eq(team.as_ptr(), self));
        list.retain(|team| team.strong_count() > 0 && !std::ptr::eq(team.as_ptr(), self));
        was_listed && list.is_empty()
    }
}

/// The listed teams of this process. A forked child has none of its parent's.
pub fn open_teams() -> Vec<Arc<Team>> {
    lock_list().iter().filter_map(Weak::upgrade).collect()
}

/// Closes teams that the user has not shut down, after one short wait for all their pending calls.
pub fn close_after_grace(teams: &[Arc<Team>], program_failed: bool, caller: Caller) {
    let deadline = Instant::now() + if program_failed { FAILED_EXIT_GRACE } else { EXIT_GRACE };
    for team in teams {
        team.drain(deadline.saturating_duration_since(Instant::now()), caller);
    }
    for team in teams {
        if !program_failed {
            team.await_device();
        }
        team.close_and_unlist();
    }
}
