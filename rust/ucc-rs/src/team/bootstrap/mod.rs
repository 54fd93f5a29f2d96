//! Forms a team. `protocol` makes the ranks agree, and this file builds the team from their tables.

pub(super) mod cores;
pub(crate) mod engine_choice;
pub(super) mod failure;
mod gloo;
mod io;
mod live_teams;
mod oversubscription;
mod pieces;
mod protocol;
mod rendezvous;
mod segments;
mod stall;
pub(crate) mod store;
mod system;
mod tables;
#[cfg(all(test, not(loom)))]
mod tests;
mod tree;

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use self::cores::Cores;
use self::engine_choice::EngineConfig;
use self::oversubscription::CpuBudget;
use self::protocol::Own;
use self::rendezvous::Rendezvous;
use self::store::{Store, Terms};
use self::system::System;
use self::tables::Agreed;
use crate::base::counter::TrafficCounter;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::host_map::HostMap;
use crate::base::id::{TeamId, random};
use crate::base::settings::Settings;
use crate::coll::cpu::CpuCollectives;
use crate::coll::hier::Cluster;
use crate::coll::libucc::adapter::Libucc;
use crate::coll::select::ClusterConfig;
use crate::context::directory::Process;
use crate::context::{Context, ContextGuard};
use crate::fault::blame::gone;
use crate::fault::control::ControlMessage;
use crate::fault::roster::{Identity, Roster};
use crate::progress::offload::Offload;
use crate::progress::wait_policy::WaitPolicy;
use crate::team::dispatch::Dispatcher;
use crate::team::{TeamOptions, TeamSpec};
use crate::transport::control::{ControlChannel, Delivery, TeamMessage};
use crate::transport::cuda::team::CudaTeam;
use crate::transport::monitor::Monitor;
use crate::transport::shm::slots::Slots;
use crate::transport::shm::team::{Layout, ShmTeam};
use crate::transport::team::TeamState;
use crate::transport::ucx::config::settings_to_share;
use crate::transport::ucx::team::UcxTeam;

/// A team's entry in its context, given up when this is dropped.
pub(super) struct Registration {
    pub(super) guard: Arc<ContextGuard>,
    pub(super) team_id: TeamId,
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
    pub(super) dispatcher: Box<Dispatcher>,
    pub(super) chosen: EngineChoice,
    pub(super) wait_policy: WaitPolicy,
    /// How many cores this rank has to itself.
    pub(super) cores: usize,
}

/// This rank's part in forming one team.
pub(super) struct Bootstrap<'a>(Rendezvous<'a, System<'a>>);

