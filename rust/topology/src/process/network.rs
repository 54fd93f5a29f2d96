//! Which network devices this process should leave to ranks that are nearer to them.

use super::syscall;
use crate::Variables;
use crate::cpus::CpuSet;
use crate::read::{Root, sysfs};

/// Those of `devices` for which a NIC of the same model on the same network is nearer to the
/// calling thread. Devices are named as UCX does, as in `eth0` and `mlx5_0:1`.
pub fn far_network_devices<'a>(devices: &[&'a str]) -> Vec<&'a str> {
    far_devices(&Root::here(), &syscall::affinity(), devices)
}

pub(crate) fn far_devices<'a>(root: &Root, cpus: &CpuSet, devices: &[&'a str]) -> Vec<&'a str> {
    let known =
        Vec::from_iter(devices.iter().filter_map(|&name| Some((name, network(root, name)?))));
    if known.len() < 2 {
        return Vec::new();
    }
    let view = sysfs::view(root, "self", &Variables::new());
    view.map(|view| view.machine.redundant_far_nics(cpus, &known)).unwrap_or_default()
}

/// A name that is equal for devices that reach the same peers.
fn network(root: &Root, name: &str) -> Option<String> {
    let Some((device, port)) = name.split_once(':') else { return subnets(root, name) };
    let file = |file| root.text(&format!("sys/class/infiniband/{device}/ports/{port}/{file}"));
    match file("link_layer")?.as_str() {
        // The subnet's prefix, which is the first half of an address, and the subnet manager.
        "InfiniBand" => Some(format!("{} {}", file("gids/0")?.get(..19)?, file("sm_lid")?)),
        _ => subnets(root, &file("gid_attrs/ndevs/0")?),
    }
}

/// The IPv4 subnets that an interface reaches with no gateway.
fn subnets(root: &Root, interface: &str) -> Option<String> {
    // Each thread may be in a network namespace of its own.
    let routes = root.text("proc/thread-self/net/route")?;
    let mut subnets = Vec::from_iter(routes.lines().filter_map(|line| {
        match Vec::from_iter(line.split_whitespace())[..] {
            [name, subnet, "00000000", _, _, _, _, mask, ..] if name == interface => {
                Some(format!("{subnet}/{mask}"))
            }
            _ => None,
        }
    }));
    subnets.sort();
    Some(subnets.join(" ")).filter(|subnets| !subnets.is_empty())
}
