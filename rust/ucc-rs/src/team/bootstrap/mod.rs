//! Forms a team. The ranks meet twice in the store: to learn who is there, and who shares a host.
//! A team of several hosts meets a third time, once each host has shared its memory.

pub(crate) mod cores;
pub(crate) mod engine_choice;
mod oversubscription;
pub(crate) mod rendezvous;
mod segments;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::cores::Cores;
use self::engine_choice::EngineConfig;
use self::oversubscription::CpuBudget;
use self::rendezvous::{Rendezvous, Store};
use crate::base::counter::TrafficCounter;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::host_map::HostMap;
use crate::base::id::TeamId;
use crate::base::settings::{Engine, Settings};
use crate::coll::cpu::CpuCollectives;
use crate::coll::hier::Cluster;
use crate::coll::libucc::adapter::Libucc;
use crate::coll::select::ClusterConfig;
use crate::context::{Context, ContextGuard};
use crate::fault::blame;
use crate::fault::control::ControlMessage;
use crate::fault::roster::{Identity, Roster};
use crate::progress::offload::Offload;
use crate::progress::wait_policy::WaitPolicy;
use crate::team::TeamSpec;
use crate::team::dispatch::Dispatcher;
use crate::transport::control::{ControlChannel, Delivery, TeamMessage};
use crate::transport::cuda::team::CudaTeam;
use crate::transport::local::connection::Connection;
use crate::transport::local::listener::Address;
use crate::transport::monitor::Monitor;
use crate::transport::shm::slots::Slots;
use crate::transport::shm::team::{Layout, ShmTeam};
use crate::transport::team::TeamState;
use crate::transport::ucx::JobShape;
use crate::transport::ucx::config::settings_to_share;
use crate::transport::ucx::team::{Target, UcxTeam};

/// What a rank first tells the others.
#[derive(Serialize, Deserialize)]
struct PeerInfo {
    address: Address,
    team_id: TeamId,
    cores: Cores,
    budget: CpuBudget,
    config: EngineConfig,
    /// What the user has set of the UCX settings that must be the same everywhere.
    ucx_settings: String,
}

/// What a rank tells the others once it has tried their sockets.
#[derive(Serialize, Deserialize)]
struct Connectivity {
    /// The first rank that it can share memory with, which may be itself.
    leader: usize,
    /// Its UCX address, if it sees a need for one.
    address: Option<Vec<u8>>,
    without_libucc: Option<String>,
}

/// A team's entry in its context, given up when this is dropped.
pub(super) struct Registration {
    pub(super) guard: Arc<ContextGuard>,
    pub(super) team_id: TeamId,
    /// What has come for the team, and the bootstrap has not acted on yet.
    inbox: Vec<Delivery>,
}

impl Registration {
    fn take(guard: Arc<ContextGuard>) -> Self {
        Self { team_id: guard.context.teams.register(), guard, inbox: Vec::new() }
    }

    fn receive(&mut self, limit: Duration) {
        self.inbox.extend(self.guard.context.teams.take_inbox(self.team_id, limit));
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.guard.context.remove_team(self.team_id);
    }
}

/// Whose algorithms a team runs, as `describe` reports it.
pub(super) struct EngineChoice {
    pub(super) is_deterministic: bool,
    /// `None` if libucc is in use.
    pub(super) reason_for_native: Option<String>,
    pub(super) libucc_traffic: Arc<TrafficCounter>,
}

pub(super) struct Formed {
    pub(super) registration: Registration,
    pub(super) state: TeamState,
    pub(super) shm: Arc<ShmTeam>,
    pub(super) dispatcher: Dispatcher,
    pub(super) chosen: EngineChoice,
    pub(super) wait_policy: WaitPolicy,
}

