//! What each local rank gets.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::generate::{Shape, shapes};
use super::{seeded, set, variables};
use crate::Variables;
use crate::check::{Placement, check};
use crate::cpus::CpuSet;
use crate::launch::Launch;
use crate::plan::Share;
use crate::view::View;

/// A process in a job that has some of a machine's CPUs, and runs on some of those.
fn jobs() -> impl Strategy<Value = View> {
    (shapes(), any::<u64>(), 1..12u8, 1..16u8).prop_map(|(shape, seed, allowed, inherited)| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut some = |all: &CpuSet, tenths| {
            let one = rng.choice(all.iter()).copied();
            CpuSet::from_iter(all.ids().filter(|_| rng.u8(..10) < tenths).chain(one))
        };
        let mut view = shape.view(&Variables::new());
        view.machine.cpuset = some(&view.machine.cpus, allowed);
        view.affinity = some(&view.machine.cpuset, inherited);
        view
    })
}

fn spread(counts: impl Iterator<Item = usize> + Clone) -> usize {
    counts.clone().max().unwrap() - counts.min().unwrap()
}

fn lists(plan: &[Share]) -> Vec<String> {
    plan.iter().map(|share| share.cpus.to_string()).collect()
}

fn share(view: &View, text: &str) -> (String, Option<usize>) {
    let (share, _) = view.share(&Launch::read(&variables(text)).unwrap()).unwrap();
    (share.cpus.to_string(), share.gpu)
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn plans_stay_in_the_cpuset_and_are_disjoint_and_balanced(job in jobs(), ranks in 1..20usize) {
        let (plan, machine) = (job.plan_for(ranks)?, &job.machine);
        prop_assert_eq!(Vec::from_iter(plan.iter().map(|s| s.rank)), Vec::from_iter(0..ranks));
        prop_assert!(plan.iter().all(|s| !s.cpus.is_empty() && s.cpus.is_subset(&machine.cpuset)));

        let cores = Vec::from_iter(plan.iter().map(|share| machine.cores_of(&share.cpus)));
        prop_assert!(spread(cores.iter().map(|cores| cores.len())) <= 1);
        let (used, allowed) = (CpuSet::union_of(&cores), machine.cores_of(&machine.cpuset));
        if ranks <= allowed.len() {
            prop_assert_eq!(used.len(), cores.iter().map(|cores| cores.len()).sum::<usize>());
        } else {
            prop_assert_eq!(used, allowed);
            let mut load = BTreeMap::from_iter(machine.cpuset.ids().map(|cpu| (cpu, 0)));
            plan.iter().flat_map(|s| s.cpus.ids()).for_each(|cpu| *load.get_mut(&cpu).unwrap() += 1);
            prop_assert!(spread(load.values().copied()) <= 1);
        }
        let gpus = machine.gpus.len();
        prop_assert!(plan.iter().all(|share| share.gpu == share.rank.checked_rem(gpus)));
    }

    #[test]
    fn a_rank_for_each_gpu_leaves_nothing_to_find(shape in shapes(), per_node in 1..4u32) {
        let per_node = per_node.min(shape.l3_regions * shape.cores);
        let nodes = (0..shape.packages * shape.nodes).rev();
        let gpus = Vec::from_iter(nodes.flat_map(|node| (0..per_node).map(move |_| node)));
        let view = Shape { gpus, ..shape }.view(&Variables::new());
        let mut placements = Vec::<Placement>::new();
        for Share { rank, cpus, .. } in view.plan_for(view.machine.gpus.len())? {
            let bound = View { affinity: cpus, ..view.clone() };
            prop_assert_eq!(bound.suggested_device()?, Some(rank));
            prop_assert!(bound.warnings().is_empty());
            placements.push(bound.placement(Some(rank))?);
        }
        prop_assert!(check(&placements).is_empty());
    }

    #[test]
    fn each_of_torchruns_ranks_works_out_the_same_plan(job in jobs(), ranks in 1..6usize) {
        for planned in job.plan_for(ranks)? {
            let rank = planned.rank;
            let text = format!("RANK={rank} WORLD_SIZE=8 LOCAL_RANK={rank} LOCAL_WORLD_SIZE={ranks}");
            prop_assert_eq!(job.share(&Launch::read(&variables(&text))?)?.0, planned);
        }
    }
}

