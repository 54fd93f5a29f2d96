//! Makes up machines, and writes them as Linux and hwloc do.

use std::collections::BTreeMap;
use std::fs;

use proptest::prelude::*;
use tempfile::TempDir;

use crate::Variables;
use crate::cpus::CpuSet;
use crate::device::{Gpu, Nic, PciAddress};
use crate::machine::{Machine, NumaNode, Package};
use crate::view::View;

/// A regular machine. Each count is per part of the level above.
#[derive(Clone, Debug)]
pub(super) struct Shape {
    pub(super) packages: u32,
    pub(super) nodes: u32,
    pub(super) l3_regions: u32,
    pub(super) cores: u32,
    pub(super) threads: u32,
    /// Whether CPU ids go round the packages.
    pub(super) alternates: bool,
    /// The node of each GPU, in PCI order.
    pub(super) gpus: Vec<u32>,
    pub(super) nics: Vec<u32>,
    pub(super) gpu_vendor: u16,
}

/// File contents, by path.
pub(super) type Files = BTreeMap<String, String>;

pub(super) fn shapes() -> impl Strategy<Value = Shape> {
    let counts = (1..3u32, 1..4u32, 1..4u32, 1..4u32, 1..3u32, any::<bool>());
    counts.prop_flat_map(|(packages, nodes, l3_regions, cores, threads, alternates)| {
        let devices = |most| prop::collection::vec(0..packages * nodes, 0..most);
        (devices(9), devices(3)).prop_map(move |(gpus, nics)| Shape {
            packages,
            nodes,
            l3_regions,
            cores,
            threads,
            alternates,
            gpus,
            nics,
            ..Shape::dgx()
        })
    })
}

impl Shape {
    /// As OLCF's user guide draws a node.
    pub(super) fn frontier() -> Self {
        Self {
            packages: 1,
            nodes: 4,
            l3_regions: 2,
            cores: 8,
            threads: 2,
            alternates: false,
            gpus: vec![3, 3, 1, 1, 0, 0, 2, 2],
            nics: vec![3, 1, 0, 2],
            gpu_vendor: 0x1002,
        }
    }

    /// Two sockets with 8 cores and two of NVIDIA's GPUs each.
    pub(super) fn dgx() -> Self {
        Self {
            packages: 2,
            nodes: 1,
            l3_regions: 1,
            cores: 8,
            threads: 1,
            alternates: false,
            gpus: vec![0, 0, 1, 1],
            nics: vec![0, 1],
            gpu_vendor: 0x10de,
        }
    }

    /// The CPUs of each run of `len` cores.
    fn runs(&self, len: u32) -> Vec<CpuSet> {
        let per_package = self.nodes * self.l3_regions * self.cores;
        let total = self.packages * per_package;
        let first_cpu = |core: u32| match self.alternates {
            true => core % per_package * self.packages + core / per_package,
            false => core,
        };
        let cpus = |core| (0..self.threads).map(move |nth| first_cpu(core) + nth * total);
        (0..total / len).map(|run| (run * len..(run + 1) * len).flat_map(cpus).collect()).collect()
    }

    pub(super) fn machine(&self) -> Machine {
        let (per_node, nodes) = (self.l3_regions * self.cores, self.packages * self.nodes);
        let distance = |from: u32, to: u32| match () {
            () if from == to => 10,
            () if from / self.nodes == to / self.nodes => 12,
            () => 32,
        };
        let node = |(id, cpus)| NumaNode {
            id,
            cpus,
            distances: (0..nodes).map(|to| (to, distance(id, to))).collect(),
        };
        let pci = |bus: usize| PciAddress::try_from(format!("0000:{bus:02x}:00.0")).unwrap();
        let is_nvidia = self.gpu_vendor == 0x10de;
        let gpu = |(index, &node): (usize, &u32)| Gpu {
            index,
            pci: pci(0x10 + index),
            numa: Some(node),
            vendor: Some(if is_nvidia { "NVIDIA" } else { "AMD" }.into()),
            model: Some(format!("{:04x}:2330", self.gpu_vendor)),
            uuid: Some(format!("GPU-a{index}{}", "f".repeat(14))),
            denied: false,
        };
        let nic = |(index, &node): (usize, &u32)| Nic {
            index,
            pci: pci(0x80 + index),
            numa: Some(node),
            model: Some("15b3:1021".into()),
            interfaces: vec![format!("eth{index}")],
            rdma_devices: vec![format!("mlx5_{index}")],
        };
        let sorted = |len| {
            let mut runs = self.runs(len);
            runs.sort();
            runs
        };
        let cpus = CpuSet::union_of(&self.runs(1));
        let packages = (0..).zip(self.runs(self.nodes * per_node));
        Machine {
            packages: packages.map(|(id, cpus)| Package { id, cpus }).collect(),
            cores: sorted(1),
            l3_regions: sorted(self.cores),
            numa_nodes: (0..).zip(self.runs(per_node)).map(node).collect(),
            gpus: self.gpus.iter().enumerate().map(gpu).collect(),
            nics: self.nics.iter().enumerate().map(nic).collect(),
            cpuset: cpus.clone(),
            memory_nodes: (0..nodes).collect(),
            cpus,
        }
    }

