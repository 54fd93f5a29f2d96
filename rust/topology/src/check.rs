//! Compares the placements of a job's ranks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cpus::CpuSet;
use crate::device::PciAddress;
use crate::error::{Error, bail, printable};
use crate::view::View;

const BIND: &str = "Start each rank through `ucc-rs exec --bind`, or call ucc_rs.topology.bind().";

/// Where one rank is, as it tells the others.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    /// The global rank.
    pub rank: u32,
    /// The host's name.
    pub host: String,
    /// The kernel's boot id, which is equal in containers of one machine whatever their host names.
    pub boot_id: String,
    /// The process.
    pub pid: u32,
    /// Its affinity.
    pub cpus: CpuSet,
    /// The NUMA nodes of those CPUs.
    pub numa_nodes: CpuSet,
    /// The machine's index of the GPU that it uses.
    pub gpu: Option<usize>,
    /// The machine's index of the nearest GPU that it sees.
    pub suggested_gpu: Option<usize>,
    /// The name or address of the nearest NIC.
    pub nearest_nic: Option<String>,
    cores: CpuSet,
    job_cores: CpuSet,
    gpu_address: Option<PciAddress>,
    /// Where it should be, if it is far from its GPU.
    better_cpus: Option<CpuSet>,
}

/// What can be wrong with the ranks' placements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    /// Ranks oversubscribe the same cores.
    Crowded,
    /// Ranks use the same GPU.
    SharedGpu,
    /// A rank runs mostly outside its GPU's NUMA node.
    FarFromGpu,
}

/// One problem of some ranks on one host.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Its kind.
    pub problem: Problem,
    /// Global ranks.
    pub ranks: CpuSet,
    /// What is wrong, as a sentence.
    pub message: String,
    /// What to do, as a sentence.
    pub cure: String,
}

impl View {
    /// Where a rank that uses its runtime's `device` is. The caller fills in which rank it is.
    pub fn placement(&self, device: Option<usize>) -> Result<Placement, Error> {
        let (machine, cpus, visible) = (&self.machine, &self.affinity, self.visible());
        let gpu = match (device, visible.ambiguity) {
            (None, _) => None,
            (Some(_), Some(ambiguity)) => return Err(Error::new(ambiguity)),
            (Some(device), None) if device < visible.gpus.len() => Some(visible.gpus[device]),
            (Some(device), None) => {
                bail!("it uses device {device}, but sysfs shows it {} GPUs", visible.gpus.len())
            }
        };
        let regions = machine.regions();
        let far_gpu = gpu.filter(|&gpu| machine.is_far(cpus, gpu, &regions[gpu]));
        let nodes = machine.numa_nodes.iter().filter(|node| !node.cpus.is_disjoint(cpus));
        let nic = self.nearest_nic();
        Ok(Placement {
            cpus: cpus.clone(),
            numa_nodes: nodes.map(|node| node.id).collect(),
            gpu,
            suggested_gpu: self.suggested_gpu(),
            nearest_nic: nic.map(|n| n.names().next().map_or(n.pci.to_string(), str::to_owned)),
            cores: machine.cores_of(cpus),
            job_cores: machine.cores_of(&machine.cpuset),
            gpu_address: gpu.map(|gpu| machine.gpus[gpu].pci),
            better_cpus: far_gpu.map(|gpu| regions[gpu].local.clone()),
            ..Placement::default()
        })
    }
}

/// The groups of ranks that oversubscribe cores on one machine, as indices into `cores`.
///
/// Ranks whose cores overlap form a group. It counts if it has fewer cores than ranks, or if
/// `some_idle` says that the job has cores that no rank uses.
pub fn oversubscribed_groups(cores: &[&CpuSet], some_idle: bool) -> Vec<Vec<usize>> {
    let mut groups = Vec::<(CpuSet, Vec<usize>)>::new();
    for (rank, &own) in cores.iter().enumerate() {
        let (mut used, mut ranks) = (own.clone(), vec![rank]);
        for (theirs, others) in groups.extract_if(.., |(theirs, _)| !theirs.is_disjoint(own)) {
            used.extend(theirs.ids());
            ranks.extend(others);
        }
        ranks.sort();
        groups.push((used, ranks));
    }
    let is_oversubscribed = |(used, ranks): &(CpuSet, Vec<usize>)| {
        // An unpinned rank widens the group, which must not hide ranks pinned to the same core.
        let mut same_cores = BTreeMap::<&CpuSet, usize>::new();
        ranks.iter().for_each(|&rank| *same_cores.entry(cores[rank]).or_default() += 1);
        let is_short = used.len() < ranks.len() || same_cores.iter().any(|(set, &n)| set.len() < n);
        ranks.len() > 1 && (some_idle || is_short)
    };
    groups.sort_by_key(|(_, ranks)| ranks[0]);
    groups.into_iter().filter(is_oversubscribed).map(|(_, ranks)| ranks).collect()
}

