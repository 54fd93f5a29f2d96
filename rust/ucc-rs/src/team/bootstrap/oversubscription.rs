//! Warns when ranks take turns on a few CPUs while the job has others that nobody uses.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};
use ucc_rs_topology::{CpuSet, oversubscribed_groups, process};

use super::cores::Cores;
use crate::fault::roster::Roster;

/// Set on every rank of an oversubscribed team, so that the teams after it keep quiet too.
static HAS_WARNED: AtomicBool = AtomicBool::new(false);

/// What the job has on one rank's host. Zero means unknown.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct CpuBudget {
    cpus: usize,
    ranks: usize,
}

impl CpuBudget {
    pub(crate) fn mine() -> Self {
        let launch = process::launch().ok();
        Self {
            cpus: process::cpuset().len(),
            ranks: launch.and_then(|launch| launch.local_size).unwrap_or(0),
        }
    }
}

pub(super) fn keep_quiet() {
    HAS_WARNED.store(true, Ordering::Relaxed);
}

/// The team's first rank warns for all hosts, since a large job has the same fault on each. `ranks`
/// has each rank's machine. True if there is cause to warn.
pub(super) fn warn_once<'a>(
    roster: &Roster,
    ranks: impl Iterator<Item = (&'a str, &'a Cores, CpuBudget)>,
) -> bool {
    let mut machines = BTreeMap::<&str, Vec<_>>::new();
    for (rank, (machine, cores, budget)) in ranks.enumerate() {
        let cpus = CpuSet::from_iter(cores.affinity.iter().copied().map(u32::from));
        machines.entry(machine).or_default().push((rank, cpus, budget));
    }
    let oversubscribed =
        Vec::from_iter(machines.values().filter_map(|ranks| first_oversubscribed(ranks)));
    let Some((ranks, cpus, allowed)) = oversubscribed.iter().min() else { return false };
    if !HAS_WARNED.swap(true, Ordering::Relaxed) {
        let others = match oversubscribed.len() {
            1 => String::new(),
            hosts => format!(" {hosts} hosts are like this."),
        };
        log::warn!(
            "{} crowd onto the same cores (CPU list {cpus}), though the job may use {allowed} \
             CPUs.{others} Start each rank through `ucc-rs exec --bind`.",
            roster.label_all(ranks)
        );
    }
    true
}

/// Some ranks of one machine that share CPUs needlessly, their CPUs, and how many the job has.
fn first_oversubscribed(
    ranks: &[(usize, CpuSet, CpuBudget)],
) -> Option<(Vec<usize>, CpuSet, usize)> {
    let (affinities, budget) = (Vec::from_iter(ranks.iter().map(|(_, cpus, _)| cpus)), ranks[0].2);
    if CpuSet::union_of(affinities.iter().copied()).len() >= budget.cpus {
        return None;
    }
    // A subgroup cannot tell whether ranks outside it use the other CPUs.
    let group =
        oversubscribed_groups(&affinities, ranks.len() >= budget.ranks).into_iter().next()?;
    let cpus = CpuSet::union_of(group.iter().map(|&nth| affinities[nth]));
    Some((group.iter().map(|&nth| ranks[nth].0).collect(), cpus, budget.cpus))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn oversubscribed(affinities: &[&str], cpus: usize, ranks: usize) -> Option<Vec<usize>> {
        let member =
            |(rank, list): (usize, &&str)| (rank, list.parse().unwrap(), CpuBudget { cpus, ranks });
        first_oversubscribed(&Vec::from_iter(affinities.iter().enumerate().map(member)))
            .map(|found| found.0)
    }

    #[test]
    fn only_ranks_that_could_spread_out_are_reported() {
        assert_eq!(oversubscribed(&["1-7", "1-7"], 56, 2), Some(vec![0, 1]));
        assert_eq!(oversubscribed(&["0", "1", "1"], 56, 3), Some(vec![1, 2]));
        assert_eq!(oversubscribed(&["0", "1"], 56, 2), None);
        assert_eq!(oversubscribed(&["0-1", "0-1", "0-1"], 2, 3), None);
        assert_eq!(oversubscribed(&["0", "0"], 0, 2), None);
    }

    #[test]
    fn a_subgroup_is_reported_only_if_it_outnumbers_its_cpus() {
        assert_eq!(oversubscribed(&["0-31", "0-31"], 64, 8), None);
        assert_eq!(oversubscribed(&["0", "0"], 64, 8), Some(vec![0, 1]));
    }
}
