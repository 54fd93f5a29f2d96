//! What `check` makes of a job's placements.

use super::generate::Shape;
use super::set;
use crate::Variables;
use crate::check::Problem::{self, Crowded, FarFromGpu, SharedGpu};
use crate::check::{Seat, check, table};
use crate::view::View;

/// Each place is a host, an affinity and a device.
fn seats(cpuset: &str, places: &[(&str, &str, Option<usize>)]) -> Vec<Seat> {
    let job = Shape::frontier().view(&Variables::new()).supposing(set(cpuset)).unwrap();
    let seat = |(rank, &(host, cpus, device)): (u32, &(&str, &str, _))| {
        let mut seat = View { affinity: set(cpus), ..job.clone() }.seat(device).unwrap();
        (seat.rank, seat.host, seat.kernel) = (rank, host.into(), host.into());
        seat
    };
    (0..).zip(places).map(seat).collect()
}

fn problems(places: &[(&str, &str, Option<usize>)]) -> Vec<(Problem, Vec<u32>)> {
    let findings = check(&seats("0-127", places));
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
    let places = [("a", "0", Some(4)), ("b", "0", Some(4)), ("a", "1", Some(4))];
    assert_eq!(problems(&places), [(SharedGpu, vec![0, 2])]);
}

#[test]
fn a_rank_is_far_if_it_runs_mostly_outside_its_gpus_node() {
    assert_eq!(problems(&[("a", "32-39", Some(7))]), []);
    assert_eq!(problems(&[("a", "1-7", Some(7))]), [(FarFromGpu, vec![0])]);
    assert_eq!(problems(&[("a", "0-127", Some(7))]), [(FarFromGpu, vec![0])]);
}

#[test]
fn the_cure_is_to_bind_only_if_the_job_has_the_cores() {
    let report = |cpuset| {
        let seats = seats(cpuset, &[("n07", "1", Some(4)), ("n07", "1", Some(0))]);
        table(&seats, &check(&seats))
    };
    let (wide, tight) = (report("0-127"), report("1"));
    assert!(wide.contains("ranks 0-1 crowd onto CPU 1: 1 of the job's 64 cores"), "{wide}");
    assert!(wide.contains("far from its GPU 0, which goes with CPUs 48-55,112-119"), "{wide}");
    assert_eq!(wide.matches("ucc-rs exec --bind").count(), 2);
    assert!(tight.contains("Ask for 2 cores") && !tight.contains("--bind"), "{tight}");
}
