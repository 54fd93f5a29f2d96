//! A group of processes that communicate.

pub(crate) mod absence;
pub(crate) mod blame;
mod blocking;
pub(crate) mod bootstrap;
mod collectives;
mod contacts;
pub(crate) mod describe;
mod dispatch;
#[cfg(all(test, not(loom)))]
pub(crate) mod fuzz;
pub(crate) mod health;
mod queue;
pub(crate) mod reservation;
pub(crate) mod roster;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::bootstrap::rendezvous::Store;
use self::bootstrap::{EngineChoice, Formed, Registration};
use self::collectives::Collectives;
use self::health::Health;
use self::queue::CallQueue;
use self::roster::Call;
use crate::base::counter::TrafficCounter;
use crate::base::error::{Error, ErrorKind};
use crate::base::fork::ForkGuard;
use crate::base::settings::Engine;
use crate::call::origin::Caller;
use crate::call::owner::{Owner, Plan};
use crate::context::ContextGuard;
use crate::context::message::{Notice, Status};
use crate::context::team_table::TeamHandle;
use crate::memory::buffer::Buffer;
use crate::order::membership::Membership;
use crate::order::{Order, Posted, STALL_TIME};
use crate::p2p::Messages;
use crate::p2p::transfer::Transfer;
use crate::progress::lane::{Lane, Mode, PendingCall};
use crate::progress::request::{Completion, Request, in_forked_child};

const NETWORK_HINT: &str = "If that rank is running, UCX has no working path to it: name an interface that connects the hosts in UCX_NET_DEVICES, and check the firewall.";

/// One rank's description of the team to form.
#[derive(Clone, Debug)]
pub struct TeamSpec {
    /// What errors call the team.
    pub name: String,
    /// This process's place in the team.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// What errors call each rank. If this is empty, its rank in the team.
    pub global_ranks: Vec<usize>,
    /// How long forming may take, and how long a call may wait for another rank.
    pub timeout: Duration,
    /// Overrides `UCC_RS_ENGINE`.
    pub engine: Option<Engine>,
    /// Overrides `UCC_RS_DETERMINISTIC`.
    pub deterministic: Option<bool>,
}

impl TeamSpec {
    fn global(&self, rank: usize) -> usize {
        self.global_ranks.get(rank).copied().unwrap_or(rank)
    }

    fn check(&self) -> Result<(), Error> {
        let Self { rank, size, .. } = self;
        if rank < size {
            return Ok(());
        }
        let message = format!("the rank is {rank}, but it must be less than the size, {size}.");
        Err(Error::new(ErrorKind::Invalid, message))
    }
}

/// This process's membership of a group. Dropping it closes it.
///
/// Collectives run in the order in which they were posted, and every rank must post the same ones.
/// Messages run beside them. After a mismatch, a timeout or the loss of a rank, every call fails.
pub struct Team {
    core: Arc<Core>,
    /// `None` once closed.
    registration: Mutex<Option<Registration>>,
    chosen: EngineChoice,
    shm_traffic: Arc<TrafficCounter>,
    timeout: Mutex<Duration>,
    order: Arc<Mutex<Order>>,
    membership: Arc<Membership>,
    drain_began: OnceLock<Instant>,
    is_draining: AtomicBool,
    fork_guard: ForkGuard,
}

/// The part of a team that its context shares.
struct Core {
    health: Arc<Health>,
    collectives: Arc<Lane<Collectives>>,
    messages: Arc<Lane<Messages>>,
}

impl Team {
    /// Joins a team. It returns when every rank has called it with the same store.
    pub fn form(spec: TeamSpec, store: &dyn Store) -> Result<Self, Error> {
        Self::form_in(ContextGuard::shared(), &spec, store)
    }

    fn form_in(
        context: Result<Arc<ContextGuard>, Error>,
        spec: &TeamSpec,
        store: &dyn Store,
    ) -> Result<Self, Error> {
        let place = || format!("forming group {:?}", spec.name);
        let Formed { registration, health, host, route, chosen, wait_policy, membership } =
            bootstrap::run(spec, store, context).map_err(|error| error.at(place()))?;
        let (health, context, shm_traffic) =
            (Arc::new(health), &registration.guard.context, Arc::<TrafficCounter>::default());
        let (order, membership) = (context.order.clone(), Arc::new(membership));
        let queue = CallQueue::new(health.clone(), order.clone(), membership.clone());
        let collectives =
            Collectives::new(health.clone(), queue, host.clone(), route, shm_traffic.clone());
        let messages = Messages::new(health.clone(), host, shm_traffic.clone());
        let core = Arc::new(Core {
            health,
            collectives: Arc::new(Lane::new(
                collectives,
                Arc::downgrade(&context.reactor),
                wait_policy,
            )),
            messages: Arc::new(Lane::new(messages, Arc::downgrade(&context.reactor), wait_policy)),
        });
        context.teams.attach(registration.team_id, core.clone());
        let team = Self {
            core,
            registration: Mutex::new(Some(registration)),
            chosen,
            shm_traffic,
            timeout: Mutex::new(spec.timeout),
            order,
            membership,
            drain_began: OnceLock::new(),
            is_draining: AtomicBool::new(false),
            fork_guard: ForkGuard::current(),
        };
        team.try_network(store).map_err(|error| error.at(place()))?;
        log::info!("rank {} of {} has joined group {:?}", spec.rank, spec.size, spec.name);
        Ok(team)
    }

