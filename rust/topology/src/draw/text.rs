//! What `ucc-rs topo` prints. It is ASCII, since a batch job's log may be read anywhere.

use super::{columns, counted};
use crate::cpus::CpuSet;
use crate::device::Nic;
use crate::machine::Core;
use crate::view::View;

/// Keeps a line of cores within about 100 columns.
const CPUS_PER_LINE: usize = 16;

struct Branch {
    label: String,
    children: Vec<Branch>,
}

impl Branch {
    fn leaf(label: String) -> Self {
        Self { label, children: Vec::new() }
    }

    /// A level that the source does not describe is left out, and its children move up.
    fn level(label: Option<String>, children: Vec<Self>) -> Vec<Self> {
        match label {
            Some(label) => vec![Self { label, children }],
            None => children,
        }
    }

    fn draw(branches: &[Self], indent: &str, lines: &mut Vec<String>) {
        for (nth, branch) in branches.iter().enumerate() {
            let (fork, stem) =
                if nth + 1 < branches.len() { ("|- ", "|  ") } else { ("`- ", "   ") };
            lines.push(format!("{indent}{fork}{}", branch.label));
            Self::draw(&branch.children, &format!("{indent}{stem}"), lines);
        }
    }
}

impl View {
    /// The machine as a tree, in which a star marks what the process may use.
    pub fn tree(&self) -> String {
        let cpuset = self.machine.cpuset.named("CPU");
        let tree = self.tree_with("*");
        format!("{tree}\n* marks what this process may use. Its job's cpuset has {cpuset}.")
    }

    /// The same with no process in it.
    pub fn machine_tree(&self) -> String {
        let (machine, tree) = (&self.machine, self.tree_with(""));
        match machine.cpuset == machine.cpus {
            true => tree,
            false => format!("{tree}\nThe job's cpuset has {}.", machine.cpuset.named("CPU")),
        }
    }

    fn tree_with(&self, mark: &str) -> String {
        let machine = &self.machine;
        let mut devices = self.device_branches(mark);
        let mut devices_of = |node: Option<u32>| {
            Vec::from_iter(devices.extract_if(.., |(at, _)| *at == node).map(|(_, branch)| branch))
        };
        let mut top = Vec::new();
        for package in machine.cores_in_order().chunk_by(|a, b| a.package == b.package) {
            let mut nodes = Vec::new();
            for node in package.chunk_by(|a, b| a.node == b.node) {
                let regions = node.chunk_by(|a, b| a.l3 == b.l3);
                let mut parts =
                    Vec::from_iter(regions.flat_map(|cores| self.l3_branch(cores, mark)));
                let id = node[0].node;
                parts.extend(id.map(|_| devices_of(id)).unwrap_or_default());
                nodes.extend(Branch::level(id.map(|id| self.node_label(id, mark)), parts));
            }
            let id = package[0].package.map(|nth| machine.packages[nth].id);
            top.extend(Branch::level(id.map(|id| format!("Package {id}")), nodes));
        }
        for node in machine.numa_nodes.iter().filter(|node| node.cpus.is_empty()) {
            let label = format!("{}: memory only", self.node_label(node.id, mark));
            top.push(Branch { label, children: devices_of(Some(node.id)) });
        }
        top.extend(devices.into_iter().map(|(_, branch)| branch));

        let mut lines = vec![format!("Machine: {}", machine.headline())];
        Branch::draw(&top, "", &mut lines);
        lines.join("\n")
    }

    fn node_label(&self, id: u32, mark: &str) -> String {
        format!("NUMA node {id}{}", marked(mark, self.machine.memory_nodes.contains(&id)))
    }

    fn l3_branch(&self, cores: &[Core<'_>], mark: &str) -> Vec<Branch> {
        let thread = |cpu: u32| format!("{cpu}{}", marked(mark, self.affinity.contains(&cpu)));
        let core = |core: &Core<'_>| Vec::from_iter(core.cpus.ids().map(thread)).join("+");
        let lines = cores.chunks((CPUS_PER_LINE / cores[0].cpus.len()).max(1));
        let lines = lines.map(|cores| Vec::from_iter(cores.iter().map(core)).join(" "));
        let cpus = CpuSet::union_of(cores.iter().map(|core| core.cpus)).named("CPU");
        let label = |nth| format!("L3 region {nth}: {}, {cpus}", counted(cores.len(), "core"));
        let lines = lines.map(|line| Branch::leaf(format!("cores {line}")));
        Branch::level(cores[0].l3.map(label), lines.collect())
    }

    /// Each GPU and NIC, with its node.
    fn device_branches(&self, mark: &str) -> Vec<(Option<u32>, Branch)> {
        let (regions, visible) = (self.machine.regions(), self.visible().gpus);
        let gpus = self.machine.gpus.iter().zip(regions).map(|(gpu, region)| {
            let mark = marked(mark, visible.contains(&gpu.index));
            let mut label = format!("GPU {}{mark}: {}", gpu.index, gpu.label());
            if !region.local.is_empty() {
                label += &format!(", goes with {}", region.local.named("CPU"));
            }
            (gpu.numa, Branch::leaf(label))
        });
        let nics = self.machine.nics.iter();
        let nic = |n: &Nic| (n.numa, Branch::leaf(format!("NIC {}: {}", n.index, n.label())));
        gpus.chain(nics.map(nic)).collect()
    }

    /// The affinity and the GPU, in the form that users of OLCF's machines know, and the NIC.
    pub fn summary(&self, pid: u32) -> String {
        let cpus = Vec::from_iter(self.affinity.ids().map(|cpu| cpu.to_string())).join(" ");
        let gpu = match (self.suggested_gpu(), self.suggested_device()) {
            (Some(gpu), Ok(Some(device))) if device != gpu => {
                format!("{gpu} (device {device} to this process)")
            }
            (Some(gpu), _) => gpu.to_string(),
            (None, _) if self.machine.gpus.is_empty() => "none (this machine has no GPU)".into(),
            (None, _) => "none (no GPU is visible to this process)".into(),
        };
        let nic = self.nearest_nic().map_or("none (no NIC on the PCI bus)".into(), |n| n.label());
        format!(
            "core affinity for PID {pid}: {cpus}\nSuggested GPU for PID {pid}: {gpu}\n\
             Nearest NIC for PID {pid}: {nic}"
        )
    }

    /// The plan, with a row for each rank. It is empty if there is no plan.
    pub fn plan_table(&self) -> String {
        if self.plan.is_empty() {
            return String::new();
        }
        let mut rows = vec![["local rank", "GPU", "CPUs", "NIC"].map(str::to_owned)];
        rows.extend(self.plan.iter().map(|share| {
            let gpu = share.gpu.map_or("-".into(), |gpu| gpu.to_string());
            let nic = self.machine.nic_for(share, self.plan.len()).map_or("-".into(), Nic::label);
            [share.rank.to_string(), gpu, share.cpus.to_string(), nic]
        }));
        columns(&rows).join("\n")
    }
}

fn marked(mark: &str, is_usable: bool) -> &str {
    if is_usable { mark } else { "" }
}