#[test]
fn on_frontier_each_rank_gets_the_seven_free_cores_beside_its_gpu() {
    let mut view = Shape::frontier().view(&Variables::new());
    view.machine.cpuset = (0..64).filter(|cpu| cpu % 8 != 0).collect();
    view.affinity = set("1");
    let expected = ["49-55", "57-63", "17-23", "25-31", "1-7", "9-15", "33-39", "41-47"];
    assert_eq!(lists(&view.plan_for(8).unwrap()), expected);
}

#[test]
fn an_inherited_affinity_is_kept_to_unless_it_is_too_small_or_far_from_the_gpus() {
    let plan = |shape: Shape, affinity, ranks| {
        let view = View { affinity: set(affinity), ..shape.view(&Variables::new()) };
        lists(&view.plan_for(ranks).unwrap())
    };
    let plain = Shape { gpus: vec![], ..Shape::dgx() };
    assert_eq!(plan(plain.clone(), "0-7", 2), ["0-3", "4-7"]);
    assert_eq!(plan(plain, "0", 2), ["0-7", "8-15"]);
    assert_eq!(plan(Shape::dgx(), "0-7", 4), ["0-3", "4-7", "8-11", "12-15"]);
}

#[test]
fn under_srun_the_affinity_that_a_task_starts_with_plays_no_part() {
    let view = View { affinity: set("0-15"), ..Shape::frontier().view(&Variables::new()) };
    let task = "SLURM_PROCID=9 SLURM_NTASKS=16 SLURM_LOCALID=1 SLURM_TASKS_PER_NODE=8(x2)";
    assert_eq!(share(&view, task), ("56-63,120-127".into(), Some(1)));
}

#[test]
fn a_task_that_sees_only_its_own_gpu_goes_beside_it() {
    let view = Shape::frontier().view(&variables("ROCR_VISIBLE_DEVICES=7"));
    let task = |rank, tasks| {
        let ids = format!("SLURM_PROCID={rank} SLURM_LOCALID={rank} SLURM_GPUS_ON_NODE=8");
        share(&view, &format!("{ids} SLURM_NTASKS={tasks} SLURM_TASKS_PER_NODE={tasks}"))
    };
    assert_eq!(task(5, 8), ("40-47,104-111".into(), Some(7)));
    assert_eq!([task(10, 16).0, task(11, 16).0], ["40-43,104-107", "44-47,108-111"]);
}

#[test]
fn a_share_comes_with_its_plans_warnings() {
    let warnings = |gpus, cpuset, ranks| {
        let view = Shape { nodes: 2, gpus, ..Shape::dgx() }.view(&Variables::new());
        let text = format!("LOCAL_RANK=0 LOCAL_WORLD_SIZE={ranks}");
        let launch = Launch::read(&variables(&text)).unwrap();
        view.confined_to(set(cpuset)).unwrap().share(&launch).unwrap().1.join("; ")
    };
    // Each node has 8 cores, and the first two share a socket.
    assert_eq!(warnings(vec![0], "0-31", 2), "");
    assert_eq!(warnings(vec![0], "8-15", 2), "");
    assert!(warnings(vec![0], "16-31", 2).contains("no cores beside the GPU of local ranks 0-1"));
    assert!(warnings(vec![], "3", 2).contains("1 cores for 2 ranks"));
}

#[test]
fn memory_comes_from_the_ranks_own_node_or_the_nearest_that_the_job_has() {
    let mut machine = Shape { nodes: 2, ..Shape::dgx() }.machine();
    assert_eq!(machine.memory_node_for(&set("16-19")), Some(2));
    assert_eq!(machine.memory_node_for(&set("15-16")), None);
    machine.memory_nodes = set("0,3");
    assert_eq!(machine.memory_node_for(&set("16-19")), Some(3));
}
