//! Keeps memory alive that UCX may still read although the call that sent it has failed.
//!
//! UCX cannot cancel a send. If one reads the caller's memory when its call fails, it becomes a
//! [`Loan`], and whatever owns that memory is handed to the loan in place of being freed.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::buffer::Buffer;
use crate::base::id::TeamId;

/// Something that keeps memory alive until it is dropped, which may happen on any thread and under
/// an engine lock.
pub(crate) type Retained = Arc<dyn Send + Sync>;

static LOANS: Mutex<Vec<Weak<Loan>>> = Mutex::new(Vec::new());

/// How many loans exist, so that freeing memory takes no lock while no call has failed.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The memory of one send that a failed call has left with UCX.
pub(crate) struct Loan {
    team_id: TeamId,
    addresses: Range<usize>,
    retained: Mutex<Vec<Retained>>,
}

fn addresses(data: Buffer<'_>) -> Range<usize> {
    data.as_ptr().addr()..data.as_ptr().addr() + data.len()
}

impl Loan {
    pub(crate) fn new(team_id: TeamId, data: Buffer<'_>) -> Arc<Self> {
        let loan =
            Arc::new(Self { team_id, addresses: addresses(data), retained: Mutex::default() });
        let mut loans = LOANS.lock();
        loans.retain(|loan| loan.strong_count() > 0);
        loans.push(Arc::downgrade(&loan));
        // Pairs with the load in `retain`.
        COUNT.fetch_add(1, Ordering::Release);
        loan
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Ordering::Release);
    }
}

/// Gives what `owner` returns to the loans that overlap `data`. It is called only if there are any.
pub(super) fn retain_memory(data: Buffer<'_>, owner: impl FnOnce() -> Option<Retained>) {
    let Range { start, end } = addresses(data);
    retain(|loan| loan.addresses.start < end && start < loan.addresses.end, owner);
}

/// The same for the loans of a team.
pub(crate) fn retain_for_team(team_id: TeamId, owner: impl FnOnce() -> Option<Retained>) {
    retain(|loan| loan.team_id == team_id, owner);
}

fn retain(is_affected: impl Fn(&Loan) -> bool, owner: impl FnOnce() -> Option<Retained>) {
    if COUNT.load(Ordering::Acquire) == 0 {
        return;
    }
    // Dropping a loan may free memory, which comes here again. So the list is unlocked first.
    let mut loans = Vec::from_iter(LOANS.lock().iter().filter_map(Weak::upgrade));
    loans.retain(|loan| is_affected(loan));
    if let Some(retained) = (!loans.is_empty()).then(owner).flatten() {
        loans.iter().for_each(|loan| loan.retained.lock().push(retained.clone()));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::memory::buffer::Scratch;

    #[test]
    fn scratch_memory_lives_as_long_as_a_loan_of_any_part_of_it() {
        let (lent, other) = (Scratch::new(vec![7; 64]), Scratch::zeroed(64));
        let loan = Loan::new(TeamId::MAX, lent.buffer().part(60, 4));
        drop(other);
        assert_eq!(loan.retained.lock().len(), 0);
        drop(lent);
        assert_eq!(loan.retained.lock().len(), 1);
    }

    #[test]
    fn an_owner_is_released_with_the_last_loan_of_its_team() {
        let (team_id, memory, owner) = (TeamId::MAX - 1, Scratch::zeroed(8), Arc::new(()));
        retain_for_team(team_id, || panic!("nothing is lent"));
        let mut loans =
            vec![Loan::new(team_id, memory.buffer()), Loan::new(team_id, memory.buffer())];
        retain_for_team(team_id - 1, || panic!("that team has lent nothing"));
        retain_for_team(team_id, || Some(owner.clone()));
        loans.pop();
        assert!(Arc::strong_count(&owner) > 1);
        loans.pop();
        // Another test may be looking through the list.
        while Arc::strong_count(&owner) > 1 {
            std::thread::yield_now();
        }
    }
}
