//! A group of processes that communicate.

mod arrivals;
pub(crate) mod blocking;
pub(crate) mod bootstrap;
mod collectives;
pub(crate) mod describe;
mod dispatch;
#[cfg(all(test, not(loom)))]
pub(crate) mod fuzz;
mod messages;
pub(crate) mod open_teams;
mod queue;
mod report;
pub(crate) mod reservation;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::bootstrap::cores::Cores;
use self::bootstrap::failure::NETWORK_HINT;
use self::bootstrap::store::Store;
use self::bootstrap::{Bootstrap, EngineChoice, Formed, Registration};
use self::collectives::Collectives;
use self::queue::CallQueue;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fork::ForkGuard;
use crate::base::settings::Engine;
use crate::call::origin::Caller;
use crate::call::owner::Plan;
use crate::context::team_table::{Numbering, TeamHandle};
use crate::context::{Context, ContextGuard};
use crate::fault::blame;
use crate::fault::detector::FaultEvent;
use crate::fault::roster::Roster;
use crate::memory::intra_op;
use crate::memory::stream::Stream;
use crate::order::membership::Membership;
use crate::order::{Order, Posted, STALL_TIME};
use crate::p2p::Messages;
use crate::progress::lane::{Lane, Mode};
use crate::progress::request::{Completion, Request, in_forked_child};
use crate::status::report::{Call, Group, MOST_CALLS};
use crate::transport::control::{Delivery, TeamMessage};
use crate::transport::monitor::Monitor;
use crate::transport::team::TeamState;

/// One rank's description of the team to form.
#[derive(Clone, Debug)]
pub struct TeamSpec {
    /// What errors call the team.
    pub name: String,
    /// This process's rank in the team.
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
}

/// How a team relates to the other groups of a PyTorch job.
#[derive(Clone, Debug, Default)]
pub struct TeamOptions {
    /// For a team that takes members from another, which each of them still holds: their global
    /// ranks there, or `usize::MAX` for a newcomer.
    pub former_ranks: Vec<usize>,
    /// Whether its ranks are numbered apart from those of the process's other teams.
    pub is_standalone: bool,
    /// Whether the program asked for Gloo. Forming may then end in [`ErrorKind::NeedsGloo`].
    pub replaces_gloo: bool,
    /// How many threads this rank means to lend to its blocking calls. Chunks are sized for them.
    pub threads: usize,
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
    context: Weak<Context>,
    timeout: Mutex<Duration>,
    order: Arc<Mutex<Order>>,
    membership: Arc<Membership>,
    is_draining: AtomicBool,
    /// How many cores this rank has to itself.
    cores: usize,
    spreading: intra_op::Tuners,
    fork_guard: ForkGuard,
}

/// The part of a team that its context shares.
struct Core {
    state: Arc<TeamState>,
    collectives: Arc<Lane<Collectives>>,
    messages: Arc<Lane<Messages>>,
    numbering: Numbering,
    stall_time: Option<Duration>,
    drain_began: OnceLock<Instant>,
}

impl Team {
    /// Joins a team. It returns when every rank has called it with the same store.
    pub fn form(spec: TeamSpec, store: &dyn Store) -> Result<Self> {
        Self::form_with(spec, &TeamOptions::default(), store)
    }

    /// The same, with options that all ranks agree on.
    pub fn form_with(spec: TeamSpec, options: &TeamOptions, store: &dyn Store) -> Result<Self> {
        Self::form_in(ContextGuard::shared(), &spec, options, store)
    }