impl<'a> Bootstrap<'a> {
    /// Returns once every rank has shared its memory.
    pub(super) fn run(
        spec: &'a TeamSpec,
        options: &'a TeamOptions,
        store: &'a dyn Store,
        context: Result<Arc<ContextGuard>>,
    ) -> Result<(Formed, Self)> {
        if let TeamSpec { rank, size, .. } = spec
            && rank >= size
        {
            let message = format!("the rank is {rank}, but it must be less than the size, {size}.");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let nonce = random().map_err(|errno| Error::os("get a random number", errno))?;
        let registration =
            context.map(|guard| Registration { team_id: guard.context.add_team(), guard });
        let entry = registration.as_ref().map_err(Error::clone);
        let entry = entry.map(|entry| (entry.guard.context.clone(), entry.team_id));
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let identity =
            Identity { global_rank: spec.global(spec.rank), host, pid: std::process::id() };
        let settings = Settings::from_env();
        let stall_time = settings.as_ref().ok().and_then(|settings| settings.stall_time);
        let own = (entry.clone())
            .and_then(|(context, id)| own(spec, options, &settings?, &identity, &context, id));
        let is_deterministic = own.as_ref().is_ok_and(|own| own.terms.config.is_deterministic);

        let system = System::new(store, spec, options, entry, &identity, stall_time);
        let replaces_gloo = options.replaces_gloo;
        let mut bootstrap =
            Self(Rendezvous { replaces_gloo, ..Rendezvous::new(system, spec, identity) });
        let agreed = block_on(bootstrap.0.agree(nonce, own))?;
        Ok((bootstrap.build(registration?, &agreed, is_deterministic)?, bootstrap))
    }

    fn build(
        &mut self,
        registration: Registration,
        agreed: &Agreed,
        is_deterministic: bool,
    ) -> Result<Formed> {
        let (spec, context) = (self.0.spec, &registration.guard.context);
        let (decision, hosts) = (&agreed.decision, &agreed.decision.hosts.map);
        if decision.is_crowded {
            oversubscription::keep_quiet();
        }
        let reason_for_native = decision.reason_for_native.clone();
        let chosen =
            EngineChoice { is_deterministic, reason_for_native, libucc_traffic: Arc::default() };
        let roster = tables::roster(spec, &agreed.members, &agreed.processes);
        let state = (self.control(context, agreed))
            .and_then(|control| state(roster, control, Arc::downgrade(context), spec.timeout))
            .map_err(|cause| self.0.give_up(cause))?;

        // The host shares the layout, so that depends on the team alone. Each rank has its own policy.
        let load = decision.loads[hosts.host_of(spec.rank)];
        let processes = context.listener.processes();
        let (wait_policy, cores) = (load.wait_policy(processes), load.cores_per_rank(processes));
        let host = load.host_config(state.monitor.control.ucx.is_some());
        let layout = Layout::new(hosts.local_ranks(spec.rank).len(), host);
        let shared = segments::share(&state, layout, &mut self.0).map(Arc::new).and_then(|shm| {
            let dispatcher = dispatcher(context, &state.monitor.control, &shm, &chosen)?;
            // Other hosts have no connection yet through which to hear of a failure on this one.
            if hosts.count() > 1 {
                block_on(self.0.barrier())?;
            }
            Ok((dispatcher, shm))
        });
        let (dispatcher, shm) =
            shared.map_err(|cause| state.monitor.fail(self.0.give_up(cause)).clone())?;
        Ok(Formed { registration, state, shm, dispatcher, chosen, wait_policy, cores })
    }

    fn control(&self, context: &Context, agreed: &Agreed) -> Result<ControlChannel> {
        let (rank, hosts) = (self.0.spec.rank, agreed.decision.hosts.map.clone());
        let members = agreed.ids();
        let mut sockets = vec![None; members.len()];
        for &peer in hosts.local_ranks(rank).iter().filter(|&&peer| peer != rank) {
            let socket = context.listener.peer(members[peer].0);
            let socket = socket.map_err(|error| error.at(&self.0.identity))?;
            sockets[peer] = Some(socket.ok_or_else(|| gone(&self.0.label(peer)))?);
        }
        let needs_ucx = hosts.count() > 1 || agreed.decision.reason_for_native.is_none();
        let team = |network| {
            let targets =
                agreed.targets().map_err(|r| self.0.unreadable(r, "it has no address"))?;
            let greeting = TeamMessage::Fault(ControlMessage::Subscribe).encode();
            Ok::<_, Error>(Arc::new(UcxTeam::new(network, rank, targets, greeting)))
        };
        let ucx = self.0.io.network.clone().filter(|_| needs_ucx).map(team).transpose()?;
        Ok(ControlChannel { rank, hosts, members, sockets, ucx })
    }

    /// What has come for the team so far. What comes later is left to the progress thread.
    pub(super) fn take_inbox(&mut self) -> Vec<Delivery> {
        (self.0.io.is_attached, self.0.io.forming) = (true, None);
        std::mem::take(&mut self.0.io.inbox)
    }

    pub(super) fn stall_time(&self) -> Option<Duration> {
        self.0.io.stall_time
    }

    /// For the team's first barrier: an error if another rank will never enter it.
    pub(super) fn check(&mut self) -> Result<()> {
        block_on(self.0.check(&[]))
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut task::Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("`System` waits by blocking"),
    }
}

pub(super) fn state(
    roster: Roster,
    control: ControlChannel,
    context: Weak<Context>,
    timeout: Duration,
) -> Result<TeamState> {
    let reactor = context.upgrade().map(|context| Arc::downgrade(&context.reactor));
    let new_offload = || Arc::new(Offload::new(reactor.clone().unwrap_or_default()));
    let (roster, offload, device_jobs) = (Arc::new(roster), new_offload(), new_offload());
    let report = move |cause: &Error| _ = context.upgrade().map(|c| c.report_failure(cause));
    let monitor = Arc::new(Monitor::new(roster.clone(), control, Box::new(report)));
    let cuda = Arc::new(CudaTeam::new(monitor.clone(), &Settings::from_env()?, timeout));
    Ok(TeamState { roster, monitor, cuda, offload, device_jobs, stats: Default::default() })
}

fn own(
    spec: &TeamSpec,
    options: &TeamOptions,
    settings: &Settings,
    identity: &Identity,
    context: &Context,
    team_id: TeamId,
) -> Result<Own> {
    let config = EngineConfig {
        engine: spec.engine.unwrap_or(settings.engine),
        is_deterministic: spec.deterministic.unwrap_or(settings.deterministic),
    };
    let process = Process {
        address: context.listener.address,
        domain: context.listener.domain.clone(),
        host: identity.host.clone(),
        pid: identity.pid,
        ucx: None,
    };
    let terms = Terms { identity: identity.clone(), config, ucx_settings: settings_to_share() };
    Ok(Own {
        terms,
        process,
        team_id,
        cores: Cores::mine(options.threads),
        budget: CpuBudget::mine(),
    })
}

fn dispatcher(
    context: &Context,
    control: &ControlChannel,
    shm: &Arc<ShmTeam>,
    chosen: &EngineChoice,
) -> Result<Box<Dispatcher>> {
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
    let cluster = Some(Box::new(Cluster::new(transport, control.rank, config)));
    Ok(Dispatcher::new(CpuCollectives { slots, cluster, libucc }))
}
