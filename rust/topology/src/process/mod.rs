//! The running process: its affinity, and binding it. Nothing else in the crate changes anything.

pub(crate) mod network;
mod syscall;

pub use network::{LocalRank, choose_network_devices, far_network_devices};
pub(crate) use syscall::may_use;

use crate::Variables;
use crate::cpus::CpuSet;
use crate::error::{Error, bail};
use crate::launch::{Daemon, Launch, TORCHRUN, has_same_launchers};
use crate::machine::restrict;
use crate::plan::Share;
use crate::read::{self, Root, sysfs};
use crate::view::View;

/// This process's variables, but for those that are not text.
pub fn environment() -> Variables {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    std::env::vars_os().filter_map(text).collect()
}

/// What its launchers have told this process.
pub fn launch() -> Result<Launch, Error> {
    let variables = environment();
    Launch::read_under(&variables, &daemon(&variables).unwrap_or_default())
}

fn daemon(variables: &Variables) -> Option<Daemon> {
    if has_same_launchers(variables, &Variables::new()) {
        return None;
    }
    let (root, mut ancestor) = (Root::here(), "self".to_owned());
    loop {
        ancestor = root.field(&format!("proc/{ancestor}/status"), "PPid")?;
        let theirs = root.environment(&ancestor).unwrap_or_default();
        if !has_same_launchers(variables, &theirs) {
            return Some(Daemon {
                name: root.text(&format!("proc/{ancestor}/comm"))?,
                variables: theirs,
            });
        }
    }
}

/// This machine, as this process sees it with these variables.
pub fn view(variables: &Variables) -> Result<View, Error> {
    sysfs::view(&Root::here(), "self", variables)
}

/// This machine, as another process sees it. Another user's is taken to see every GPU.
pub fn view_of(pid: u32) -> Result<View, Error> {
    let (root, process) = (Root::here(), pid.to_string());
    if root.text(&format!("proc/{pid}/status")).is_none() {
        bail!("there is no process with PID {pid} on this host");
    }
    sysfs::view(&root, &process, &root.environment(&process).unwrap_or_default())
}

/// The CPUs that this process's job may use, or none if that cannot be found out.
pub fn cpuset() -> CpuSet {
    read::cpuset(&Root::here(), "self", "cpus").unwrap_or_else(syscall::widest_affinity)
}

/// The affinity of the torchrun that started this process, through any number of wrappers.
///
/// A wrapper, or torchrun's `--numa-binding`, may have narrowed the rank's own affinity.
fn torchrun_affinity(variables: &Variables) -> Option<CpuSet> {
    let (root, run) = (Root::here(), variables.get(TORCHRUN)?);
    let status = |process: &str, key| root.field(&format!("proc/{process}/status"), key);
    let mut ancestor = status("self", "PPid")?;
    while root.environment(&ancestor)?.get(TORCHRUN) == Some(run) {
        ancestor = status(&ancestor, "PPid")?;
    }
    status(&ancestor, "Cpus_allowed_list")?.parse().ok()
}

/// Moves every thread to this rank's share of the machine, and prefers its local memory.
///
/// `inherited` is the affinity from before any call, so that a share is not divided again. The
/// second result is the plan's warnings.
pub fn bind(inherited: CpuSet) -> Result<(Share, Vec<String>), Error> {
    let variables = environment();
    let (launch, mut view) = (launch()?, view(&variables)?);
    // A container may hide its cgroup, but the kernel still applies it.
    view.machine.cpuset = restrict(&view.machine.cpuset, &syscall::widest_affinity());
    let inherited = torchrun_affinity(&variables).unwrap_or(inherited);
    view.affinity = restrict(&view.machine.cpus, &inherited);
    let (share, warnings) = view.share(&launch)?;

    // A thread that starts meanwhile may inherit the old affinity, so look until none is new.
    let mut moved = CpuSet::default();
    loop {
        // Thread 0 is the caller, which is known even where /proc is not mounted.
        let mut threads = Root::here().numbered("proc/self/task", "");
        threads.extend([0]);
        let threads = threads.without(&moved);
        if threads.is_empty() {
            break;
        }
        for thread in threads.ids() {
            match syscall::set_affinity(thread, &share.cpus) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                    bail!("cannot move to {}: {error}", share.cpus.named("CPU"))
                }
                _ => moved.extend([thread]),
            }
        }
    }
    // Threads with no policy take memory from the node that they run on, which is the same one.
    if let Some(node) = view.machine.memory_node_for(&share.cpus) {
        syscall::prefer_node(node);
    }
    Ok((share, warnings))
}

/// Prefers the calling thread's NUMA node for a mapping's pages, whoever touches them first.
///
/// It does nothing if the thread may run on several nodes, or has a memory policy of its own.
/// `start` must be the start of a page.
pub fn keep_memory_near(start: *const u8, len: usize) {
    let (cpus, nodes) = (syscall::affinity(), sysfs::numa_nodes(&Root::here()).unwrap_or_default());
    let local = nodes.iter().find(|node| !cpus.is_empty() && cpus.is_subset(&node.cpus));
    if let Some(node) = local.filter(|_| !syscall::has_memory_policy()) {
        syscall::prefer_node_for(start, len, node.id);
    }
}
