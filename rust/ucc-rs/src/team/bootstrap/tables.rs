//! What goes up the tree from each rank, and the tables that rank 0 makes of it and sends down.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::cores::{Cores, Load};
use super::engine_choice::EngineConfig;
use super::oversubscription::{self, CpuBudget};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::host_map::HostMap;
use crate::base::id::{ProcessId, TeamId};
use crate::context::directory::Process;
use crate::fault::roster::{Identity, Roster};
use crate::team::TeamSpec;
use crate::transport::ucx::team::Target;

/// A rank's place in this team.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) id: ProcessId,
    pub(super) team_id: TeamId,
    pub(super) global_rank: usize,
    /// Whether it reaches a neighbour over UCX. If no rank does, all share a host.
    pub(super) has_remote_neighbour: bool,
}

/// Each rank's process.
pub(super) struct Processes {
    pub(super) list: Vec<Arc<Process>>,
    /// Which ranks may share a host. Only their sockets can say whether they do.
    pub(super) domains: HostMap,
}

impl Processes {
    pub(super) fn new(list: Vec<Arc<Process>>) -> Self {
        let mut firsts = HashMap::new();
        let ranks = list.iter().enumerate();
        let domains = HostMap::new(ranks.map(|(rank, p)| *firsts.entry(&p.domain).or_insert(rank)));
        Self { list, domains }
    }
}

impl Serialize for Processes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.list.iter().map(|process| &**process))
    }
}

impl<'de> Deserialize<'de> for Processes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::new(Vec::deserialize(deserializer)?.into_iter().map(Arc::new).collect()))
    }
}

/// What a rank reports once it has tried the sockets of its domain.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Report {
    /// The first rank that it can share memory with, which may be itself.
    pub(super) leader: usize,
    pub(super) without_libucc: Option<String>,
    pub(super) cores: Cores,
    pub(super) budget: CpuBudget,
}

/// A map of the hosts, which travels as each rank's host.
pub(super) struct Hosts {
    pub(super) map: Arc<HostMap>,
    size: usize,
}

impl Hosts {
    fn new(labels: Vec<usize>) -> Self {
        Self { size: labels.len(), map: Arc::new(HostMap::new(labels)) }
    }
}

impl Serialize for Hosts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq((0..self.size).map(|rank| self.map.host_of(rank)))
    }
}

impl<'de> Deserialize<'de> for Hosts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::new)
    }
}

/// What rank 0 concludes from the reports.
#[derive(Serialize, Deserialize)]
pub(super) struct Decision {
    pub(super) hosts: Hosts,
    /// For each host, that of its whole machine, since containers compete for its CPUs.
    pub(super) loads: Vec<Load>,
    /// `None` if libucc is in use.
    pub(super) reason_for_native: Option<String>,
    /// Whether some ranks share CPUs needlessly.
    pub(super) is_crowded: bool,
}

impl Decision {
    pub(super) fn new(
        roster: &Roster,
        members: &[Member],
        processes: &Processes,
        config: EngineConfig,
        reports: &[Report],
    ) -> Result<Self> {
        let mut seen = HashMap::new();
        for (rank, member) in members.iter().enumerate() {
            if let Some(twin) = seen.insert(member.id, rank) {
                return Err(one_process(roster, &[twin, rank]));
            }
        }
        let reasons = Vec::from_iter(reports.iter().map(|r| r.without_libucc.as_deref()));
        let reason_for_native = match reports.len() {
            1 => Some("a group of one rank has nothing for libucc to do".to_owned()),
            _ => config.reason_for_native(roster, &reasons)?,
        };
        let machine = |rank: usize| &*processes.list[rank].domain.machine;
        let mut cores = HashMap::<_, Vec<_>>::new();
        for (rank, report) in reports.iter().enumerate() {
            cores.entry(machine(rank)).or_default().push(&report.cores);
        }
        let hosts = Hosts::new(reports.iter().map(|report| report.leader).collect());
        let loads = hosts.map.leaders.iter().map(|&rank| Load::of(&cores[machine(rank)])).collect();
        let ranks = reports.iter().enumerate().map(|(rank, r)| (machine(rank), &r.cores, r.budget));
        let is_crowded = oversubscription::warn_once(roster, ranks);
        Ok(Self { hosts, loads, reason_for_native, is_crowded })
    }

    pub(super) fn fits(&self, size: usize) -> bool {
        self.hosts.size == size && self.loads.len() == self.hosts.map.count()
    }
}

pub(super) fn one_process(roster: &Roster, twins: &[usize; 2]) -> Error {
    let both = roster.label_all(twins);
    let message = format!("{both} are one process. Give each rank a process of its own.");
    Error::new(ErrorKind::Invalid, message)
}

impl Process {
    pub(super) fn identity(&self, global_rank: usize) -> Identity {
        Identity { global_rank, host: self.host.clone(), pid: self.pid }
    }
}

pub(super) fn roster(spec: &TeamSpec, members: &[Member], processes: &Processes) -> Roster {
    let ranks = members.iter().zip(&processes.list);
    let members = ranks.map(|(member, process)| process.identity(member.global_rank)).collect();
    Roster { rank: spec.rank, name: spec.name.clone().into(), members }
}

/// All that the ranks have agreed on. Each table has an entry for every rank.
pub(super) struct Agreed {
    pub(super) members: Arc<Vec<Member>>,
    pub(super) processes: Arc<Processes>,
    pub(super) decision: Arc<Decision>,
}

impl Agreed {
    pub(super) fn ids(&self) -> Arc<[(ProcessId, TeamId)]> {
        self.members.iter().map(|member| (member.id, member.team_id)).collect()
    }

    /// The error is a rank with no UCX address.
    pub(super) fn targets(&self) -> Result<Vec<Target>, usize> {
        let mut targets = Vec::with_capacity(self.members.len());
        for (member, process) in self.members.iter().zip(&self.processes.list) {
            let address = process.ucx.as_ref().ok_or(targets.len())?;
            targets.push(Target::new(member.id, member.team_id, address.0.clone()));
        }
        Ok(targets)
    }
}
