//! Where a process listens for liveness connections.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// How many of a host's addresses are published. A peer tries them all at once.
const MAX_IPS: usize = 4;

/// Our listener, UCX's and libucc's.
const PORTS_PER_RANK: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    /// Random. The listener sends it first, since an IP address may lead to another program.
    pub(super) name: [u8; 8],
    /// Random. It proves that a report comes from a member of the job.
    pub(super) token: [u8; 8],
    pub(super) port: u16,
    pub(super) ips: Vec<IpAddr>,
}

impl Address {
    pub(super) fn new(random: u128, port: u16, ips: &[IpAddr]) -> Self {
        let [name, token] = [random as u64, (random >> 64) as u64].map(u64::to_le_bytes);
        Self { name, token, port, ips: ips.iter().copied().take(MAX_IPS).collect() }
    }

    /// Without the addresses that the caller's host has too, as each has Docker's. If that is all
    /// of them, the two share a network namespace, and one will do.
    pub(super) fn seen_from(mut self, own_ips: &[IpAddr]) -> Self {
        if self.ips.iter().all(|ip| own_ips.contains(ip)) {
            self.ips.truncate(1);
        } else {
            self.ips.retain(|ip| !own_ips.contains(ip));
        }
        self
    }
}

/// One address of each interface, starting with those that other hosts most likely reach.
pub(super) fn own_ips() -> Vec<IpAddr> {
    let named = std::env::var("UCX_NET_DEVICES").or_else(|_| std::env::var("GLOO_SOCKET_IFNAME"));
    let named = named.unwrap_or_default();
    // Each thread may be in a network namespace of its own.
    let routes = std::fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|each| each.is_oper_up() && !each.is_loopback() && !each.is_link_local());
    interfaces.sort_by_cached_key(|each| {
        let is_named = named.split(',').any(|name| name == each.name);
        let is_default =
            routes.lines().any(|line| line.starts_with(&format!("{}\t00000000\t", each.name)));
        let is_bridge = Path::new("/sys/class/net").join(&each.name).join("bridge").exists();
        (!is_named, !is_default, is_bridge, each.ip().is_ipv6())
    });
    let mut seen = HashSet::new();
    interfaces.retain(|each| seen.insert(each.name.clone()));
    match Vec::from_iter(interfaces.iter().map(if_addrs::Interface::ip)) {
        none if none.is_empty() => vec![Ipv4Addr::LOCALHOST.into()],
        ips => ips,
    }
}

/// The ports to try, given `UCX_TCP_PORT_RANGE`. Port 0 lets the kernel choose. A short range is
/// left to UCX, which searches for ever if it finds none of it free.
pub(super) fn ports(range: &str, local_ranks: usize) -> RangeInclusive<u16> {
    let parse = |(first, last): (&str, &str)| {
        Some(first.trim().parse::<u16>().ok()?.max(1)..=last.trim().parse().ok()?)
    };
    let range = range.split_once('-').and_then(parse);
    range.filter(|range| range.len() >= PORTS_PER_RANK * local_ranks).unwrap_or(0..=0)
}
