//! Reads CPUs, caches and NUMA nodes from Linux's `/sys` and `/proc`.

use std::collections::BTreeMap;

use super::{Root, cpuset, pci};
use crate::Variables;
use crate::cpus::{CpuSet, MAX_CPUS};
use crate::error::{Error, bail};
use crate::machine::{Machine, NumaNode, Package, restrict};
use crate::view::View;

const CPUS: &str = "sys/devices/system/cpu";
const NODES: &str = "sys/devices/system/node";

/// The machine as `process` sees it, which is a pid or `self`.
pub(crate) fn view(root: &Root, process: &str, variables: &Variables) -> Result<View, Error> {
    let status = |key| root.field(&format!("proc/{process}/status"), key)?.parse::<CpuSet>().ok();
    let (numa_nodes, affinity) = (numa_nodes(root)?, status("Cpus_allowed_list"));
    let cpus = match online(root)? {
        none if none.is_empty() => CpuSet::union_of(numa_nodes.iter().map(|node| &node.cpus)),
        cpus => cpus,
    };
    let Some(cpus) = Some(cpus).filter(|cpus| !cpus.is_empty()).or(affinity.clone()) else {
        bail!("it lists no CPU in {CPUS}. Name the folder that holds sys/ and proc/");
    };
    let core = |cpu| {
        root.cpus(&format!("{CPUS}/cpu{cpu}/topology"), "thread_siblings_list", "thread_siblings")
    };
    let machine = Machine {
        packages: packages(root, &cpus)?,
        cores: groups(&cpus, core)?,
        l3_regions: groups(&cpus, |cpu| l3_region(root, cpu))?,
        cpuset: cpuset(root, process, "cpus").unwrap_or_default(),
        memory_nodes: status("Mems_allowed_list")
            .or_else(|| cpuset(root, process, "mems"))
            .unwrap_or_default(),
        numa_nodes,
        cpus,
        ..Machine::default()
    };
    let mut view =
        View::of_job(pci::add_devices(root, machine.normalize()?)?.normalize()?, variables);
    if let Some(affinity) = affinity {
        view.affinity = restrict(&view.machine.cpus, &affinity);
    }
    Ok(view)
}

fn online(root: &Root) -> Result<CpuSet, Error> {
    let listed = root.list(&format!("{CPUS}/online"))?;
    if !listed.is_empty() {
        return Ok(listed);
    }
    let is_online = |cpu: &u32| root.number(&format!("{CPUS}/cpu{cpu}/online")) != Some(0);
    Ok(root.numbered(CPUS, "cpu").ids().filter(|&cpu| cpu < MAX_CPUS).filter(is_online).collect())
}

/// Asks only the first CPU of each group, which keeps a large machine quick to read.
fn groups(
    cpus: &CpuSet,
    group_of: impl Fn(u32) -> Result<CpuSet, Error>,
) -> Result<Vec<CpuSet>, Error> {
    let (mut groups, mut seen) = (Vec::new(), CpuSet::default());
    for cpu in cpus.ids() {
        if !seen.contains(&cpu) {
            let group = group_of(cpu)?;
            seen.extend(group.ids());
            groups.push(group);
        }
    }
    Ok(groups)
}

fn l3_region(root: &Root, cpu: u32) -> Result<CpuSet, Error> {
    let caches = format!("{CPUS}/cpu{cpu}/cache");
    let indices = root.numbered(&caches, "index");
    let mut folders = indices.iter().rev().map(|index| format!("{caches}/index{index}"));
    match folders.find(|folder| root.number(&format!("{folder}/level")) == Some(3)) {
        Some(folder) => root.cpus(&folder, "shared_cpu_list", "shared_cpu_map"),
        None => Ok(CpuSet::default()),
    }
}

fn packages(root: &Root, cpus: &CpuSet) -> Result<Vec<Package>, Error> {
    let folder = |cpu| format!("{CPUS}/cpu{cpu}/topology");
    let (mut packages, mut unnumbered) = (BTreeMap::<u32, CpuSet>::new(), CpuSet::default());
    for cpu in cpus.ids() {
        match root.number(&format!("{}/physical_package_id", folder(cpu))) {
            Some(id) => packages.entry(id).or_default().extend([cpu]),
            None => unnumbered.extend([cpu]),
        }
    }
    // The id is -1 where the firmware gives none, but the kernel still knows who shares a package.
    let siblings = |cpu| root.cpus(&folder(cpu), "core_siblings_list", "core_siblings");
    let free_ids = (0..).filter(|id| !packages.contains_key(id));
    let numbered = Vec::from_iter(free_ids.zip(groups(&unnumbered, siblings)?));
    Ok(packages.into_iter().chain(numbered).map(|(id, cpus)| Package { id, cpus }).collect())
}

pub(crate) fn numa_nodes(root: &Root) -> Result<Vec<NumaNode>, Error> {
    let ids = root.numbered(NODES, "node");
    let node = |id| {
        let folder = format!("{NODES}/node{id}");
        let row = root.text(&format!("{folder}/distance")).unwrap_or_default();
        let row = Vec::from_iter(row.split_whitespace().map_while(|n| n.parse::<u32>().ok()));
        // The row has no ids, so it means nothing unless every node is there.
        let distances = ids.ids().zip(row.iter().copied()).filter(|_| row.len() == ids.len());
        let cpus = root.cpus(&folder, "cpulist", "cpumap")?;
        Ok(NumaNode { id, cpus, distances: distances.collect() })
    };
    ids.ids().map(node).collect()
}