    fn form_in(
        context: Result<Arc<ContextGuard>>,
        spec: &TeamSpec,
        options: &TeamOptions,
        store: &dyn Store,
    ) -> Result<Self> {
        let forming = |error: Error| error.at(format!("forming group {:?}", spec.name));
        let (formed, mut bootstrap) =
            Bootstrap::run(spec, options, store, context).map_err(forming)?;
        let Formed { registration, state, shm, dispatcher, chosen, wait_policy, cores } = formed;
        let (state, context) = (Arc::new(state), &registration.guard.context);
        let members = state.monitor.control.members.clone();
        let (order, membership) = (context.order.clone(), Membership::new(spec.rank, members));
        let membership = Arc::new(membership);
        let queue = CallQueue::new(state.clone(), order.clone(), membership.clone());
        let reactor = Arc::downgrade(&context.reactor);
        let collectives = Collectives::new(state.clone(), queue, shm.clone(), dispatcher);
        let uses_network = state.monitor.control.hosts.count() > 1;
        let collectives =
            Arc::new(Lane::new(collectives, reactor.clone(), wait_policy, uses_network));
        let messages = Messages::new(state.clone(), shm);
        let messages = Arc::new(Lane::new(messages, reactor, wait_policy, uses_network));
        let numbering = match (options.is_standalone, spec.global_ranks.is_empty()) {
            (true, _) => Numbering::Standalone,
            (false, true) => Numbering::World,
            (false, false) => Numbering::Subgroup,
        };
        let (stall_time, drain_began) = (bootstrap.stall_time(), OnceLock::new());
        let core = Core { state, collectives, messages, numbering, stall_time, drain_began };
        let core = Arc::new(core);
        context.teams.attach(registration.team_id, core.clone(), bootstrap.take_inbox());
        // Messages may be waiting in the inbox.
        context.reactor.wake();
        let team = Self {
            core,
            context: Arc::downgrade(context),
            registration: Mutex::new(Some(registration)),
            chosen,
            timeout: Mutex::new(spec.timeout),
            order,
            membership,
            is_draining: AtomicBool::new(false),
            cores,
            spreading: intra_op::Tuners::default(),
            fork_guard: ForkGuard::current(),
        };
        team.try_network(&mut bootstrap).map_err(forming)?;
        log::info!("rank {} of {} has joined group {:?}", spec.rank, spec.size, spec.name);
        Ok(team)
    }

