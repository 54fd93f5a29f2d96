//! The shim's handles on the order of callbacks. [`crate::order`] has the rules.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::Team;
use crate::base::fork::ForkGuard;
use crate::base::id::TeamId;
use crate::call::origin::{CallbackId, Caller};
use crate::call::owner::NoOwner;
use crate::context::Context;
use crate::order::Order;
use crate::order::callbacks::CallbackWait;
use crate::order::membership::CallRef;
use crate::progress::lane::Mode;
use crate::progress::request::{Completion, Request};

/// A collective that has a future. It keeps neither its tensors nor its team alive.
#[derive(Clone)]
pub struct FutureRoot {
    call: CallRef,
    order: Arc<Mutex<Order>>,
    context: Weak<Context>,
    fork_guard: ForkGuard,
}

/// A callback's place among the collectives. Dropping this says that the callback has returned,
/// and must not happen under an engine lock.
pub struct Reservation {
    id: CallbackId,
    root: FutureRoot,
}

impl Team {
    /// `request` must be a collective of this team.
    pub fn future_root(&self, request: &Request) -> FutureRoot {
        self.root_of(request.completion.clone())
    }

    /// The same for the collective that [`Team::try_run`] has run as number `sequence`.
    pub fn finished_root(&self, sequence: u64) -> FutureRoot {
        let completion = Arc::<Completion>::default();
        completion.set_sequence(sequence);
        completion.end(Box::new(NoOwner(None)), Ok(None));
        self.root_of(completion)
    }

    fn root_of(&self, completion: Arc<Completion>) -> FutureRoot {
        let call = CallRef { group: self.membership.clone(), completion };
        let context = self.context.clone();
        FutureRoot { call, order: self.order.clone(), context, fork_guard: self.fork_guard }
    }
}

impl FutureRoot {
    /// Reserves a place for a callback that `caller` attaches now. If it is not `is_seen`, the
    /// place is for completing the future.
    pub fn reserve(&self, is_seen: bool, caller: Caller) -> Reservation {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let id = LAST_ID.fetch_add(1, Relaxed) + 1;
        self.update(|order, now| order.reserve(id, self.call.clone(), is_seen, caller, now));
        Reservation { id, root: self.clone() }
    }

    /// In a forked child the order is the parent's, and may be locked for good.
    fn update<T>(&self, change: impl FnOnce(&mut Order, Instant) -> T) -> Option<T> {
        self.fork_guard.is_current().then(|| change(&mut self.order.lock(), Instant::now()))
    }

    /// Lets a group's collectives go on after a change in their order.
    fn poll(&self, group: TeamId) {
        let context = self.context.upgrade().filter(|_| self.fork_guard.is_current());
        let team = context.as_ref().and_then(|context| context.teams.team(group));
        team.inspect(|team| team.lanes()[0].post(Mode::Background, |_| ()));
    }
}

impl Reservation {
    /// What its calls name as their [`Caller`].
    pub fn id(&self) -> CallbackId {
        self.id
    }

    /// Its future is complete. `start` runs when its turn has come, under an engine lock.
    pub fn ready(&self, start: impl FnOnce() + Send + 'static) {
        self.root.update(|order, now| order.ready(self.id, Box::new(start), now));
    }

    /// It runs at once, as its future was complete when it was attached.
    pub fn start(&self) {
        self.root.update(|order, now| order.start(self.id, now));
    }

    /// Says whether C++ callbacks may be running within it. Gives the old value.
    pub fn set_runs_unseen(&self, runs_unseen: bool) -> bool {
        self.root.update(|order, _| order.set_runs_unseen(self.id, runs_unseen)) == Some(true)
    }

    /// Says that it waits for a call that it did not post.
    pub fn begin_wait(&self, awaited: &FutureRoot, has_limit: bool) {
        let wait = CallbackWait { call: awaited.call.clone(), has_limit };
        self.root.update(|order, now| order.set_wait(self.id, Some(wait), now));
        awaited.poll(awaited.call.group.id);
    }

    /// Says that it goes on.
    pub fn end_wait(&self) {
        self.root.update(|order, now| order.set_wait(self.id, None, now));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let groups = self.root.update(|order, now| order.finish(self.id, now));
        groups.into_iter().flatten().for_each(|group| self.root.poll(group));
    }
}
