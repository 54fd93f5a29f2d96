//! What `check` makes of a job's placements.

use super::generate::Shape;
use super::set;
use crate::Variables;
use crate::check::Problem::{self, Crowded, FarFromGpu, SharedGpu};
use crate::check::{Placement, check, table};
use crate::view::View;

/// Each rank is a host, an affinity and a device.
fn placements(cpuset: &str, ranks: &[(&str, &str, Option<usize>)]) -> Vec<Placement> {
    let job = Shape::frontier().view(&Variables::new()).confined_to(set(cpuset)).unwrap();
    let placement = |(rank, &(host, cpus, device)): (u32, &(&str, &str, _))| {
        let mut placement = View { affinity: set(cpus), ..job.clone() }.placement(device).unwrap();
        (placement.rank, placement.host, placement.boot_id) = (rank, host.into(), host.into());
        placement
    };
    (0..).zip(ranks).map(placement).collect()
}

fn problems(ranks: &[(&str, &str, Option<usize>)]) -> Vec<(Problem, Vec<u32>)> {
    let findings = check(&placements("0-127", ranks));
    findings.iter().map(|finding| (finding.problem, finding.ranks.ids().collect())).collect()
}

#[test]
fn ranks_crowd_if_they_share_cores_while_others_idle() {
    assert_eq!(problems(&[("a", "1-7", None), ("a", "1-7", None)]), [(Crowded, vec![0, 1])]);
    assert_eq!(problems(&[("a", "1", None), ("a", "65", None)]), [(Crowded, vec![0, 1])]);
    assert_eq!(problems(&[("a", "1-7", None), ("b", "1-7", None)]), []);
    assert_eq!(problems(&[("a", "0-127", None), ("a", "0-127", None)]), []);
}

#[test]
fn a_gpu_is_shared_only_within_a_host() {
    let ranks = [("a", "0", Some(4)), ("b", "0", Some(4)), ("a", "1", Some(4))];
    assert_eq!(problems(&ranks), [(SharedGpu, vec![0, 2])]);
}

#[test]
fn a_rank_is_far_if_it_runs_mostly_outside_its_gpus_node() {
    assert_eq!(problems(&[("a", "32-39", Some(7))]), []);
    assert_eq!(problems(&[("a", "1-7", Some(7))]), [(FarFromGpu, vec![0])]);
    assert_eq!(problems(&[("a", "0-127", Some(7))]), [(FarFromGpu, vec![0])]);
}

#[test]
fn a_node_with_no_gpu_is_far_only_from_the_gpus_of_another_socket() {
    let on = |cpus| {
        let view = Shape { nodes: 2, gpus: vec![0], ..Shape::dgx() }.view(&Variables::new());
        let view = View { affinity: set(cpus), ..view };
        (check(&[view.placement(Some(0)).unwrap()]).len(), view.warnings().len())
    };
    assert_eq!(["0-7", "8-15", "16-23", "24-31"].map(on), [(0, 0), (0, 0), (1, 1), (1, 1)]);
}

#[test]
fn the_cure_is_to_bind_only_if_the_job_has_the_cores() {
    let report = |cpuset| {
        let placements = placements(cpuset, &[("n07", "1", Some(4)), ("n07", "1", Some(0))]);
        table(&placements, &check(&placements))
    };
    let (wide, tight) = (report("0-127"), report("1"));
    assert!(wide.contains("ranks 0-1 crowd onto CPU 1: 1 of the job's 64 cores"), "{wide}");
    assert!(wide.contains("far from its GPU 0, which goes with CPUs 48-55,112-119"), "{wide}");
    assert_eq!(wide.matches("ucc-rs exec --bind").count(), 2);
    assert!(tight.contains("Ask for 2 cores") && !tight.contains("--bind"), "{tight}");
}