    /// Connects the leaders' ring and passes a barrier, so that a bad network shows at once.
    ///
    /// A rank that passes it first may fail the team at once. The slower ranks then form too, and
    /// their first call raises, so that all go through the same program.
    fn try_network(&self, bootstrap: &mut Bootstrap<'_>) -> Result<()> {
        let (monitor, collectives) = (self.core.monitor(), &self.core.collectives);
        let Some(_) = monitor.control.ucx else { return Ok(()) };
        monitor.handle(FaultEvent::Bootstrapped);
        let (completion, timeout) = (Arc::<Completion>::default(), *self.timeout.lock());
        collectives.post(Mode::Blocking, |driver| driver.push_first(timeout, &completion));
        let request = Request::new(collectives.clone(), completion);
        while !request.wait(Duration::from_millis(100)) {
            match bootstrap.check() {
                Ok(()) => {}
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {
                    self.abort();
                    return Err(cause);
                }
                Err(cause) if monitor.with(|detector, _| detector.is_formed()) => {
                    self.core.end_calls(monitor.fail(cause));
                }
                Err(cause) => {
                    self.core.end_calls(monitor.fail(cause.clone()));
                    return Err(cause);
                }
            }
        }
        let has_failed = matches!(request.outcome(), Some(Err(_)));
        match monitor.failure().filter(|_| has_failed && !monitor.with(|d, _| d.is_formed())) {
            Some(cause) if cause.kind() == ErrorKind::Closed => Err(cause.clone()),
            Some(cause) => Err(Error::new(cause.kind(), format!("{cause} {NETWORK_HINT}"))),
            None => Ok(()),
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
        let (lane, completion) = (&self.core.collectives, Arc::<Completion>::default());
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

    /// Stands in for a collective whose arguments this rank has rejected.
    ///
    /// If every rank refuses, the team goes on. Otherwise it fails on all of them, so that the
    /// others' call never pairs up with this rank's next.
    pub fn refuse(&self, name: &'static str, caller: Caller) {
        if self.admit(name).is_ok() {
            let call = Posted::new(name, None, *self.timeout.lock(), &Arc::default());
            self.core.collectives.post(Mode::Background, |driver| driver.queue.push(call, caller));
        }
    }

    /// Allocates, on this thread, what collectives on `stream` may need. Tells whether they may
    /// reduce on the device.
    pub fn prepare_device(&self, stream: &Arc<dyn Stream>) -> Result<bool> {
        let is_open = self.fork_guard.is_current() && self.core.monitor().failure().is_none();
        let devices = is_open.then(|| self.core.collectives.lock().devices.clone()).flatten();
        let prepared = devices.map_or(Ok(false), |devices| devices.prepare(stream));
        prepared.map_err(|reason| self.core.state.roster.system_error(reason))
    }

    /// Whether a new call may go to its lane at all.
    #[inline]
    fn is_open(&self) -> bool {
        self.fork_guard.is_current() && !self.is_draining.load(Relaxed)
    }

    /// The same, with the reason why not.
    fn admit(&self, name: &str) -> Result<()> {
        if !self.fork_guard.is_current() {
            Err(in_forked_child().at(name))
        } else if self.is_draining.load(Relaxed) {
            let call = format!("{name} on group {:?}", self.core.state.roster.name.lock());
            Err(Error::new(ErrorKind::Closed, "the group was destroyed.").at(call))
        } else {
            Ok(())
        }
    }

    /// Changes the timeout of later calls.
    pub fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock() = timeout;
        *self.core.state.cuda.timeout.lock() = timeout;
    }

    /// How many CPUs this rank may run on, if it has fewer to itself than its `threads`, and the
    /// threads that wait for its calls keep losing whole time slices.
    pub fn crowded_cpus(&self, threads: usize) -> Option<usize> {
        let is_preempted = || self.core.lanes().iter().any(|lane| lane.preemptions.are_frequent());
        (threads > self.cores && self.is_open() && is_preempted())
            .then(|| Cores::mine(threads).affinity.len())
    }

    /// Changes what errors call the team.
    pub fn set_name(&self, name: &str) {
        name.clone_into(&mut self.core.state.roster.name.lock());
    }

    /// Why the team takes no more calls, if it does not.
    pub fn error(&self) -> Option<Error> {
        self.core.monitor().failure().cloned()
    }

    /// Fails the team. Its pending calls have ended when this returns.
    pub fn abort(&self) {
        if self.fork_guard.is_current() {
            self.core.end_calls(self.core.monitor().fail(blame::aborted(&self.core.state.roster)));
        }
    }

    /// Takes no more calls, and waits at most `limit` for the pending ones. True if none is left.
    ///
    /// Callbacks first get a moment to post their calls. Receives that no message has matched by
    /// then are cancelled. A callback waits for no callbacks, since it would wait for itself.
    pub fn drain(&self, limit: Duration, caller: Caller) -> bool {
        if !self.fork_guard.is_current() {
            return true;
        }
        let start = Instant::now();
        let began = *self.core.drain_began.get_or_init(|| start);
        let awaits_callbacks = || {
            self.core.collectives.lock().queue.has_held_calls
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
                && self.core.state.offload.is_idle()
                && self.core.state.device_jobs.is_idle()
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

    /// Waits, up to the timeout, until the peers have all that they need of calls that have ended.
    pub fn await_device(&self) {
        let (start, limit) = (Instant::now(), *self.timeout.lock());
        while self.fork_guard.is_current() && !self.is_flushed() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn is_flushed(&self) -> bool {
        self.core.monitor().failure().is_some() || self.core.state.cuda.is_flushed()
    }

    /// Why calls on a device may have no result although they ended well, if that is so.
    pub fn async_error(&self) -> Option<&Error> {
        self.core.state.cuda.async_error.get()
    }

    /// Leaves the team and frees its resources. Calls that are still pending fail.
    pub fn close(&self) {
        if self.fork_guard.is_current() {
            let mut registration = self.registration.lock();
            if !self.is_flushed() {
                self.core.monitor().fail(blame::left_early(&self.core.state.roster));
            }
            self.core.end_calls(self.core.monitor().close());
            if registration.is_some() {
                self.core.monitor().linger();
                self.log_traffic();
            }
            *registration = None;
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.close();
        // Only a forked child still has its registration, and must not touch the parent's context.
        std::mem::forget(self.registration.get_mut().take());
    }
}

impl Core {
    fn end_calls(&self, cause: &Error) {
        self.lanes().iter().for_each(|lane| lane.lock().fail(cause.clone()));
        self.state.offload.join();
        self.state.device_jobs.join();
    }
}

impl TeamHandle for Core {
    fn lanes(&self) -> [Arc<Lane>; 2] {
        [self.collectives.clone(), self.messages.clone()]
    }

    fn monitor(&self) -> &Monitor {
        &self.state.monitor
    }

    fn roster(&self) -> &Roster {
        &self.state.roster
    }

    fn numbering(&self) -> Numbering {
        self.numbering
    }

    fn stall_time(&self) -> Option<Duration> {
        self.stall_time
    }

    fn calls(&self, now: Instant) -> Vec<Call> {
        self.pending_calls(MOST_CALLS, now)
    }

    fn report(&self, now: Instant) -> Group {
        self.group_report(now)
    }

    fn serve(&self, inbox: Vec<Delivery>) {
        for delivery in inbox {
            match delivery {
                Delivery::Message(from, _) if from >= self.state.roster.size() => {}
                Delivery::Message(from, TeamMessage::Vote(vote)) => {
                    self.collectives.post(Mode::Blocking, |lane| lane.queue.receive(from, vote));
                }
                other => self.monitor().receive(other),
            }
        }
        if self.monitor().has_suspects() {
            self.monitor().handle(FaultEvent::Tick);
        }
    }
}
