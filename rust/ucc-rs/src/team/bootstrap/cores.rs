//! Whether the ranks of a host have a core each.

use std::collections::BTreeSet;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::progress::wait_policy::WaitPolicy;

/// The CPUs that one rank may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// The kernel's boot id. Containers of one machine compete for its CPUs.
    pub(crate) machine: String,
    pub(crate) affinity: Vec<u16>,
    /// The cgroup's quota in CPUs, where it is tighter than the affinity.
    quota: Option<usize>,
}

impl Cores {
    pub(crate) fn mine() -> Self {
        let mask = sched_getaffinity(None).unwrap_or_default();
        let affinity = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).map(|cpu| cpu as u16);
        let affinity = Vec::from_iter(affinity);
        let usable = std::thread::available_parallelism().map(usize::from).ok();
        let machine = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into_owned());
        Self { machine, quota: usable.filter(|&usable| usable < affinity.len()), affinity }
    }

    pub(crate) fn shares_cpus(&self, other: &Self) -> bool {
        self.machine == other.machine
    }

    /// How `processes` processes should wait, of which those in this team may use `cores`.
    pub(crate) fn wait_policy(cores: &[&Self], processes: usize) -> WaitPolicy {
        let cpus: BTreeSet<u16> = cores.iter().flat_map(|c| c.affinity.iter().copied()).collect();
        // Pinned ranks share their cores with no rank outside the team.
        let is_pinned = cores.iter().map(|c| c.affinity.len()).sum::<usize>() == cpus.len();
        let competing = if is_pinned && cores.len() > 1 { cores.len() } else { processes };
        if cores.iter().any(|c| c.quota.is_some_and(|quota| quota < processes)) {
            WaitPolicy::SLEEP
        } else if !cpus.is_empty() && cpus.len() < competing {
            WaitPolicy::YIELD
        } else {
            WaitPolicy::SPIN
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait_policy(affinities: &[&[u16]], quota: Option<usize>, processes: usize) -> WaitPolicy {
        let cores = affinities.iter().map(|cpus| Cores {
            machine: String::new(),
            affinity: cpus.to_vec(),
            quota,
        });
        Cores::wait_policy(&Vec::from_iter(&Vec::from_iter(cores)), processes)
    }

    #[test]
    fn ranks_spin_only_when_each_has_a_core() {
        assert_eq!(wait_policy(&[&[0, 1], &[0, 1]], None, 2), WaitPolicy::SPIN);
        assert_eq!(wait_policy(&[&[0], &[1]], None, 8), WaitPolicy::SPIN);
        assert_eq!(wait_policy(&[&[0], &[0]], None, 2), WaitPolicy::YIELD);
        assert_eq!(wait_policy(&[&[0, 1], &[0, 1]], None, 4), WaitPolicy::YIELD);
        assert_eq!(wait_policy(&[&[0, 1, 2], &[0, 1, 2]], Some(1), 2), WaitPolicy::SLEEP);
    }
}
