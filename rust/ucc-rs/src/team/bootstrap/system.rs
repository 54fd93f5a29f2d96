//! Gives the protocol of forming the real store, clock, sockets and UCX.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::engine_choice::EngineConfig;
use super::io::{Io, LinkError, Socket, Suspect, Table};
use super::live_teams::LiveTeams;
use super::pieces::{self, Assembly};
use super::store::Store;
use super::tables::Processes;
use crate::base::error::{Error, Result};
use crate::base::id::{ProcessId, TeamId};
use crate::context::Context;
use crate::context::coverage::Coverage;
use crate::context::directory::{Process, UcxAddress};
use crate::context::forming::FormingTeam;
use crate::fault::control::Purpose;
use crate::fault::roster::{Identity, MOST_NAMED};
use crate::fault::timing::{CHECK_INTERVAL, STACK_TIME};
use crate::team::{TeamOptions, TeamSpec};
use crate::transport::control::{Delivery, TeamMessage};
use crate::transport::local::connection::{Connection, Packet};
use crate::transport::local::listener::Address;
use crate::transport::ucx::team::{Target, UcxLink};
use crate::transport::ucx::{JobShape, Network};

enum Link {
    /// `None` if it closed before the link was made.
    Socket(Option<Arc<Connection>>, ProcessId, TeamId),
    Ucx(UcxLink),
}

pub(super) struct System<'a> {
    store: &'a dyn Store,
    spec: &'a TeamSpec,
    options: &'a TeamOptions,
    started: Instant,
    /// With an error here, the rank only meets the others, to tell them.
    entry: Result<(Arc<Context>, TeamId)>,
    pub(super) network: Option<Arc<Network>>,
    links: BTreeMap<usize, Link>,
    tables: BTreeMap<usize, Assembly>,
    disconnected: BTreeSet<ProcessId>,
    failure: Option<Error>,
    /// What has come for the team, and is not for the protocol.
    pub(super) inbox: Vec<Delivery>,
    /// Whether the team's deliveries have become the progress thread's.
    pub(super) is_attached: bool,
    /// Looked up when a wait first grows long.
    live_teams: Option<LiveTeams>,
    pub(super) stall_time: Option<Duration>,
    /// Until the team is attached.
    pub(super) forming: Option<Arc<FormingTeam>>,
}

impl<'a> System<'a> {
    pub(super) fn new(
        store: &'a dyn Store,
        spec: &'a TeamSpec,
        options: &'a TeamOptions,
        entry: Result<(Arc<Context>, TeamId)>,
        identity: &Identity,
        stall_time: Option<Duration>,
    ) -> Self {
        let former = Some(&options.former_ranks).filter(|ranks| !ranks.contains(&usize::MAX));
        let global = |rank| former.and_then(|r| r.get(rank).copied()).unwrap_or(spec.global(rank));
        let forming = entry.as_ref().ok().map(|(context, _)| {
            let (processes, absent, is_asked, epoch) = Default::default();
            context.add_forming(FormingTeam {
                name: spec.name.clone(),
                rank: spec.rank,
                identity: identity.clone(),
                members: (0..spec.size).map(global).collect(),
                began: Instant::now(),
                stall_time,
                processes,
                absent,
                is_asked,
                epoch,
            })
        });
        Self {
            store,
            spec,
            options,
            started: Instant::now(),
            entry,
            network: None,
            links: BTreeMap::new(),
            tables: BTreeMap::new(),
            disconnected: BTreeSet::new(),
            failure: None,
            inbox: Vec::new(),
            is_attached: false,
            live_teams: None,
            stall_time,
            forming,
        }
    }

    fn context(&self) -> Result<&Arc<Context>> {
        self.entry.as_ref().map(|(context, _)| context).map_err(Error::clone)
    }