    pub(super) fn view(&self, variables: &Variables) -> View {
        View::of_job(self.machine(), variables)
    }
}

fn mask(cpus: &CpuSet) -> String {
    let bits = |word| cpus.ids().filter(|cpu| cpu / 32 == word).map(|cpu| 1 << (cpu % 32)).sum();
    let words = (0..=cpus.last().unwrap() / 32).rev().map(|word| match bits(word) {
        0u32 if word > 0 => String::new(),
        bits => format!("0x{bits:08x}"),
    });
    Vec::from_iter(words).join(",")
}

pub(super) fn xml(machine: &Machine) -> String {
    let object = |kind: &str, id: u32, cpus: &CpuSet, inside: String| {
        let cpus = mask(cpus);
        format!("<object type=\"{kind}\" os_index=\"{id}\" cpuset=\"{cpus}\">\n{inside}</object>\n")
    };
    let device = |pci: PciAddress, class: &str, model: &Option<String>, inside: String| {
        let kind = format!("{class} [{}] [0000:0000] a1", model.as_ref().unwrap());
        format!(
            "<object type=\"PCIDev\" pci_busid=\"{pci}\" pci_type=\"{kind}\">{inside}</object>\n"
        )
    };
    let named = |name: &str, kind: u32, inside: &str| {
        format!("<object type=\"OSDev\" name=\"{name}\" osdev_type=\"{kind}\">{inside}</object>")
    };
    let core = |cpus: &CpuSet| {
        let thread = |cpu| object("PU", cpu, &CpuSet::from_iter([cpu]), String::new());
        object("Core", 0, cpus, cpus.ids().map(thread).collect())
    };
    let l3_region = |cpus: &CpuSet| {
        let cores = machine.cores.iter().filter(|each| each.is_subset(cpus));
        object("L3Cache", 0, cpus, cores.map(core).collect())
    };
    let node = |node: &NumaNode| {
        let mut inside = object("NUMANode", node.id, &node.cpus, String::new());
        inside
            .extend(machine.l3_regions.iter().filter(|l3| l3.is_subset(&node.cpus)).map(l3_region));
        for gpu in machine.gpus.iter().rev().filter(|gpu| gpu.numa == Some(node.id)) {
            let uuid = gpu.uuid.as_ref().unwrap();
            let info = match gpu.vendor.as_deref() {
                Some("AMD") => format!("<info name=\"AMDUUID\" value=\"{}\"/>", &uuid[4..]),
                _ => format!("<info name=\"NVIDIAUUID\" value=\"{uuid}\"/>"),
            };
            inside += &device(gpu.pci, "0302", &gpu.model, named("gpu", 1, &info));
        }
        for nic in machine.nics.iter().filter(|nic| nic.numa == Some(node.id)) {
            let names = named(&nic.interfaces[0], 2, "") + &named(&nic.rdma_devices[0], 3, "");
            inside += &device(nic.pci, "0207", &nic.model, names);
        }
        object("Group", node.id, &node.cpus, inside)
    };
    let package = |package: &Package| {
        let nodes = machine.numa_nodes.iter().filter(|each| each.cpus.is_subset(&package.cpus));
        object("Package", package.id, &package.cpus, nodes.map(node).collect())
    };
    let tree = object("Machine", 0, &machine.cpus, machine.packages.iter().map(package).collect());
    let ids = String::from_iter(machine.numa_nodes.iter().map(|node| format!("{} ", node.id)));
    let values = machine.numa_nodes.iter().flat_map(|node| node.distances.values());
    let values = String::from_iter(values.map(|value| format!("{value} ")));
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<!DOCTYPE topology SYSTEM \"hwloc2.dtd\">\n\
         <topology version=\"2.0\">\n{tree}<distances2 type=\"NUMANode\" indexing=\"os\">\n\
         <indexes>{ids}</indexes>\n<u64values>{values}</u64values>\n</distances2>\n</topology>"
    )
}

