//! Reads GPUs and NICs from sysfs, and what their drivers add.

use super::Root;
use crate::device::{Gpu, NVIDIA, Nic, PciAddress, PciType};
use crate::error::Error;
use crate::machine::Machine;
use crate::process;

const DEVICES: &str = "sys/bus/pci/devices";

pub(super) fn add_devices(root: &Root, mut machine: Machine) -> Result<Machine, Error> {
    for name in root.entries(DEVICES) {
        let folder = format!("{DEVICES}/{name}");
        let id = |file| root.hexadecimal(&format!("{folder}/{file}"));
        let (Ok(pci), Some(class)) = (PciAddress::try_from(name), id("class")) else { continue };
        let [vendor, device] = ["vendor", "device"].map(|file| id(file)?.try_into().ok());
        let kind = PciType { class: (class >> 8) as u16, vendor, device };
        if let Some(gpu) = kind.as_gpu(pci) {
            let numa = node(root, &folder, &machine)?;
            machine.gpus.push(with_driver(root, &folder, Gpu { numa, ..gpu }));
        } else if let Some(nic) = kind.as_nic(pci) {
            let numa = node(root, &folder, &machine)?;
            let rdma_devices = root.entries(&format!("{folder}/infiniband"));
            let interfaces = interfaces(root, &folder);
            machine.nics.push(Nic { numa, interfaces, rdma_devices, ..nic });
        }
    }
    Ok(machine)
}

/// `numa_node` is -1 in most virtual machines, and may name a node that has no CPU.
fn node(root: &Root, folder: &str, machine: &Machine) -> Result<Option<u32>, Error> {
    let stated = root.number(&format!("{folder}/numa_node")).and_then(|id| machine.node(id));
    let nodes = machine.numa_nodes.iter().filter(|node| !node.cpus.is_empty());
    Ok(match stated {
        Some(stated) => {
            let distance = |id| (id != stated.id, machine.distance(Some(stated.id), Some(id)));
            nodes.map(|node| node.id).min_by_key(|&id| distance(id))
        }
        None => {
            let local = root.cpus(folder, "local_cpulist", "local_cpus")?;
            machine.node_local_to(if local.is_empty() { &machine.cpus } else { &local })
        }
    })
}

/// A virtio NIC keeps its interface one level down.
fn interfaces(root: &Root, folder: &str) -> Vec<String> {
    let mut names = root.entries(&format!("{folder}/net"));
    for nth in root.numbered(folder, "virtio").ids() {
        names.extend(root.entries(&format!("{folder}/virtio{nth}/net")));
    }
    names
}

fn with_driver(root: &Root, folder: &str, mut gpu: Gpu) -> Gpu {
    let nvidia = format!("proc/driver/nvidia/gpus/{}", gpu.pci);
    let device_file = if root.path(&nvidia).exists() {
        let field = |key| root.field(&format!("{nvidia}/information"), key);
        gpu.vendor = Some(NVIDIA.to_owned());
        // The driver prints question marks until the GPU has been initialised.
        gpu.uuid = field("GPU UUID").filter(|uuid| !uuid.contains('?'));
        field("Device Minor").map(|minor| format!("dev/nvidia{minor}"))
    } else {
        gpu.uuid = root.text(&format!("{folder}/unique_id")).map(|id| format!("GPU-{id:0>16}"));
        let minor = root.numbered(&format!("{folder}/drm"), "renderD").first().copied();
        minor.map(|minor| format!("dev/dri/renderD{minor}"))
    };
    // sysfs shows every GPU, but a runtime numbers only those that it can open. Where the driver's
    // common file is missing too, nothing is hidden: this is a copy of sysfs, or no driver runs.
    let exists = |file| root.path(file).exists();
    let has_driver = match gpu.vendor.as_deref() {
        Some(NVIDIA) => exists("dev/nvidiactl"),
        _ => exists("dev/kfd") || exists("dev/dri"),
    };
    gpu.denied = has_driver && device_file.is_some_and(|file| !process::may_use(&root.path(&file)));
    gpu
}
