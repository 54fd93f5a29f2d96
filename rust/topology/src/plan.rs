//! Gives each local rank its cores.

use serde::{Deserialize, Serialize};

use crate::cpus::CpuSet;
use crate::device::Nic;
use crate::error::{Error, bail};
use crate::launch::Launch;
use crate::locality::{Region, part};
use crate::machine::{Machine, restrict};
use crate::process::LocalRank;
use crate::view::View;

/// More than any host runs.
const MAX_RANKS: usize = 4096;

/// One local rank's part of the machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The local rank.
    pub rank: usize,
    /// Whole cores, unless there are fewer cores than ranks.
    pub cpus: CpuSet,
    /// The machine's index of its GPU.
    pub gpu: Option<usize>,
}

/// The unit of assignment: a core, or one CPU if cores are too few.
struct Unit {
    cpus: CpuSet,
    node: Option<u32>,
}

impl View {
    /// The plan for `ranks` ranks that inherit this affinity, as torchrun's do.
    pub fn plan_for(&self, ranks: usize) -> Result<Vec<Share>, Error> {
        let (machine, gpus) = (&self.machine, self.visible().gpus);
        // Stay within the inherited affinity, unless it has too few cores or is far from the GPUs.
        let inherited = restrict(&machine.cpuset, &self.affinity);
        let plan = machine.plan(&inherited, &gpus, ranks)?;
        match machine.cores_of(&inherited).len() >= ranks && machine.far_ranks(&plan).is_empty() {
            true => Ok(plan),
            false => machine.plan(&machine.cpuset, &gpus, ranks),
        }
    }

    /// This rank's share, and the warnings of the plan that it is from. Each rank works it out
    /// alone, from what all of them have in common.
    pub fn share(&self, launch: &Launch) -> Result<(Share, Vec<String>), Error> {
        let (machine, gpus, (rank, ranks)) = (&self.machine, self.visible().gpus, launch.local()?);
        let (mut plan, own) = match (&gpus[..], launch.gpus_on_host) {
            // Slurm shows each task only its own GPU, so the others' are unknown.
            (&[gpu], Some(job_gpus @ 2..)) => {
                let sharers = ranks.div_ceil(job_gpus);
                match machine.cpuset.and(&machine.regions()[gpu].local) {
                    none if none.is_empty() => {
                        (vec![Share { rank, cpus: self.affinity.clone(), gpu: Some(gpu) }], 0)
                    }
                    near => (machine.plan(&near, &[gpu], sharers)?, rank % sharers),
                }
            }
            _ if launch.has_common_affinity || ranks == 1 => (self.plan_for(ranks)?, rank),
            // srun and mpirun bind each rank differently, so only the cpuset is common to them.
            _ => (machine.plan(&machine.cpuset, &gpus, ranks)?, rank),
        };
        let warnings = self.warnings_of(&plan);
        Ok((Share { rank, ..plan.swap_remove(own) }, warnings))
    }

    /// What is wrong with the plan that this view shows, each with what to do.
    pub fn plan_warnings(&self) -> Vec<String> {
        if self.plan.is_empty() { Vec::new() } else { self.warnings_of(&self.plan) }
    }

    fn warnings_of(&self, plan: &[Share]) -> Vec<String> {
        let guess = |reason| format!("the cores may be far from the GPU, as {reason}");
        self.visible()
            .ambiguity
            .map(guess)
            .into_iter()
            .chain(self.machine.plan_warnings(plan))
            .collect()
    }
}

impl Machine {
    /// Whether most of `cpus` are outside both the GPU's NUMA node and the near part of its region.
    pub(crate) fn is_far(&self, cpus: &CpuSet, gpu: usize, region: &Region) -> bool {
        let Some(node) = self.gpus[gpu].numa.and_then(|id| self.node(id)) else { return false };
        let near = cpus.iter().filter(|cpu| node.cpus.contains(cpu) || region.near.contains(cpu));
        near.count() * 2 <= cpus.len()
    }

    /// The first NIC that one of `ranks` ranks takes, if those like its nearest are on one network.
    pub(crate) fn nic_for(&self, share: &Share, ranks: usize) -> Option<&Nic> {
        let nearest = self.nearest_nic(&share.cpus, share.gpu)?;
        let names = |nic: &Nic| (nic.rdma_devices.is_empty(), nic.interfaces.is_empty());
        let is_alike = |nic: &&Nic| nic.model == nearest.model && names(nic) == names(nearest);
        let alike = Vec::from_iter(self.nics.iter().filter(is_alike));
        let local = LocalRank { rank: share.rank, size: Some(ranks) };
        self.share_nics(&share.cpus, &alike, |nic| nic.numa, local).first().copied()
    }

    fn far_ranks(&self, plan: &[Share]) -> CpuSet {
        let regions = self.regions();
        let is_far = |s: &&Share| s.gpu.is_some_and(|gpu| self.is_far(&s.cpus, gpu, &regions[gpu]));
        plan.iter().filter(is_far).map(|share| share.rank as u32).collect()
    }

