//! Whether `ulimit -l` lets RDMA work.
//!
//! UCX registers its buffers when it first needs them. If it cannot, it reports nothing, and tries
//! again for ever.

use super::resources::Resource;
use crate::base::error::{Error, ErrorKind, Result, locked_memory_limit};

/// What UCX registers for one device at least: its buffers for datagrams, and for connections too.
const FOR_DATAGRAMS: u64 = 20 << 20;
const FOR_CONNECTIONS: u64 = 68 << 20;

/// The most that UCX registers at once for buffers of its own.
const LARGEST_POOL: u64 = 40 << 20;

/// Fails if RDMA cannot work. Returns `resources`, but without RDMA if the user has asked for no
/// transport or device and TCP is there, since the job may never have needed RDMA.
pub(super) fn usable(mut resources: Vec<Resource>) -> Result<Vec<Resource>> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let settings = Vec::from_iter(names.filter(|name| name.starts_with("UCX_")));
    let has_set =
        |parts: &[&str]| settings.iter().any(|s| parts.iter().any(|end| s.ends_with(end)));
    let needs = resources
        .iter()
        .filter(|each| each.is_rdma())
        .map(|each| if each.transport.starts_with("rc") { FOR_CONNECTIONS } else { FOR_DATAGRAMS });
    let need = needs.max().filter(|_| !has_set(&["_QUEUE_LEN", "_BUFS_GROW", "_MAX_BUFS"]));
    let Some(need) = need.filter(|&need| locked_memory_limit().is_some_and(|limit| limit < need))
    else {
        return Ok(resources);
    };
    let message = format!("UCX needs to lock over {} MiB for an RDMA device.", need >> 20);
    let error = Error::new(ErrorKind::System, message);
    if has_set(&["UCX_TLS", "UCX_NET_DEVICES"]) || !resources.iter().any(Resource::is_tcp) {
        return Err(error);
    }
    let error = error.with_locked_memory_limit();
    log::warn!("this rank uses TCP, and not RDMA. {error} UCX_TLS=tcp silences this.");
    resources.retain(|each| !each.is_rdma());
    Ok(resources)
}

/// Whether this process has locked so much that UCX may be waiting for more.
pub(crate) fn is_nearly_used_up() -> bool {
    let pinned = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
        line.split_whitespace().next()?.parse::<u64>().ok().filter(|&kib| kib > 0)
    };
    locked_memory_limit()
        .is_some_and(|limit| pinned().is_some_and(|kib| (kib << 10) + LARGEST_POOL > limit))
}
