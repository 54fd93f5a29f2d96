//! Which network devices this process uses, and which it leaves to the other ranks of its host.
//!
//! Only devices that can stand in for each other are shared out: those of one model on one network.
//! So a rank keeps a device on every network, and reaches all that it would reach with all of them.

use std::collections::BTreeMap;

use super::syscall;
use crate::Variables;
use crate::cpus::CpuSet;
use crate::read::{Root, sysfs};

/// A rank's place among the ranks of its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalRank {
    /// Its number there. If the size is unknown, any number that differs among those ranks.
    pub rank: usize,
    /// How many ranks the host has, if known.
    pub size: Option<usize>,
}

/// Those of `devices` that the calling thread's rank should use, in their order. Devices are named
/// as UCX does, as in `eth0` and `mlx5_0:1`.
pub fn choose_network_devices<'a>(devices: &[&'a str], local: LocalRank) -> Vec<&'a str> {
    choose(&Root::here(), &syscall::affinity(), devices, local)
}

/// Those of `devices` for which a NIC of the same model on the same network is nearer to the
/// calling thread. Devices are named as UCX does, as in `eth0` and `mlx5_0:1`.
pub fn far_network_devices<'a>(devices: &[&'a str]) -> Vec<&'a str> {
    far_devices(&Root::here(), &syscall::affinity(), devices)
}

pub(crate) fn far_devices<'a>(root: &Root, cpus: &CpuSet, devices: &[&'a str]) -> Vec<&'a str> {
    let near = choose(root, cpus, devices, LocalRank { rank: 0, size: Some(1) });
    devices.iter().copied().filter(|name| !near.contains(name)).collect()
}

pub(crate) fn choose<'a>(
    root: &Root,
    cpus: &CpuSet,
    devices: &[&'a str],
    local: LocalRank,
) -> Vec<&'a str> {
    let mut networks = BTreeMap::<_, Vec<&str>>::new();
    for &name in devices {
        if let Some(network) = network(root, name) {
            networks.entry((name.contains(':'), network)).or_default().push(name);
        }
    }
    networks.retain(|_, names| names.len() > 1 && !spans_fabrics(root, names));
    let view = (!networks.is_empty()).then(|| sysfs::view(root, "self", &Variables::new()));
    let Some(Ok(view)) = view else { return devices.to_vec() };

    let mut chosen = devices.to_vec();
    for mut names in networks.into_values() {
        // In PCI order, as the GPUs are, so that local rank i gets the NIC beside GPU i.
        let nic = |name| view.machine.nic_of(name);
        let model = |name| nic(name).and_then(|nic| nic.model.as_ref());
        names.sort_by_key(|&name| (model(name), nic(name).map(|nic| nic.index), name));
        for alike in names.chunk_by(|&a, &b| model(a) == model(b)) {
            let own = view.machine.share_nics(cpus, alike, |&name| nic(name)?.numa, local);
            chosen.retain(|name| own.contains(name) || !alike.contains(name));
        }
    }
    chosen
}

fn port_file(root: &Root, name: &str, file: &str) -> Option<String> {
    let (device, port) = name.split_once(':')?;
    root.text(&format!("sys/class/infiniband/{device}/ports/{port}/{file}"))
}

/// A name that is equal for devices that reach the same peers.
fn network(root: &Root, name: &str) -> Option<String> {
    let Some((device, _)) = name.split_once(':') else { return subnets(root, name) };
    let file = |file| port_file(root, name, file);
    let uevent = root.text(&format!("sys/class/infiniband/{device}/device/uevent"));
    if uevent.is_some_and(|text| text.lines().any(|line| line == "DRIVER=efa")) {
        // An instance's EFA devices all reach each other.
        return Some("efa".to_owned());
    }
    match file("link_layer")?.as_str() {
        // The subnet's prefix, which is the first half of an address, and the subnet manager.
        "InfiniBand" => Some(format!("{} {}", file("gids/0")?.get(..19)?, file("sm_lid")?)),
        _ => subnets(root, &file("gid_attrs/ndevs/0")?),
    }
}

/// Separate InfiniBand fabrics often have the default prefix, and their managers the same address.
/// Then two ports with one address, or on different IP subnets, are the only sign of it.
fn spans_fabrics(root: &Root, names: &[&str]) -> bool {
    if port_file(root, names[0], "link_layer").is_none_or(|layer| layer != "InfiniBand") {
        return false;
    }
    let mut lids = Vec::from_iter(names.iter().filter_map(|name| port_file(root, name, "lid")));
    lids.sort();
    let devices = names.iter().filter_map(|name| name.split(':').next());
    let interfaces =
        devices.flat_map(|at| root.entries(&format!("sys/class/infiniband/{at}/device/net")));
    let ip_subnets = Vec::from_iter(interfaces.filter_map(|interface| subnets(root, &interface)));
    lids.windows(2).any(|pair| pair[0] == pair[1])
        || ip_subnets.windows(2).any(|pair| pair[0] != pair[1])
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