    /// A warning, with what to do, for each way in which the cpuset has forced a poor plan.
    pub(crate) fn plan_warnings(&self, plan: &[Share]) -> Vec<String> {
        let mut warnings = Vec::new();
        let cores = self.cores_of(&CpuSet::union_of(plan.iter().map(|share| &share.cpus))).len();
        if cores < plan.len() {
            let ranks = plan.len();
            warnings.push(format!(
                "the plan has {cores} cores for {ranks} ranks. Ask for more (srun -c)"
            ));
        }
        let far = self.far_ranks(plan);
        if !far.is_empty() {
            warnings.push(format!(
                "the plan has no cores beside the GPU of local {}. Ask for those cores too, or \
                 for other GPUs",
                far.named("rank")
            ));
        }
        warnings
    }

    /// Divides `pool` among `ranks` ranks. Rank i is taken to use `gpus[i % gpus.len()]`, because
    /// that is what scripts do with their local rank.
    pub(crate) fn plan(
        &self,
        pool: &CpuSet,
        gpus: &[usize],
        ranks: usize,
    ) -> Result<Vec<Share>, Error> {
        if !(1..=MAX_RANKS).contains(&ranks) {
            bail!("a plan is for 1 to {MAX_RANKS} ranks, not {ranks}");
        }
        let units = self.units(pool, ranks);
        let gpu_of = |rank: usize| gpus.get(rank.checked_rem(gpus.len())?).copied();
        let picks = match gpus {
            [] => (0..ranks).map(|rank| part(units.len(), ranks, rank).collect()).collect(),
            _ => self.pick_near_gpus(&units, &Vec::from_iter((0..ranks).filter_map(gpu_of))),
        };
        let share = |(rank, picks): (usize, Vec<usize>)| {
            let cpus = CpuSet::union_of(picks.iter().map(|&unit| &units[unit].cpus));
            Share { rank, cpus, gpu: gpu_of(rank) }
        };
        Ok(picks.into_iter().enumerate().map(share).collect())
    }

    /// At least `ranks` units, with neighbours next to each other.
    fn units(&self, pool: &CpuSet, ranks: usize) -> Vec<Unit> {
        let cores = self.cores_in_order().into_iter();
        let cores = cores.map(|core| Unit { cpus: core.cpus.and(pool), node: core.node });
        let cores = Vec::from_iter(cores.filter(|core| !core.cpus.is_empty()));
        if cores.len() >= ranks {
            return cores;
        }
        // Every core is used before any second thread, and every thread before any is used twice.
        let mut threads = Vec::from_iter(cores.iter().enumerate().flat_map(|(core, unit)| {
            unit.cpus.ids().enumerate().map(move |(nth, cpu)| (nth, core, cpu))
        }));
        threads.sort();
        let mut used = Vec::from_iter(threads.iter().cycle().take(ranks));
        used.sort_by_key(|&&(nth, core, _)| (core, nth));
        let unit = |&(_, core, cpu): &(usize, usize, u32)| Unit {
            cpus: CpuSet::from_iter([cpu]),
            node: cores[core].node,
        };
        used.into_iter().map(unit).collect()
    }

    /// The same number of units for each rank, as near as can be to its entry of `gpus`.
    fn pick_near_gpus(&self, units: &[Unit], gpus: &[usize]) -> Vec<Vec<usize>> {
        let regions = self.regions();
        let sharers = |gpu: usize, ranks: &[usize]| ranks.iter().filter(|&&g| g == gpu).count();
        let local_units = Vec::from_iter(regions.iter().map(|region| {
            Vec::from_iter((0..units.len()).filter(|&n| units[n].cpus.is_subset(&region.local)))
        }));
        let mut used = gpus.to_vec();
        used.sort();
        used.dedup();

        // Ranks wait for each other, so more cores for some would gain nothing. Each gets as many
        // as the rank with the fewest local cores, unless that is under half of what it could get.
        let per_rank = |&gpu: &usize| self.cores_of(&regions[gpu].local).len() / sharers(gpu, gpus);
        let most = used.iter().map(per_rank).max().unwrap_or(1).clamp(1, units.len() / gpus.len());
        let fewest = used.iter().map(|&gpu| local_units[gpu].len() / sharers(gpu, gpus)).min();
        let quota = fewest.filter(|fewest| fewest * 2 >= most).map_or(most, |n| n.min(most));

        let mut is_free = vec![true; units.len()];
        let mut picks = vec![Vec::new(); gpus.len()];
        let mut take = |rank: usize, candidates: &[usize]| {
            for &unit in candidates {
                if picks[rank].len() < quota && std::mem::take(&mut is_free[unit]) {
                    picks[rank].push(unit);
                }
            }
        };
        for (rank, &gpu) in gpus.iter().enumerate() {
            let local = &local_units[gpu];
            take(rank, &local[part(local.len(), sharers(gpu, gpus), sharers(gpu, &gpus[..rank]))]);
        }
        // No rank takes cores of another node until all have taken the free cores of their own.
        for may_leave in [false, true] {
            for &gpu in &used {
                let node = self.gpus[gpu].numa;
                let mut nearest = Vec::from_iter(0..units.len());
                nearest.retain(|&unit| may_leave || units[unit].node == node);
                nearest.sort_by_cached_key(|&unit| {
                    let is_ours = units[unit].cpus.is_subset(&regions[gpu].all);
                    (self.distance(node, units[unit].node), !is_ours)
                });
                (0..gpus.len()).filter(|&r| gpus[r] == gpu).for_each(|rank| take(rank, &nearest));
            }
        }
        picks
    }
}
