//! The model of a machine, which every reader fills in the same way.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::cpus::{CpuSet, MAX_CPUS};
use crate::device::{Gpu, Nic};
use crate::error::{Error, bail, printable};

/// More nodes than Linux supports, and more GPUs than any machine has. It bounds the work that a
/// file can cause.
const MAX_PARTS: usize = 1024;

/// The distances that ACPI assumes where the firmware gives none.
const LOCAL: u32 = 10;
const REMOTE: u32 = 20;

/// A socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Package {
    /// The kernel's id, or where it has none, one that no other package has.
    pub id: u32,
    /// Its online CPUs.
    pub cpus: CpuSet,
}

/// Memory, and the CPUs that are nearest to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NumaNode {
    /// The kernel's id.
    pub id: u32,
    /// Its online CPUs. A GPU's own memory has none.
    pub cpus: CpuSet,
    /// The distance to each node, by id, where known.
    #[serde(default)]
    pub distances: BTreeMap<u32, u32>,
}

/// The whole machine, and the part of it that the job's cpuset allows. A list is empty where the
/// source does not tell.
///
/// Its fields, in this order, are part of the saved JSON format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// The online CPUs, which are hardware threads.
    pub cpus: CpuSet,
    /// The sockets.
    #[serde(default)]
    pub packages: Vec<Package>,
    /// The CPUs of each core. Every CPU is in exactly one.
    pub cores: Vec<CpuSet>,
    /// The CPUs that share each level 3 cache.
    pub l3_regions: Vec<CpuSet>,
    /// In order of id.
    pub numa_nodes: Vec<NumaNode>,
    /// In PCI order.
    pub gpus: Vec<Gpu>,
    /// In PCI order.
    pub nics: Vec<Nic>,
    /// The CPUs that the job may use, whatever its affinity is now.
    #[serde(default)]
    pub cpuset: CpuSet,
    /// The nodes whose memory the job may use.
    #[serde(default)]
    pub memory_nodes: CpuSet,
}

/// A core, with the indices of the parts that hold it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Core<'a> {
    pub(crate) package: Option<usize>,
    /// An id, not an index.
    pub(crate) node: Option<u32>,
    pub(crate) l3: Option<usize>,
    pub(crate) cpus: &'a CpuSet,
}

impl Machine {
    /// Sorts and trims what a reader found, so that the fields' documented invariants hold.
    pub(crate) fn normalize(mut self) -> Result<Self, Error> {
        match self.cpus.last() {
            None => bail!("it describes no CPU"),
            Some(&id) if id >= MAX_CPUS => bail!("it has CPU {id}, above Linux's limit"),
            Some(_) => {}
        }
        if self.numa_nodes.len().max(self.gpus.len()) > MAX_PARTS {
            bail!("it has more than {MAX_PARTS} NUMA nodes or GPUs");
        }
        self.packages.sort_by_key(|package| package.id);
        make_disjoint(&self.cpus, self.packages.iter_mut().map(|package| &mut package.cpus));
        self.packages.retain(|package| !package.cpus.is_empty());

        // hwloc gives a node of high-bandwidth or GPU memory the CPUs of its neighbour.
        self.numa_nodes.sort_by_key(|node| node.id);
        self.numa_nodes.dedup_by_key(|node| node.id);
        make_disjoint(&self.cpus, self.numa_nodes.iter_mut().map(|node| &mut node.cpus));

        self.cores.extend(self.cpus.ids().map(|cpu| CpuSet::from_iter([cpu])));
        for sets in [&mut self.cores, &mut self.l3_regions] {
            make_disjoint(&self.cpus, sets.iter_mut());
            sets.retain(|set| !set.is_empty());
            sets.sort();
        }

        self.gpus.sort_by_key(|gpu| gpu.pci);
        self.gpus.dedup_by_key(|gpu| gpu.pci);
        for (index, gpu) in self.gpus.iter_mut().enumerate() {
            gpu.index = index;
            let texts = [&mut gpu.vendor, &mut gpu.model, &mut gpu.uuid];
            texts.into_iter().flatten().for_each(|text| *text = printable(text));
        }
        self.nics.sort_by_key(|nic| nic.pci);
        self.nics.dedup_by_key(|nic| nic.pci);
        for (index, nic) in self.nics.iter_mut().enumerate() {
            nic.index = index;
            for names in [&mut nic.interfaces, &mut nic.rdma_devices] {
                names.iter_mut().for_each(|name| *name = printable(name));
                names.sort();
            }
        }

        let nodes = self.numa_nodes.iter().map(|node| node.id).collect();
        self.memory_nodes = restrict(&nodes, &self.memory_nodes);
        self.cpuset = restrict(&self.cpus, &self.cpuset);
        Ok(self)
    }

