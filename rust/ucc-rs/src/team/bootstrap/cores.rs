//! The cores and caches that the ranks of a host have.

use std::collections::BTreeSet;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::base::caches;
use crate::progress::wait_policy::WaitPolicy;
use crate::transport::shm::team::HostConfig;

/// The CPUs that one rank may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cores {
    pub(crate) affinity: Vec<u16>,
    /// The cgroup's quota in CPUs, where it is tighter than the affinity.
    pub(crate) quota: Option<usize>,
    pub(crate) level2: usize,
    /// How many threads it would lend to a blocking call.
    pub(crate) threads: usize,
}

impl Cores {
    pub(crate) fn mine(threads: usize) -> Self {
        let mask = sched_getaffinity(None).unwrap_or_default();
        let affinity = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).map(|cpu| cpu as u16);
        let affinity = Vec::from_iter(affinity);
        let usable = std::thread::available_parallelism().map(usize::from).ok();
        let quota = usable.filter(|&usable| usable < affinity.len());
        Self { affinity, quota, level2: caches::level2(), threads }
    }
}

/// What the ranks that a team has on one machine may use together.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Load {
    ranks: usize,
    cpus: usize,
    /// Pinned ranks share their cores with no rank outside the team.
    is_pinned: bool,
    /// The least that any rank has.
    quota: Option<usize>,
    level2: usize,
    threads: usize,
}

impl Load {
    pub(crate) fn of(cores: &[&Cores]) -> Self {
        let cpus: BTreeSet<u16> = cores.iter().flat_map(|c| c.affinity.iter().copied()).collect();
        let is_pinned = cores.iter().map(|c| c.affinity.len()).sum::<usize>() == cpus.len();
        let quota = cores.iter().filter_map(|c| c.quota).min();
        let level2 = cores.iter().map(|c| c.level2).min().unwrap_or(caches::USUAL_LEVEL2);
        let threads = cores.iter().map(|c| c.threads).min().unwrap_or(1);
        Self { ranks: cores.len(), cpus: cpus.len(), is_pinned, quota, level2, threads }
    }

    /// It depends on the team alone, so that all its ranks on the host have the same.
    pub(crate) fn host_config(self, uses_network: bool) -> HostConfig {
        let can_spread = !uses_network && (1..=self.cores_per_rank(0)).contains(&self.threads);
        HostConfig {
            is_oversubscribed: self.wait_policy(0) != WaitPolicy::SPIN,
            level2: self.level2,
            threads: if can_spread { self.threads } else { 1 },
            uses_network,
        }
    }

    /// The ranks that share the team's CPUs, if the job has `processes` here.
    fn competing(self, processes: usize) -> usize {
        if self.is_pinned && self.ranks > 1 { self.ranks } else { processes.max(self.ranks) }
    }

    /// How many cores a rank has to itself, if the job has `processes` here.
    pub(crate) fn cores_per_rank(self, processes: usize) -> usize {
        let of_quota = self.quota.map(|quota| quota / processes.max(self.ranks));
        (self.cpus / self.competing(processes)).min(of_quota.unwrap_or(usize::MAX))
    }

    /// How a rank should wait if the job has `processes` here, or else just this team's.
    pub(crate) fn wait_policy(self, processes: usize) -> WaitPolicy {
        if self.quota.is_some_and(|quota| quota < processes.max(self.ranks)) {
            WaitPolicy::SLEEP
        } else if (1..self.competing(processes)).contains(&self.cpus) {
            WaitPolicy::YIELD
        } else {
            WaitPolicy::SPIN
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(affinities: &[&[u16]], quota: Option<usize>, threads: usize) -> Load {
        let cores = affinities.iter().enumerate().map(|(rank, cpus)| Cores {
            affinity: cpus.to_vec(),
            quota,
            level2: (2 << 20) >> rank,
            threads,
        });
        Load::of(&Vec::from_iter(&Vec::from_iter(cores)))
    }

    fn wait_policy(affinities: &[&[u16]], quota: Option<usize>, processes: usize) -> WaitPolicy {
        load(affinities, quota, 1).wait_policy(processes)
    }

    #[test]
    fn shared_sizes_follow_the_smallest_cache_and_the_threads_that_have_cores() {
        let agreed = |affinities, quota, threads| {
            let host = load(affinities, quota, threads).host_config(false);
            (host.level2, host.threads)
        };
        let (apart, together): (&[&[u16]], &[&[u16]]) = (&[&[0, 1], &[2, 3]], &[&[0, 1], &[0, 1]]);
        assert_eq!(agreed(apart, None, 2), (1 << 20, 2));
        assert_eq!(agreed(apart, None, 3), (1 << 20, 1));
        assert_eq!(agreed(apart, Some(3), 2), (1 << 20, 1));
        assert_eq!(agreed(together, None, 2), (1 << 20, 1));
        assert_eq!(agreed(apart, None, 0), (1 << 20, 1));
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