/// As hwloc 1.x writes it. A node is the ancestor of its CPUs and devices.
pub(super) fn xml_1(machine: &Machine) -> String {
    let values = machine.numa_nodes.iter().flat_map(|node| node.distances.values());
    let values =
        values.map(|&value| format!("<latency value=\"{:.6}\"/>", f64::from(value) / 10.0));
    let matrix =
        format!("<distances latency_base=\"10.000000\">{}</distances>", String::from_iter(values));
    let newer = xml(machine);
    let (objects, _) = newer.split_once("</object>\n<distances2").unwrap();
    let objects = objects
        .replace("<topology version=\"2.0\">", "<topology>")
        .replace("\"L3Cache\"", "\"Cache\" depth=\"3\"")
        .replace("\"Package\"", "\"Socket\"")
        .replace("\"NUMANode\"", "\"Misc\"")
        .replace("\"Group\"", "\"NUMANode\"");
    format!("{objects}{matrix}</object></topology>")
}

pub(super) fn sysfs(machine: &Machine) -> Files {
    let mut files = Files::new();
    let mut add = |path: String, text: &dyn ToString| files.insert(path, text.to_string() + "\n");
    let system = "sys/devices/system";
    add(format!("{system}/cpu/online"), &machine.cpus);
    for cpu in machine.cpus.ids() {
        let folder = format!("{system}/cpu/cpu{cpu}");
        let holding = |sets: &[CpuSet]| sets.iter().find(|set| set.contains(&cpu)).unwrap().clone();
        let package = machine.packages.iter().find(|each| each.cpus.contains(&cpu)).unwrap();
        add(format!("{folder}/topology/physical_package_id"), &package.id);
        add(format!("{folder}/topology/thread_siblings_list"), &holding(&machine.cores));
        add(format!("{folder}/cache/index3/level"), &3);
        add(format!("{folder}/cache/index3/shared_cpu_list"), &holding(&machine.l3_regions));
    }
    for NumaNode { id, cpus, distances } in &machine.numa_nodes {
        let row = Vec::from_iter(distances.values().map(u32::to_string)).join(" ");
        add(format!("{system}/node/node{id}/cpulist"), cpus);
        add(format!("{system}/node/node{id}/distance"), &row);
    }
    let gpus = machine.gpus.iter().map(|gpu| (gpu.pci, "0x030200", &gpu.model, gpu.numa));
    let nics = machine.nics.iter().map(|nic| (nic.pci, "0x020700", &nic.model, nic.numa));
    for (pci, class, model, node) in gpus.chain(nics) {
        let (vendor, device) = model.as_ref().unwrap().split_once(':').unwrap();
        add(format!("sys/bus/pci/devices/{pci}/class"), &class);
        add(format!("sys/bus/pci/devices/{pci}/vendor"), &format!("0x{vendor}"));
        add(format!("sys/bus/pci/devices/{pci}/device"), &format!("0x{device}"));
        add(format!("sys/bus/pci/devices/{pci}/numa_node"), &node.unwrap());
    }
    for Gpu { index, pci, vendor, uuid, .. } in &machine.gpus {
        let uuid = uuid.as_ref().unwrap();
        match vendor.as_deref() {
            Some("AMD") => add(format!("sys/bus/pci/devices/{pci}/unique_id"), &&uuid[4..]),
            _ => add(
                format!("proc/driver/nvidia/gpus/{pci}/information"),
                &format!("GPU UUID: \t {uuid}\nDevice Minor: \t {index}"),
            ),
        };
    }
    for Nic { pci, interfaces, rdma_devices, .. } in &machine.nics {
        add(format!("sys/bus/pci/devices/{pci}/net/{}", interfaces[0]), &"");
        add(format!("sys/bus/pci/devices/{pci}/infiniband/{}", rdma_devices[0]), &"");
    }
    files
}

pub(super) fn with(mut files: Files, more: &[(&str, &str)]) -> Files {
    files.extend(more.iter().map(|(path, text)| (path.to_string(), text.to_string())));
    files
}

pub(super) fn folder(files: &Files) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}