    /// Opens the watch ring and passes a barrier, so that a bad network shows when the team forms.
    ///
    /// A rank that passes it first may fail the team at once. The slower ranks then form too, and
    /// their first call raises, so that all go through the same program.
    fn try_network(&self, store: &dyn Store) -> Result<(), Error> {
        let Core { health, collectives, .. } = &*self.core;
        let Some(ucx) = &health.contacts.ucx else { return Ok(()) };
        health.contacts.watch_ring().for_each(|rank| ucx.watch(rank));
        let (completion, timeout) = (Arc::<Completion>::default(), *self.timeout.lock());
        collectives.post(Mode::Blocking, |driver| driver.push_first(timeout, &completion));
        let request = Request::new(collectives.clone(), completion);
        while !request.wait(Duration::from_millis(100)) {
            if store.interrupted() {
                self.abort();
                return Err(Error::new(ErrorKind::Interrupted, "interrupted."));
            }
        }
        match (request.outcome(), health.failure()) {
            (Some(Err(_)), Some(cause)) if !health.left_a_formed_team() => match cause.kind() {
                ErrorKind::Closed => Err(cause.clone()),
                kind => Err(Error::new(kind, format!("{cause} {NETWORK_HINT}"))),
            },
            _ => Ok(()),
        }
    }

    /// Posts a collective, which errors will call `name`. `timeout` overrides the team's.
    pub fn post(
        &self,
        name: &'static str,
        plan: Box<dyn Plan>,
        timeout: Option<Duration>,
        mode: Mode,
    ) -> Request {
        let lane = &self.core.collectives;
        let completion = Arc::<Completion>::default();
        if let Err(error) = self.admit(name) {
            completion.end(plan, Err(error));
            return Request::new(lane.clone(), completion);
        }
        let timeout = timeout.unwrap_or_else(|| *self.timeout.lock());
        let caller = plan.caller();
        let call = Posted::new(name, Some(plan), timeout, &completion);
        lane.post(mode, |driver| driver.queue.push(call, caller));
        Request::new(lane.clone(), completion)
    }

    /// Takes the place of a collective whose arguments this rank has rejected.
    ///
    /// If every rank refuses, the team goes on. Otherwise it fails on all of them, so that the
    /// others' call never pairs up with this rank's next.
    pub fn refuse(&self, name: &'static str) {
        self.refuse_from(name, Caller::Program);
    }

    /// As [`Team::refuse`], in the place of `caller`.
    pub fn refuse_from(&self, name: &'static str, caller: Caller) {
        if self.admit(name).is_ok() {
            let call = Posted::new(name, None, *self.timeout.lock(), &Arc::default());
            self.core.collectives.post(Mode::Background, |driver| driver.queue.push(call, caller));
        }
    }

    /// Sends `data` to `peer`. Messages with one peer and tag arrive in the order of posting.
    ///
    /// # Safety
    ///
    /// `data` must live until `owner` is told of the end.
    pub unsafe fn send(
        &self,
        data: Buffer<'_>,
        peer: usize,
        tag: u32,
        owner: Box<dyn Owner>,
        mode: Mode,
    ) -> Request {
        // SAFETY: the caller's promise.
        unsafe {
            self.post_message(
                "send",
                |sequence| Call::Send { sequence, peer, tag },
                data,
                owner,
                mode,
            )
        }
    }

    /// Receives a message of exactly the size of `data`, from `peer` or from any rank.
    ///
    /// # Safety
    ///
    /// `data` must live until `owner` is told of the end.
    pub unsafe fn recv(
        &self,
        data: Buffer<'_>,
        peer: Option<usize>,
        tag: u32,
        owner: Box<dyn Owner>,
        mode: Mode,
    ) -> Request {
        // SAFETY: the caller's promise.
        unsafe {
            self.post_message(
                "recv",
                |sequence| Call::Recv { sequence, peer, tag },
                data,
                owner,
                mode,
            )
        }
    }

    unsafe fn post_message(
        &self,
        name: &str,
        call: impl FnOnce(u64) -> Call,
        data: Buffer<'_>,
        owner: Box<dyn Owner>,
        mode: Mode,
    ) -> Request {
        let lane = &self.core.messages;
        let completion = Arc::<Completion>::default();
        if let Err(error) = self.admit(name) {
            completion.end(owner, Err(error));
            return Request::new(lane.clone(), completion);
        }
        let timeout = *self.timeout.lock();
        lane.post(mode, |driver| {
            let call = call(driver.posted + 1);
            // SAFETY: the caller's promise.
            driver.push(unsafe { Transfer::new(call, data, timeout, owner, completion.clone()) });
        });
        Request::new(lane.clone(), completion)
    }

