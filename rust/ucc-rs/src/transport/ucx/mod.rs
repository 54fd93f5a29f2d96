//! The way to other hosts: one UCX worker, which all teams of a process share.
//!
//! Whichever thread drives a lane drives the worker too. The progress thread listens to UCX's
//! descriptor only while some lane asks it to, or while no other thread has polled the worker.
//! If it always listened, each message of a blocking call would wake it for nothing.
//! Where UCX has no such descriptor, as on EFA, the progress thread polls instead.

pub(crate) mod config;
pub(crate) mod descriptors;
pub(crate) mod device_link;
pub(crate) mod endpoint;
pub(crate) mod frames;
mod inbox;
pub(crate) mod liveness;
pub(crate) mod locked_memory;
pub(crate) mod operation;
pub(crate) mod report;
pub(crate) mod request;
mod resources;
mod tag;
pub(crate) mod tagged;
pub(crate) mod team;
pub(crate) mod transfer;
mod worker;

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;

use self::config::UcpContext;
use self::descriptors::LivenessBudget;
use self::inbox::Inbox;
use self::liveness::Liveness;
use self::resources::Placement;
use self::worker::Worker;
use crate::base::error::{Error, Result};
use crate::base::id::TeamId;
use crate::memory::bounce::BounceBuffer;
use crate::progress::reactor::{Reactor, WAKE_ONLY};

/// A process's place in a team that needs the network.
#[derive(Clone, Copy, Debug)]
pub(crate) struct JobShape {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) replaces_gloo: bool,
}

/// Whether the network will end the progress thread's sleep when something happens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wakeup {
    Armed,
    /// No, and no lane relies on the progress thread.
    Unarmed,
    /// It cannot, although a lane relies on the progress thread.
    MustPoll,
}

/// Runs its argument with a GPU's context current, and has that context's number.
pub(crate) type DeviceContext = (usize, Box<dyn Fn(&mut dyn FnMut()) + Send + Sync>);

pub(crate) struct Network {
    /// Set before UCX gets a GPU's memory. Any call into UCX may then copy some.
    device_context: OnceLock<DeviceContext>,
    reactor: Weak<Reactor>,
    pub(crate) address: Vec<u8>,
    has_events: bool,
    /// `None` once shut down.
    state: Mutex<Option<State>>,
}

struct State {
    worker: Worker,
    inbox: Inbox,
    events: Events,
    /// How many lanes rely on the progress thread to notice what happens.
    doorbells: usize,
    /// Whether a lane has driven the worker since the progress thread last looked.
    was_driven: bool,
}

/// Only the progress thread acts on these, because any other thread in here holds a lane's lock.
#[derive(Default)]
pub(crate) struct Events {
    pub(crate) control_messages: Vec<(TeamId, usize, Vec<u8>)>,
    pub(crate) has_loss: bool,
}

impl Network {
    /// Fails unless the process has the descriptors that a team of this shape may need.
    pub(crate) fn require_descriptors(reactor: &Reactor, shape: JobShape) -> Result<()> {
        descriptors::require(reactor, shape.size)
    }

    pub(crate) fn open(reactor: &Arc<Reactor>, shape: JobShape) -> Result<Self> {
        let placement = Placement::new(shape);
        let context = UcpContext::open(placement)?;
        log::debug!("rank {} of {} starts UCX for {:?}", shape.rank, shape.size, context.hardware);
        let (is_tcp_only, has_events) = (!context.hardware.has_rdma, context.hardware.has_events);
        if is_tcp_only && shape.rank == 0 {
            descriptors::warn_if_too_few_for_tcp(placement.job_size);
        }
        let budget = LivenessBudget { tcp_peers: if is_tcp_only { placement.job_size } else { 0 } };
        let liveness = || Liveness::new(reactor.clone(), budget, placement.local_ranks());
        let mut worker = Worker::new(context, reactor, liveness)?;
        let address = worker.address()?;
        if has_events {
            let added = reactor.add(worker.descriptor()?, WAKE_ONLY, EventFlags::ONESHOT);
            added.map_err(|errno| Error::os("listen to UCX", errno))?;
        }
        let (inbox, events, doorbells, was_driven) = Default::default();
        let state = Mutex::new(Some(State { worker, inbox, events, doorbells, was_driven }));
        let (reactor, device_context) = (Arc::downgrade(reactor), OnceLock::new());
        Ok(Self { device_context, reactor, address, has_events, state })
    }

    fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        let Some((_, enter)) = self.device_context.get() else {
            return self.state.lock().as_mut().map(action);
        };
        let (mut action, mut result) = (Some(action), None);
        enter(&mut || {
            if let Some(action) = action.take() {
                result = self.state.lock().as_mut().map(action);
            }
        });
        result
    }

    /// Has all later calls into UCX made with this context. False if they have another one already.
    pub(crate) fn bind(&self, context: DeviceContext) -> bool {
        let wanted = context.0;
        self.device_context.get_or_init(|| context).0 == wanted
    }

    /// Starts to keep the frames that come for a team.
    pub(crate) fn add_team(&self, team_id: TeamId) {
        self.with(|state| {
            state.worker.prepare_for_new_team();
            state.inbox.add_team(team_id);
        });
    }

    /// Waits until the peers of lost endpoints have heard of that, or are unlikely to.
    pub(crate) fn await_loss_reports(&self) {
        while self.with(|state| state.worker.awaits_loss_reports()) == Some(true) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Drops all that has come for a team.
    pub(crate) fn remove_team(&self, team_id: TeamId) {
        self.with(|state| state.inbox.remove_team(&mut state.worker, team_id));
    }

    /// Moves data, for a lane.
    pub(crate) fn drive(&self) {
        let needs_background = self.with(|state| {
            state.was_driven = true;
            // What has just completed may belong to a lane whose driver sleeps.
            state.progress() && state.doorbells > 0 || state.events.is_pending()
        });
        if needs_background == Some(true) {
            self.reactor.upgrade().inspect(|reactor| reactor.wake());
        }
    }

    /// Counts a lane as relying on the progress thread, or stops counting it.
    fn set_doorbell(&self, was_set: bool, wanted: bool) {
        self.with(|state| {
            state.doorbells = state.doorbells + usize::from(wanted) - usize::from(was_set);
            if self.has_events && (wanted || state.doorbells == 0) {
                self.listen(state, wanted);
            } else if wanted && !was_set && state.doorbells == 1 {
                self.reactor.upgrade().inspect(|reactor| reactor.wake());
            }
        });
    }

    fn listen(&self, state: &mut State, wanted: bool) {
        let Some(reactor) = self.reactor.upgrade() else { return };
        if wanted && !state.worker.arm() {
            reactor.wake();
        } else if let Ok(descriptor) = state.worker.descriptor() {
            reactor.wake_once_on(descriptor, wanted);
        }
    }

    /// The progress thread's turn. Returns the events, and whether it should come back at once.
    ///
    /// It should not while a lane drives the worker. It would take that lane's core, and read ahead
    /// of its receives, which costs two more copies.
    pub(crate) fn serve(&self) -> (Events, bool) {
        let serve = |state: &mut State| {
            let moved = state.progress() && !state.was_driven;
            (std::mem::take(&mut state.events), moved)
        };
        self.with(serve).unwrap_or_default()
    }

    /// The progress thread is about to sleep.
    pub(crate) fn prepare_to_sleep(&self) -> Wakeup {
        let prepare = |state: &mut State| {
            let (was_driven, is_needed) =
                (std::mem::take(&mut state.was_driven), state.doorbells > 0);
            if self.has_events && (is_needed || !was_driven) {
                self.listen(state, true);
                return Wakeup::Armed;
            }
            if is_needed { Wakeup::MustPoll } else { Wakeup::Unarmed }
        };
        self.with(prepare).unwrap_or(Wakeup::Armed)
    }

    /// Handles a key of the reactor from [`liveness::FIRST_KEY`] up.
    pub(crate) fn serve_liveness(&self, key: u64) {
        self.with(|state| state.worker.serve_liveness(key));
    }

    pub(crate) fn clean_up(&self) {
        self.with(|state| state.worker.clean_up());
    }

    pub(crate) fn shut_down(&self) {
        let state = self.state.lock().take();
        if let Some(State { mut worker, inbox, .. }) = state {
            inbox.close(&mut worker);
        }
        BounceBuffer::free_pool();
    }
}

impl Events {
    fn is_pending(&self) -> bool {
        self.has_loss || !self.control_messages.is_empty()
    }
}

impl State {
    fn progress(&mut self) -> bool {
        let moved = self.worker.progress();
        self.events.has_loss |= self.worker.take_loss();
        self.inbox.receive(&mut self.worker, &mut self.events.control_messages);
        moved
    }
}
