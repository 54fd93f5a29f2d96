//! Which cores go with which GPU, and which NIC is nearest.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::cpus::CpuSet;
use crate::device::{Gpu, Nic, VENDORS};
use crate::machine::{Core, Machine, NumaNode};
use crate::process::LocalRank;

/// The CPUs that go with one GPU.
#[derive(Clone, Default)]
pub(crate) struct Region {
    /// Its share of its own NUMA node.
    pub(crate) local: CpuSet,
    /// That, and its share of the nodes of its package that have no GPU.
    pub(crate) near: CpuSet,
    /// That, and its share of such nodes of other packages, to which no GPU is nearer.
    pub(crate) all: CpuSet,
}

/// The `nth` of `parts` runs into which `len` things divide as evenly as they can.
pub(crate) fn part(len: usize, parts: usize, nth: usize) -> Range<usize> {
    nth * len / parts..(nth + 1) * len / parts
}

impl Machine {
    /// The GPUs that a job computes on. PyTorch is built for one vendor, and a second one's GPU
    /// beside NVIDIA's or AMD's is most often an integrated one.
    pub(crate) fn compute_gpus(&self) -> Vec<&Gpu> {
        let of = |vendor| self.gpus.iter().filter(move |gpu| gpu.vendor.as_deref() == Some(vendor));
        let mut choices = VENDORS.into_iter().map(|(_, name)| Vec::from_iter(of(name)));
        choices.find(|gpus| !gpus.is_empty()).unwrap_or_else(|| Vec::from_iter(&self.gpus))
    }

    /// The region of each GPU, by index. It does not depend on what a process may use.
    pub(crate) fn regions(&self) -> Vec<Region> {
        let mut cores = BTreeMap::<_, Vec<Core<'_>>>::new();
        let all_cores = self.cores_in_order();
        all_cores.iter().for_each(|&core| cores.entry(core.node).or_default().push(core));
        let mut gpus = BTreeMap::<_, Vec<usize>>::new();
        for gpu in self.compute_gpus() {
            let node = gpu.numa.filter(|_| cores.contains_key(&gpu.numa));
            gpus.entry(node).or_default().push(gpu.index);
        }

        let mut regions = vec![Region::default(); self.gpus.len()];
        for (node, gpus) in &gpus {
            // GPUs of no known node are as near to one core as to another.
            let cores = if node.is_some() { &cores[node] } else { &all_cores };
            for (&gpu, cpus) in gpus.iter().zip(split_cores(cores, gpus.len())) {
                regions[gpu] = Region { local: cpus.clone(), near: cpus.clone(), all: cpus };
            }
        }
        let mut assigned = BTreeMap::from_iter(gpus.keys().map(|&node| (node, 0)));
        let gpuless = cores.iter().filter(|(node, _)| !gpus.contains_key(node));
        for (&gpuless_node, its_cores) in gpuless.filter(|_| !gpus.contains_key(&None)) {
            let is_other_package =
                |node: &Option<u32>| cores[node][0].package != its_cores[0].package;
            // Of equally distant nodes, one in the same package wins, and then the least used.
            let nearest = assigned.iter_mut().min_by_key(|(node, count)| {
                (self.distance(gpuless_node, **node), is_other_package(node), **count)
            });
            let Some((node, count)) = nearest else { break };
            *count += 1;
            for (&gpu, cpus) in gpus[node].iter().zip(split_cores(its_cores, gpus[node].len())) {
                regions[gpu].all.extend(cpus.ids());
                if !is_other_package(node) {
                    regions[gpu].near.extend(cpus.ids());
                }
            }
        }
        regions
    }

    /// The sum of the distances from each of `cpus` to a device on `node`.
    pub(crate) fn total_distance(&self, cpus: &CpuSet, node: Option<u32>) -> u64 {
        let from = |each: &NumaNode| {
            each.cpus.intersection(cpus).count() as u64
                * u64::from(self.distance(Some(each.id), node))
        };
        self.numa_nodes.iter().map(from).sum()
    }

    /// The one of `candidates` whose region holds most of `cpus`, or else the least distant.
    pub(crate) fn nearest_gpu(&self, cpus: &CpuSet, candidates: &[usize]) -> Option<usize> {
        let regions = self.regions();
        candidates.iter().copied().min_by_key(|&gpu| {
            let held = regions[gpu].all.intersection(cpus).count();
            (Reverse(held), self.total_distance(cpus, self.gpus[gpu].numa), gpu)
        })
    }

    /// Of equally distant NICs, one with RDMA wins, and then the one next to `gpu` on the bus.
    pub(crate) fn nearest_nic(&self, cpus: &CpuSet, gpu: Option<usize>) -> Option<&Nic> {
        let mut by_node = BTreeMap::new();
        self.nics.iter().min_by_key(|nic| {
            let far =
                by_node.entry(nic.numa).or_insert_with(|| self.total_distance(cpus, nic.numa));
            let bus_distance = gpu.map(|gpu| self.gpus[gpu].pci.bus_distance(nic.pci));
            (*far, nic.rdma_devices.is_empty(), nic.interfaces.is_empty(), bus_distance)
        })
    }

    /// A rank's part of some devices that can stand in for each other. It has at least one.
    pub(crate) fn share_nics<T: Copy>(
        &self,
        cpus: &CpuSet,
        all: &[T],
        node: impl Fn(&T) -> Option<u32>,
        local: LocalRank,
    ) -> Vec<T> {
        let distance = |nic: &T| Some(self.total_distance(cpus, Some(node(nic)?)));
        let least = all.iter().filter_map(distance).min();
        // Up to 10% is ignored: a process that spans nodes unevenly sees such differences.
        let is_far =
            |nic: &T| distance(nic).zip(least).is_some_and(|(d, least)| least * 11 < d * 10);
        let near = Vec::from_iter(all.iter().copied().filter(|nic| !is_far(nic)));
        match local.size.filter(|&size| local.rank < size) {
            Some(size) if size == 1 || near.len() == all.len() => {
                let own = part(near.len(), size, local.rank);
                near[own.start..own.end.max(own.start + 1)].to_vec()
            }
            // It is not known how many ranks are near these too. Those that are have successive numbers.
            _ => vec![near[local.rank % near.len()]],
        }
    }

    /// The NIC of a device that is named as UCX does, as in `eth0` or `mlx5_0:1`.
    pub(crate) fn nic_of(&self, name: &str) -> Option<&Nic> {
        let device = name.split(':').next()?;
        self.nics.iter().find(|nic| nic.names().any(|each| each == device))
    }
}

/// Shares the L3 regions of `cores` in order among `count` GPUs, or the cores themselves if there
/// are too few regions. With too few cores as well, neighbouring GPUs get the same one.
fn split_cores(cores: &[Core<'_>], count: usize) -> Vec<CpuSet> {
    let mut units = Vec::from_iter(cores.chunk_by(|a, b| a.l3 == b.l3));
    if units.len() < count {
        units = cores.chunks(1).collect();
    }
    let share = |nth| {
        let Range { start, end } = part(units.len(), count, nth);
        let cores = units[start..end.max(start + 1)].iter().copied().flatten();
        CpuSet::union_of(cores.map(|core| core.cpus))
    };
    (0..count).map(share).collect()
}