    fn live_teams(&mut self) -> Option<&mut LiveTeams> {
        let (context, _) = self.entry.as_ref().ok()?;
        Some(self.live_teams.get_or_insert_with(|| {
            let live = LiveTeams::new(context.clone(), self.spec, self.options);
            let all: Option<Vec<_>> = live.processes.iter().copied().collect();
            let covered = all.filter(|all| Coverage::new(&context.teams).of(all).is_some());
            self.forming.iter().zip(covered).for_each(|(team, all)| _ = team.processes.set(all));
            live
        }))
    }

    fn network(&mut self) -> Result<Arc<Network>> {
        if let Some(network) = &self.network {
            return Ok(network.clone());
        }
        let (context, team_id) = self.entry.as_ref().map_err(Error::clone)?;
        let (&TeamSpec { rank, size, .. }, replaces_gloo) = (self.spec, self.options.replaces_gloo);
        let shape = JobShape { rank, size, replaces_gloo };
        Ok(self.network.insert(context.open_network(*team_id, shape)?).clone())
    }

    fn post(&self, link: &Link, message: &TeamMessage) {
        let message = message.encode();
        match *link {
            Link::Socket(None, ..) => {}
            Link::Socket(Some(ref socket), _, team_id) => {
                socket.send(&Packet::Team { team_id, from: self.spec.rank, message });
            }
            Link::Ucx(ref link) => {
                link.send(&message);
                _ = self.context().inspect(|context| context.reactor.wake());
            }
        }
    }

    /// libucc knows a process by its kernel and its pid, which two containers may have in common.
    fn pid_clash(&self, Processes { list, .. }: &Processes) -> Option<String> {
        let (me, own) = (self.spec.rank, &list[self.spec.rank]);
        let is_twin = |p: &Arc<Process>| p.pid == own.pid && p.domain.machine == own.domain.machine;
        let twin = list[..me].iter().position(is_twin)?;
        let twin = list[twin].identity(self.spec.global(twin));
        Some(format!(
            "libucc would mistake it for {twin}. Give a machine's ranks one PID namespace."
        ))
    }
}