    pub(crate) fn node(&self, id: u32) -> Option<&NumaNode> {
        let index = self.numa_nodes.binary_search_by_key(&id, |node| node.id).ok()?;
        Some(&self.numa_nodes[index])
    }

    /// The node of a device that is local to `cpus`. `None` if they span all of several nodes.
    pub(crate) fn node_local_to(&self, cpus: &CpuSet) -> Option<u32> {
        let nodes = self.numa_nodes.iter().filter(|node| !node.cpus.is_empty());
        let (near, far): (Vec<_>, Vec<_>) = nodes.partition(|node| !node.cpus.is_disjoint(cpus));
        near.first().filter(|_| near.len() == 1 || !far.is_empty()).map(|node| node.id)
    }

    /// An unknown node counts as remote.
    pub(crate) fn distance(&self, from: Option<u32>, to: Option<u32>) -> u32 {
        let known = || self.node(from?)?.distances.get(&to?).copied();
        known().unwrap_or(if from == to { LOCAL } else { REMOTE })
    }

    /// The cores, with neighbours next to each other. CPU ids may alternate between packages.
    pub(crate) fn cores_in_order(&self) -> Vec<Core<'_>> {
        let packages = owners(self.packages.iter().map(|package| &package.cpus));
        let nodes = owners(self.numa_nodes.iter().map(|node| &node.cpus));
        let l3_regions = owners(self.l3_regions.iter());
        let mut cores = Vec::from_iter(self.cores.iter().filter_map(|cpus| {
            let cpu = cpus.first()?;
            Some(Core {
                package: packages.get(cpu).copied(),
                node: nodes.get(cpu).map(|&index| self.numa_nodes[index].id),
                l3: l3_regions.get(cpu).copied(),
                cpus,
            })
        }));
        cores.sort();
        cores
    }

    /// The cores that `cpus` touch, each known by its first CPU.
    pub(crate) fn cores_of(&self, cpus: &CpuSet) -> CpuSet {
        let touched = self.cores.iter().filter(|core| !core.is_disjoint(cpus));
        touched.filter_map(|core| core.first().copied()).collect()
    }

    /// The node from which a process on `cpus` should take memory, if they are all in one node.
    pub(crate) fn memory_node_for(&self, cpus: &CpuSet) -> Option<u32> {
        let own = self.numa_nodes.iter().find(|node| cpus.is_subset(&node.cpus))?.id;
        self.memory_nodes.ids().min_by_key(|&id| (id != own, self.distance(Some(own), Some(id))))
    }
}

/// Leaves each online CPU in the first set that names it, and no other CPU in any.
fn make_disjoint<'a>(online: &CpuSet, sets: impl Iterator<Item = &'a mut CpuSet>) {
    let mut unclaimed = (**online).clone();
    for set in sets {
        *set = set.ids().filter(|cpu| unclaimed.remove(cpu)).collect();
    }
}

/// The part of `all` within `limit`. If that is empty, the limit is taken as unknown and ignored.
pub(crate) fn restrict(all: &CpuSet, limit: &CpuSet) -> CpuSet {
    Some(all.and(limit)).filter(|left| !left.is_empty()).unwrap_or_else(|| all.clone())
}

fn owners<'a>(sets: impl Iterator<Item = &'a CpuSet>) -> HashMap<u32, usize> {
    sets.enumerate().flat_map(|(index, set)| set.ids().map(move |cpu| (cpu, index))).collect()
}
