//! Whether the ranks of a host have a core each.

use std::collections::BTreeSet;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::progress::wait_policy::WaitPolicy;

/// The CPUs that one rank may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cores {
    pub(crate) affinity: Vec<u16>,
    /// The cgroup's quota in CPUs, where it is tighter than the affinity.
    pub(crate) quota: Option<usize>,
}

impl Cores {
    pub(crate) fn mine() -> Self {
        let mask = sched_getaffinity(None).unwrap_or_default();
        let affinity = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).map(|cpu| cpu as u16);
        let affinity = Vec::from_iter(affinity);
        let usable = std::thread::available_parallelism().map(usize::from).ok();
        Self { quota: usable.filter(|&usable| usable < affinity.len()), affinity }
    }
}

/// What the ranks that a team has on one machine may use together.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Load {
    ranks: usize,
    cpus: usize,
    /// Pinned ranks share their cores with no rank outside the team.
    is_pinned: bool,
    /// The tightest.
    quota: Option<usize>,
}

impl Load {
    pub(crate) fn of(cores: &[&Cores]) -> Self {
        let cpus: BTreeSet<u16> = cores.iter().flat_map(|c| c.affinity.iter().copied()).collect();
        let is_pinned = cores.iter().map(|c| c.affinity.len()).sum::<usize>() == cpus.len();
        let quota = cores.iter().filter_map(|c| c.quota).min();
        Self { ranks: cores.len(), cpus: cpus.len(), is_pinned, quota }
    }

    /// How a rank should wait if the job has `processes` here, or else just this team's.
    pub(crate) fn wait_policy(self, processes: usize) -> WaitPolicy {
        let processes = processes.max(self.ranks);
        let competing = if self.is_pinned && self.ranks > 1 { self.ranks } else { processes };
        if self.quota.is_some_and(|quota| quota < processes) {
            WaitPolicy::SLEEP
        } else if (1..competing).contains(&self.cpus) {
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
        let cores = affinities.iter().map(|cpus| Cores { affinity: cpus.to_vec(), quota });
        Load::of(&Vec::from_iter(&Vec::from_iter(cores))).wait_policy(processes)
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