impl Io for System<'_> {
    fn store(&self) -> &dyn Store {
        self.store
    }

    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// It blocks the thread, so the protocol's futures end in their first poll.
    async fn pause(&mut self, limit: Duration) -> bool {
        let (Ok((context, team_id)), false) = (&self.entry, self.is_attached) else {
            std::thread::sleep(limit);
            return false;
        };
        let deliveries = context.teams.take_inbox(*team_id, limit);
        let has_any = !deliveries.is_empty();
        for delivery in deliveries {
            match delivery {
                Delivery::Message(from, TeamMessage::Table(piece)) => {
                    self.tables.entry(from).or_default().push(piece);
                }
                Delivery::Message(_, TeamMessage::GaveUp(cause)) => {
                    self.failure.get_or_insert(cause);
                }
                Delivery::Disconnected(id) => {
                    self.disconnected.insert(id);
                    self.inbox.push(delivery);
                }
                _ => self.inbox.push(delivery),
            }
        }
        has_any
    }

    fn try_socket(&mut self, address: Address) -> Result<Socket> {
        let listener = &self.context()?.listener;
        // A twin in this process is refused once rank 0 has every rank's id.
        Ok(if address.id == listener.address.id {
            Socket::Open
        } else if listener.try_connect(address)? {
            listener.peer(address.id)?.map_or(Socket::Pending, |_| Socket::Open)
        } else if listener.has_lost(address.id) {
            Socket::Closed
        } else {
            Socket::Absent
        })
    }

    fn open_network(&mut self) -> Result<UcxAddress> {
        Ok(UcxAddress(self.network()?.address[..].into()))
    }

    fn link(
        &mut self,
        rank: usize,
        (id, team_id): (ProcessId, TeamId),
        ucx: Option<UcxAddress>,
    ) -> Result<()> {
        let link = match ucx {
            Some(UcxAddress(address)) => {
                let target = Target::new(id, team_id, address);
                Link::Ucx(UcxLink::connect(self.network()?, self.spec.rank, target))
            }
            None => Link::Socket(self.context()?.listener.peer(id)?, id, team_id),
        };
        self.links.insert(rank, link);
        self.context().map(|context| context.reactor.wake())
    }

    fn send<T: Table>(&mut self, to: usize, table: &Arc<T>) {
        let link = &self.links[&to];
        pieces::cut(&**table, |piece| self.post(link, &TeamMessage::Table(piece)));
    }

    fn receive<T: Table>(&mut self, from: usize) -> Result<Option<Arc<T>>, LinkError> {
        if let Some(table) = self.tables.get_mut(&from).and_then(Assembly::take) {
            return table.map(|table| Some(Arc::new(table))).map_err(LinkError::Unreadable);
        }
        match &self.links[&from] {
            Link::Socket(_, id, _) if self.disconnected.contains(id) => {
                Err(LinkError::SocketClosed)
            }
            Link::Socket(..) => Ok(None),
            Link::Ucx(link) => link.lost().map(LinkError::Lost).map_or(Ok(None), Err),
        }
    }

    fn send_failure(&mut self, cause: &Error) {
        self.links.values().for_each(|link| self.post(link, &TeamMessage::GaveUp(cause.clone())));
    }

    fn received_failure(&self) -> Option<Error> {
        self.failure.clone()
    }

    fn known(&self, id: ProcessId) -> Option<Arc<Process>> {
        self.context().ok()?.directory.get(id)
    }

    fn remember(&mut self, processes: &Arc<Processes>) {
        _ = self.context().inspect(|context| context.directory.extend(&processes.list));
    }

    fn without_libucc(&mut self, config: EngineConfig, processes: &Processes) -> Option<String> {
        let loaded = || self.context().and_then(|context| context.libucc());
        (config.rules_out_libucc().map(str::to_owned))
            .or_else(|| self.pid_clash(processes))
            .or_else(|| loaded().err().map(|error| error.to_string()))
    }

    fn shares_a_live_team(&mut self) -> bool {
        self.live_teams().is_some_and(|live| live.knows_a_member())
    }

    fn find_death(&mut self, report: Option<Suspect>) -> Option<(Suspect, Error)> {
        self.live_teams.as_mut()?.find_death(report)
    }

    fn stall_time(&mut self) -> Option<Duration> {
        self.live_teams();
        self.stall_time
            .filter(|_| self.forming.as_ref().is_some_and(|f| f.processes.get().is_none()))
    }

    fn warn(&mut self, warning: &str) {
        log::warn!("{warning}");
    }

    fn show_stacks(&mut self, ranks: &[usize], purpose: Purpose) {
        let (Ok((context, _)), Some(live)) = (&self.entry, &self.live_teams) else { return };
        let known = ranks.iter().filter_map(|&rank| *live.processes.get(rank)?).take(MOST_NAMED);
        let asked = Vec::from_iter(known.filter_map(|id| context.teams.ask_for_stack(id, purpose)));
        let end =
            Instant::now() + if purpose == Purpose::Timeout { STACK_TIME } else { Duration::ZERO };
        for (team, rank) in asked {
            let is_shown = || team.monitor().with(|detector, _| detector.has_shown_stack(rank));
            while Instant::now() < end && !is_shown() {
                std::thread::sleep(CHECK_INTERVAL);
            }
        }
    }

    fn is_asked_who_is_absent(&mut self, epoch: Option<&str>) -> bool {
        let Some(forming) = &self.forming else { return false };
        *forming.epoch.lock() = epoch.map(str::to_owned);
        forming.is_asked.load(Relaxed)
    }

    fn tell_who_is_absent(&mut self, ranks: Vec<usize>) {
        let Some(forming) = &self.forming else { return };
        *forming.absent.lock() = ranks.into_iter().collect();
        // Pairs with the load in the inspector's survey.
        forming.is_asked.store(false, Release);
    }
}