    /// Whether a new call may go to its lane at all.
    #[inline]
    fn admit(&self, name: &str) -> Result<(), Error> {
        if !self.fork_guard.is_current() {
            Err(in_forked_child().at(name))
        } else if self.is_draining.load(Relaxed) {
            let place = format!("{name} on group {:?}", self.core.health.roster.name.lock());
            Err(Error::new(ErrorKind::Closed, "the group was destroyed.").at(place))
        } else {
            Ok(())
        }
    }

    /// Changes the timeout of later calls.
    pub fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock() = timeout;
        *self.core.health.devices.timeout.lock() = timeout;
    }

    /// Changes what errors call the team.
    pub fn set_name(&self, name: &str) {
        name.clone_into(&mut self.core.health.roster.name.lock());
    }

    /// Why the team takes no more calls, if it does not.
    pub fn error(&self) -> Option<Error> {
        self.core.health.failure().cloned()
    }

    /// Fails the team. Its pending calls have ended when this returns.
    pub fn abort(&self) {
        if self.fork_guard.is_current() {
            self.core.end_calls(self.core.health.fail(blame::aborted(&self.core.health.roster)));
        }
    }

    /// Takes no more calls, and waits at most `limit` for the pending ones. True if none is left.
    ///
    /// Callbacks first get a moment to post their calls. Receives that no message has matched by
    /// then are cancelled.
    pub fn drain(&self, limit: Duration) -> bool {
        self.drain_from(limit, Caller::Program)
    }

    /// As [`Team::drain`]. A callback waits for no callbacks, since it would wait for itself.
    pub fn drain_from(&self, limit: Duration, caller: Caller) -> bool {
        if !self.fork_guard.is_current() {
            return true;
        }
        let start = Instant::now();
        let began = *self.drain_began.get_or_init(|| start);
        let awaits_callbacks = || {
            self.core.collectives.lock().queue.has_held_calls()
                || caller.callback().is_none()
                    && began.elapsed() < STALL_TIME
                    && self.order.lock().has_entries(self.membership.id)
        };
        let is_drained = || {
            if awaits_callbacks() {
                return false;
            }
            if !self.is_draining.swap(true, Relaxed) {
                self.core.messages.post(Mode::Background, Messages::stop_receiving);
            }
            self.core.lanes().iter().all(|lane| lane.lock().is_idle())
                && self.core.health.offload.is_idle()
                && self.is_flushed()
        };
        while !is_drained() {
            let waited = start.elapsed();
            if waited >= limit {
                return false;
            }
            std::thread::sleep((waited / 4).max(Duration::from_micros(100)).min(limit - waited));
        }
        true
    }

    /// Waits, up to the timeout, for the device to do what peers need of calls that have ended.
    pub fn await_device(&self) {
        let (start, limit) = (Instant::now(), *self.timeout.lock());
        while self.fork_guard.is_current() && !self.is_flushed() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn is_flushed(&self) -> bool {
        self.core.health.failure().is_some() || self.core.health.devices.is_flushed()
    }

    /// Why calls on a device may have no result although they ended well, if that is so.
    pub fn async_error(&self) -> Option<&Error> {
        self.core.health.devices.async_error.get()
    }

    /// Leaves the team and frees its resources. Calls that are still pending fail.
    pub fn close(&self) {
        if self.fork_guard.is_current() {
            let mut registration = self.registration.lock();
            self.core.end_calls(self.core.health.close());
            if registration.is_some() {
                self.core.health.await_farewells();
            }
            *registration = None;
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.close();
        // Only a forked child still has its seat, and must not touch the parent's context.
        std::mem::forget(self.registration.get_mut().take());
    }
}

impl Core {
    fn end_calls(&self, cause: &Error) {
        self.lanes().iter().for_each(|lane| lane.lock().fail(cause.clone()));
        self.health.offload.join();
    }
}

impl TeamHandle for Core {
    fn lanes(&self) -> [Arc<Lane>; 2] {
        [self.collectives.clone(), self.messages.clone()]
    }

    fn poll_collectives(&self) {
        self.collectives.post(Mode::Background, |_| ());
    }

    fn answer_roll_call(&self, asker: usize, waiting_in: Option<PendingCall>) {
        let (posted, collective) = {
            let collectives = self.collectives.lock();
            (collectives.entered(), collectives.queue.last_call())
        };
        let message = self.messages.lock().last_call;
        let last = if self.health.was_last_call_a_message() { message } else { collective };
        let last_call = last.map(|call| self.health.roster.short(call));
        if asker < self.health.roster.size() {
            self.health
                .contacts
                .tell(asker, &Notice::Status(Status { posted, last_call, waiting_in }));
        }
    }

    fn warn(&self, cause: &Error) {
        self.health.warn(cause);
    }

    fn hear(&self, from: usize, notice: &Notice) {
        match *notice {
            _ if from >= self.health.roster.size() => {}
            Notice::Vote(message) => {
                self.collectives.post(Mode::Blocking, |driver| driver.queue.receive(from, message));
            }
            _ => self.health.acknowledge(from, notice),
        }
    }

    fn relay(&self) {
        self.health.relay();
    }
}