/// Everything that is wrong with these placements, in order of rank.
pub fn check(placements: &[Placement]) -> Vec<Finding> {
    let mut hosts = BTreeMap::<&str, Vec<&Placement>>::new();
    placements.iter().for_each(|p| hosts.entry(&p.boot_id).or_default().push(p));
    let mut findings = Vec::new();
    for placements in hosts.values() {
        findings.extend(oversubscription(placements));
        findings.extend(sharing_gpus(placements));
        findings.extend(placements.iter().filter_map(|p| far_from_gpu(p)));
    }
    findings.sort_by_key(|finding| finding.ranks.first().copied());
    findings
}

fn finding(problem: Problem, placements: &[&Placement], what: String, cure: String) -> Finding {
    let ranks = CpuSet::from_iter(placements.iter().map(|p| p.rank));
    let message = printable(&format!("On {}, {} {what}.", placements[0].host, ranks.named("rank")));
    Finding { problem, ranks, message, cure }
}

fn oversubscription(placements: &[&Placement]) -> Vec<Finding> {
    let cores = Vec::from_iter(placements.iter().map(|p| &p.cores));
    let allowed = CpuSet::union_of(placements.iter().map(|p| &p.job_cores)).len();
    let some_idle = CpuSet::union_of(cores.iter().copied()).len() < allowed;
    let describe = |group: Vec<usize>| {
        let group = Vec::from_iter(group.into_iter().map(|nth| placements[nth]));
        let cpus = CpuSet::union_of(group.iter().map(|p| &p.cpus)).named("CPU");
        let used = CpuSet::union_of(group.iter().map(|p| &p.cores)).len();
        let what = format!("crowd onto {cpus}: {used} of the job's {allowed} cores");
        let cure = match placements.len() {
            n if n > allowed => format!("Ask for {n} cores or more (srun -c), or run fewer ranks."),
            _ => BIND.to_owned(),
        };
        finding(Problem::Crowded, &group, what, cure)
    };
    oversubscribed_groups(&cores, some_idle).into_iter().map(describe).collect()
}

fn sharing_gpus(placements: &[&Placement]) -> Vec<Finding> {
    let mut users = BTreeMap::<_, Vec<&Placement>>::new();
    for &placement in placements {
        if let Some(gpu) = placement.gpu_address.zip(placement.gpu) {
            users.entry(gpu).or_default().push(placement);
        }
    }
    let cure = "Give each its own, with torch.cuda.set_device(LOCAL_RANK).";
    let shared = users.into_iter().filter(|(_, group)| group.len() > 1);
    let describe = |((pci, gpu), group): ((PciAddress, usize), Vec<&Placement>)| {
        finding(Problem::SharedGpu, &group, format!("share GPU {gpu} ({pci})"), cure.to_owned())
    };
    shared.map(describe).collect()
}

fn far_from_gpu(placement: &Placement) -> Option<Finding> {
    let (gpu, better) = (placement.gpu?, placement.better_cpus.as_ref()?);
    let (here, there) = (placement.cpus.named("CPU"), better.named("CPU"));
    let what = format!("runs on {here}, far from its GPU {gpu}, which goes with {there}");
    let cure = match better.is_disjoint(&placement.job_cores) {
        true => "Ask for those CPUs too, or use ucc_rs.topology.suggested_device().",
        false => BIND,
    };
    Some(finding(Problem::FarFromGpu, &[placement], what, cure.to_owned()))
}

/// One row for each rank, and then each finding with its cure.
pub fn table(placements: &[Placement], findings: &[Finding]) -> String {
    let or_dash = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or("-".into());
    let titles = ["rank", "host", "pid", "CPUs", "NUMA", "GPU", "nearest GPU", "nearest NIC"];
    let mut rows = vec![titles.map(str::to_owned)];
    rows.extend(placements.iter().map(|placement| {
        [
            placement.rank.to_string(),
            printable(&placement.host),
            placement.pid.to_string(),
            placement.cpus.to_string(),
            or_dash(Some(placement.numa_nodes.to_string())),
            or_dash(placement.gpu.map(|gpu| gpu.to_string())),
            or_dash(placement.suggested_gpu.map(|gpu| gpu.to_string())),
            or_dash(placement.nearest_nic.clone()),
        ]
    }));
    let mut lines = crate::draw::columns(&rows);
    lines.push(String::new());
    lines.extend(findings.iter().map(|finding| format!("{} {}", finding.message, finding.cure)));
    if findings.is_empty() {
        lines.push("No ranks crowd the same cores, share a GPU or sit far from theirs.".into());
    }
    lines.join("\n")
}
