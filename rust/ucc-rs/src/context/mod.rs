//! What the teams of one process share: its connections and its progress thread.
//!
//! The context lives from the first team's bootstrap to the last team's closing.

pub(crate) mod coverage;
pub(crate) mod directory;
pub(crate) mod forming;
mod inspector;
mod progress_thread;
pub(crate) mod team_table;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use self::directory::Directory;
use self::forming::FormingTeam;
use self::team_table::TeamTable;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fork::ForkGuard;
use crate::base::id::TeamId;
use crate::coll::libucc::library::Library;
use crate::fault::detector::FaultEvent;
use crate::order::Order;
use crate::progress::reactor::Reactor;
use crate::transport::local::listener::Listener;
use crate::transport::ucx::{JobShape, Network, config};

pub(crate) struct Context {
    pub(crate) reactor: Arc<Reactor>,
    pub(crate) listener: Listener,
    pub(crate) teams: TeamTable,
    pub(crate) directory: Directory,
    /// It is locked after a lane, and never before one.
    pub(crate) order: Arc<Mutex<Order>>,
    forming: Mutex<Vec<Weak<FormingTeam>>>,
    network: OnceLock<Arc<Network>>,
    opening_network: Mutex<()>,
    libucc: Mutex<Option<Arc<Library>>>,
    is_stopped: AtomicBool,
}

impl Context {
    fn new() -> rustix::io::Result<Self> {
        let reactor = Arc::new(Reactor::new()?);
        let listener = Listener::new(reactor.clone())?;
        let (teams, order, network, opening_network, libucc, is_stopped) = Default::default();
        let directory = Directory::default();
        Ok(Self {
            reactor,
            listener,
            teams,
            directory,
            order,
            forming: Mutex::default(),
            network,
            opening_network,
            libucc,
            is_stopped,
        })
    }

    /// The network, if a team has started it.
    pub(crate) fn network(&self) -> Option<Arc<Network>> {
        self.network.get().cloned()
    }

    /// The network, started if need be, and ready to keep the frames of team `team_id`.
    pub(crate) fn open_network(&self, team_id: TeamId, shape: JobShape) -> Result<Arc<Network>> {
        let _only_one = self.opening_network.lock();
        Network::require_descriptors(&self.reactor, shape)?;
        let network = match self.network.get() {
            Some(network) => network.clone(),
            None => {
                Arc::new(Network::open(&self.reactor, shape).map_err(Error::with_memory_limits)?)
            }
        };
        self.network.get_or_init(|| network.clone()).add_team(team_id);
        self.reactor.wake();
        Ok(network)
    }

    /// This process's libucc, started on first use.
    pub(crate) fn libucc(&self) -> Result<Arc<Library>> {
        let mut libucc = self.libucc.lock();
        if let Some(library) = &*libucc {
            return Ok(library.clone());
        }
        let missing = |reason: &String| Error::new(ErrorKind::System, reason.as_str());
        let library = Library::open(config::libraries()?.ucc.as_ref().map_err(missing)?)?;
        Ok(libucc.insert(library).clone())
    }

    /// Tells the members of the other teams, and has the failed team's other lane end its calls.
    pub(crate) fn report_failure(&self, cause: &Error) {
        for team in self.teams.all().iter().filter(|_| cause.kind() != ErrorKind::Closed) {
            team.monitor().handle(FaultEvent::OtherTeamFailed(cause.clone()));
        }
        self.reactor.wake();
    }

    /// Starts to keep what comes for a new team. A network that is open hears of the team before
    /// any peer can, since it must first have them drop the connections that it has lost.
    pub(crate) fn add_team(&self) -> TeamId {
        let team_id = self.teams.register();
        if let Some(network) = self.network.get() {
            network.add_team(team_id);
            network.await_loss_reports();
        }
        team_id
    }

    /// Lists a team as forming, for as long as the result lives.
    pub(crate) fn add_forming(&self, team: FormingTeam) -> Arc<FormingTeam> {
        let (team, mut forming) = (Arc::new(team), self.forming.lock());
        forming.retain(|earlier| earlier.strong_count() > 0);
        forming.push(Arc::downgrade(&team));
        team
    }

    fn forming(&self) -> Vec<Arc<FormingTeam>> {
        self.forming.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn remove_team(&self, team_id: TeamId) {
        self.teams.remove(team_id);
        self.network.get().inspect(|network| network.remove_team(team_id));
    }
}

/// Keeps a [`Context`]'s progress thread running. The thread itself never holds one.
pub(crate) struct ContextGuard {
    pub(crate) context: Arc<Context>,
    thread: Option<JoinHandle<()>>,
    fork_guard: ForkGuard,
}

impl ContextGuard {
    /// This process's context, started if need be.
    pub(crate) fn shared() -> Result<Arc<Self>> {
        static CURRENT: Mutex<Weak<ContextGuard>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock();
        if let Some(guard) = current.upgrade().filter(|c| c.fork_guard.is_current()) {
            return Ok(guard);
        }
        Self::start().inspect(|guard| *current = Arc::downgrade(guard))
    }

    /// A context of its own, which its peers cannot tell from another process.
    pub(crate) fn start() -> Result<Arc<Self>> {
        let context = Arc::new(Context::new().map_err(|errno| Error::os("open a socket", errno))?);
        let shared = context.clone();
        let thread = thread::Builder::new()
            .name("ucc_rs".to_owned())
            .spawn(move || progress_thread::run(&shared))
            .map_err(|error| {
                let cure = "Raise `ulimit -u`, `ulimit -v` or the container's pids limit.";
                Error::new(ErrorKind::System, format!("cannot start a thread: {error}. {cure}"))
            })?;
        Ok(Arc::new(Self { context, thread: Some(thread), fork_guard: ForkGuard::current() }))
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        let (context, thread) = (&self.context, self.thread.take());
        if self.fork_guard.is_current() {
            context.is_stopped.store(true, Relaxed);
            context.reactor.wake();
            _ = thread.map(JoinHandle::join);
            context.libucc.lock().take();
            context.network.get().inspect(|network| network.shut_down());
        } else {
            // The thread did not survive the fork. Its reference keeps the context from being dropped.
            std::mem::forget(thread);
        }
    }
}
