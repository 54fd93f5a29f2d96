//! The CPUs and memory nodes that a process's cpuset allows, under cgroup v1 and v2.

use std::path::Path;

use super::Root;
use crate::cpus::CpuSet;

/// `resource` is `cpus` or `mems`. `process` is a pid, or `self`.
pub(crate) fn cpuset(root: &Root, process: &str, resource: &str) -> Option<CpuSet> {
    let group = root.text(&format!("proc/{process}/cpuset")).or_else(|| {
        let groups = root.text(&format!("proc/{process}/cgroup"))?;
        let after = |mark| groups.lines().find_map(|line| Some(line.split_once(mark)?.1));
        after(":cpuset:").or_else(|| after("0::")).map(str::to_owned)
    })?;
    let files = [
        format!("cpuset.{resource}.effective"),
        format!("cpuset.effective_{resource}"),
        format!("cpuset.{resource}"),
    ];
    // A group without the controller has its parent's limits, and a container has only its own
    // group, mounted as the top one.
    mounts(root).iter().find_map(|mount| {
        Path::new(&group).ancestors().find_map(|folder| {
            let read = |file| root.list(&format!("{mount}/{}/{file}", folder.display())).ok();
            files.iter().filter_map(read).find(|set| !set.is_empty())
        })
    })
}

fn mounts(root: &Root) -> Vec<String> {
    let table = root.text("proc/mounts").unwrap_or_default();
    let listed = table.lines().filter_map(|line| match Vec::from_iter(line.split(' '))[..] {
        [_, point, "cgroup2", ..] => Some(point),
        [_, point, "cgroup", options, ..] if options.split(',').any(|o| o == "cpuset") => {
            Some(point)
        }
        _ => None,
    });
    listed.chain(["sys/fs/cgroup/cpuset", "sys/fs/cgroup"]).map(str::to_owned).collect()
}