pub(super) fn run(
    spec: &TeamSpec,
    store: &dyn Store,
    context: Result<Arc<ContextGuard>>,
) -> Result<Formed> {
    if let TeamSpec { rank, size, .. } = spec
        && rank >= size
    {
        let message = format!("the rank is {rank}, but it must be less than the size, {size}.");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let registration = context.map(Registration::take);
    let mut rendezvous = Rendezvous::open(store, spec)?;
    // A rank that cannot take part sends its error, so that nobody waits for it.
    let info = registration.as_ref().map_err(Error::clone).and_then(|own| info(spec, own));
    let (members, infos): (Vec<_>, Vec<_>) =
        rendezvous.all_gather(&(identity(spec), info))?.into_iter().unzip();
    let roster =
        Roster { rank: spec.rank, name: spec.name.clone().into(), members: members.into() };
    let (infos, mut registration) = (all_or_first_error(&roster, infos)?, registration?);
    require_a_process_each(&roster, &infos)?;
    let config =
        EngineConfig::common(&roster, &Vec::from_iter(infos.iter().map(|info| info.config)))?;
    oversubscription::warn_once(&roster, infos.iter().map(|info| (&info.cores, info.budget)));

    let connectivities = rendezvous.all_gather(&probe(&registration, &roster, &infos, config));
    let connectivities = connectivities.map_err(|cause| rendezvous.give_up(cause))?;
    let connectivities = all_or_first_error(&roster, connectivities)?;
    let hosts = Arc::new(HostMap::new(connectivities.iter().map(|reach| reach.leader)));
    let reasons =
        Vec::from_iter(connectivities.iter().map(|reach| reach.without_libucc.as_deref()));
    let chosen = EngineChoice {
        is_deterministic: config.is_deterministic,
        reason_for_native: match spec.size {
            1 => Some("a group of one rank has nothing for libucc to do".to_owned()),
            _ => config.reason_for_native(&roster, &reasons)?,
        },
        libucc_traffic: Arc::default(),
    };
    let needs_ucx = hosts.count() > 1 || chosen.reason_for_native.is_none();
    let give_up = |cause| rendezvous.give_up(cause);
    let members = infos.iter().map(|info| (info.address.id, info.team_id)).collect();
    let sockets =
        connect(&mut registration, &roster, &hosts, &infos, &rendezvous).map_err(give_up)?;
    let ucx = needs_ucx.then(|| ucx(&registration, &roster, &hosts, &infos, connectivities));
    let ucx = ucx.transpose().map_err(give_up)?;
    let control = ControlChannel { rank: spec.rank, hosts: hosts.clone(), members, sockets, ucx };
    let context = &registration.guard.context.clone();
    let state = state(roster, control, Arc::downgrade(context), spec.timeout)?;

    let machine = &infos[spec.rank].cores;
    let cores =
        Vec::from_iter(infos.iter().map(|info| &info.cores).filter(|c| c.shares_cpus(machine)));
    // The host shares the layout, so that depends on the team alone. Each rank has its own policy.
    let is_oversubscribed = Cores::wait_policy(&cores, cores.len()) != WaitPolicy::SPIN;
    let wait_policy = Cores::wait_policy(&cores, context.listener.processes().max(cores.len()));
    let layout = Layout::new(hosts.local_ranks(spec.rank).len(), is_oversubscribed);
    let shared = segments::share(&state, &mut registration, layout, &rendezvous)
        .map(Arc::new)
        .and_then(|shm| Ok((dispatcher(context, &state.monitor.control, &shm, &chosen)?, shm)))
        .and_then(|shared| {
            // Other hosts have no connection yet through which to hear of a failure on this one.
            if hosts.count() > 1 {
                rendezvous.all_gather(&())?;
            }
            Ok(shared)
        });
    let (dispatcher, shm) =
        shared.map_err(|cause| state.monitor.fail(rendezvous.give_up(cause)).clone())?;
    Ok(Formed { registration, state, shm, dispatcher, chosen, wait_policy })
}

pub(super) fn state(
    roster: Roster,
    control: ControlChannel,
    context: Weak<Context>,
    timeout: Duration,
) -> Result<TeamState> {
    let reactor = context.upgrade().map(|context| Arc::downgrade(&context.reactor));
    let (roster, offload) = (Arc::new(roster), Offload::new(reactor.unwrap_or_default()).into());
    let report = move |cause: &Error| _ = context.upgrade().map(|c| c.report_failure(cause));
    let monitor = Arc::new(Monitor::new(roster.clone(), control, Box::new(report)));
    let setting = Settings::from_env()?.device_route;
    let cuda = Arc::new(CudaTeam::new(monitor.clone(), setting, timeout));
    Ok(TeamState { roster, monitor, cuda, offload, stats: Default::default() })
}

fn identity(spec: &TeamSpec) -> Identity {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Identity { global_rank: spec.global(spec.rank), host, pid: std::process::id() }
}

fn info(spec: &TeamSpec, registration: &Registration) -> Result<PeerInfo> {
    let settings = Settings::from_env()?;
    let config = EngineConfig {
        engine: spec.engine.unwrap_or(settings.engine),
        is_deterministic: spec.deterministic.unwrap_or(settings.deterministic),
    };
    Ok(PeerInfo {
        address: registration.guard.context.listener.address,
        team_id: registration.team_id,
        cores: Cores::mine(),
        budget: CpuBudget::mine(),
        config,
        ucx_settings: settings_to_share(),
    })
}

fn all_or_first_error<T>(roster: &Roster, results: Vec<Result<T>>) -> Result<Vec<T>> {
    let named = |(rank, result): (usize, Result<T>)| result.map_err(|e| e.at(roster.label(rank)));
    results.into_iter().enumerate().map(named).collect()
}

fn require_a_process_each(roster: &Roster, infos: &[PeerInfo]) -> Result<()> {
    let mut seen = HashMap::new();
    for (rank, info) in infos.iter().enumerate() {
        if let Some(twin) = seen.insert(info.address.id, rank) {
            let both = roster.label_all(&[twin, rank]);
            let message = format!("{both} are one process. Give each rank a process of its own.");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
    }
    Ok(())
}

/// Tries every other rank's socket, and starts UCX only if the team cannot do without.
fn probe(
    registration: &Registration,
    roster: &Roster,
    infos: &[PeerInfo],
    config: EngineConfig,
) -> Result<Connectivity> {
    let (context, rank) = (&registration.guard.context, roster.rank);
    let is_near = |(other, info): (usize, &PeerInfo)| {
        Ok(other == rank || context.listener.try_connect(info.address)?)
    };
    let near = infos.iter().enumerate().map(is_near).collect::<Result<Vec<bool>>>()?;
    let leader = near.iter().position(|&is_near| is_near).unwrap_or(rank);
    let asks_for_libucc =
        config.engine == Engine::Ucc && !config.is_deterministic && infos.len() > 1;
    if !near.contains(&false) && !asks_for_libucc {
        // A team of one rank has nothing for any engine to do.
        return Ok(Connectivity { leader, address: None, without_libucc: Some(String::new()) });
    }
    let network = context
        .open_network(registration.team_id, JobShape { rank: roster.rank, size: roster.size() })?;
    let ruled_out = config.rules_out_libucc(network.is_tcp_only).map(str::to_owned);
    let without_libucc = ruled_out
        .or_else(|| pid_clash(roster, infos))
        .or_else(|| context.libucc().err().map(|error| error.to_string()));
    Ok(Connectivity { leader, address: Some(network.address.clone()), without_libucc })
}

/// libucc knows a process by its kernel and its pid, which two containers may have in common.
fn pid_clash(roster: &Roster, infos: &[PeerInfo]) -> Option<String> {
    let me = roster.rank;
    let twin = (0..me).find(|&other| {
        roster.members[other].pid == roster.members[me].pid
            && infos[other].cores.shares_cpus(&infos[me].cores)
    })?;
    let twin = roster.label(twin);
    Some(format!("libucc would mistake it for {twin}. Give a machine's ranks one PID namespace."))
}

/// The sockets to the other ranks of this host, once each pair has connected.
fn connect(
    registration: &mut Registration,
    roster: &Roster,
    hosts: &HostMap,
    infos: &[PeerInfo],
    rendezvous: &Rendezvous<'_>,
) -> Result<Vec<Option<Arc<Connection>>>> {
    let (context, mine) = (registration.guard.context.clone(), |error| roster.own_error(error));
    let mut peers = vec![None; roster.size()];
    for &rank in hosts.local_ranks(roster.rank).iter().filter(|&&rank| rank != roster.rank) {
        loop {
            peers[rank] = context.listener.peer(infos[rank].address.id).map_err(mine)?;
            if peers[rank].is_some() {
                break;
            }
            registration.receive(rendezvous.poll_interval());
            if !context.listener.try_connect(infos[rank].address).map_err(mine)? {
                let cause = registration.inbox.iter().find_map(|delivery| match delivery {
                    Delivery::Message(_, TeamMessage::Fault(ControlMessage::Leave(left))) => {
                        left.cause.clone()
                    }
                    _ => None,
                });
                return Err(cause.unwrap_or_else(|| blame::died(roster, rank)));
            }
            if rendezvous.is_overdue()? {
                return Err(rendezvous.timed_out(&format!("{} never called", roster.label(rank))));
            }
        }
    }
    Ok(peers)
}

fn ucx(
    registration: &Registration,
    roster: &Roster,
    hosts: &HostMap,
    infos: &[PeerInfo],
    connectivities: Vec<Connectivity>,
) -> Result<Arc<UcxTeam>> {
    if let Some(odd) = infos.iter().position(|info| info.ucx_settings != infos[0].ucx_settings) {
        let side = |rank: usize| format!("{} has {}", roster.label(rank), infos[rank].ucx_settings);
        let message = format!("{}, but {}. Set them alike on every host.", side(0), side(odd));
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    // A rank that reached everyone has no address. If another then missed someone, that one died.
    let target = |(info, Connectivity { address, .. }): (&PeerInfo, _)| {
        let missed = || blame::died(roster, hosts.leaders[0]);
        Ok(Target::new(info.address.id, info.team_id, address.ok_or_else(missed)?))
    };
    let targets = infos.iter().zip(connectivities).map(target).collect::<Result<_>>()?;
    let network = registration
        .guard
        .context
        .open_network(registration.team_id, JobShape { rank: roster.rank, size: roster.size() });
    let network = network.map_err(|error| roster.own_error(error))?;
    let greeting = TeamMessage::Fault(ControlMessage::Subscribe).encode();
    Ok(Arc::new(UcxTeam::new(network, roster.rank, targets, greeting)))
}

fn dispatcher(
    context: &Context,
    control: &ControlChannel,
    shm: &Arc<ShmTeam>,
    chosen: &EngineChoice,
) -> Result<Dispatcher> {
    let slots = Slots::new(shm.clone());
    let Some(transport) = control.ucx.clone() else {
        return Ok(Dispatcher::new(CpuCollectives { slots, cluster: None, libucc: None }));
    };
    // On one host, libucc gets the whole collective by treating each rank as a host.
    let hosts = match control.hosts.count() {
        1 => Arc::new(HostMap::new(0..control.members.len())),
        _ => control.hosts.clone(),
    };
    let library = chosen.reason_for_native.is_none().then(|| context.libucc()).transpose()?;
    let libucc = library.map(|library| Libucc::new(library, chosen.libucc_traffic.clone()).into());
    let (is_deterministic, has_libucc) = (chosen.is_deterministic, libucc.is_some());
    let config = ClusterConfig { hosts, is_deterministic, has_libucc, chunk_bytes: None };
    let cluster = Some(Box::new(Cluster { transport, rank: control.rank, config }));
    Ok(Dispatcher::new(CpuCollectives { slots, cluster, libucc }))
}
