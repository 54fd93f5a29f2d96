//! Teams that form, and what they cost.

use std::time::Duration;

use proptest::prelude::*;

use super::cluster::{Cluster, Halt, Outcome};
use super::rank::{host_name, pid, ucx_address};
use crate::team::bootstrap::tables::Agreed;
use crate::testing::seeded;

const SPREAD: Duration = Duration::from_millis(500);

/// The tables say what the cluster is like.
pub(super) fn verify(cluster: &Cluster, members: &[usize], agreed: &Agreed) {
    let (hosts, mut leaders) = (&agreed.decision.hosts.map, std::collections::HashMap::new());
    assert_eq!(agreed.members.len(), members.len());
    for (rank, &index) in members.iter().enumerate() {
        let (node, process) = (&cluster.nodes[index], &agreed.processes.list[rank]);
        let leader = *leaders.entry((node.host, node.user)).or_insert(rank);
        assert_eq!(hosts.local_ranks(rank)[0], leader);
        assert_eq!((&process.host, process.pid), (&host_name(node.host), pid(index)));
        let member = &agreed.members[rank];
        assert_eq!((member.id, member.team_id), (process.address.id, index as u32 % 5));
        if hosts.count() > 1 {
            assert!(*process.ucx.as_ref().unwrap().0 == ucx_address(index, cluster.address_bytes));
        }
    }
}

fn verify_all(cluster: &Cluster, members: &[usize], outcomes: Vec<Outcome>) {
    for outcome in outcomes {
        verify(cluster, members, &outcome.unwrap().unwrap());
    }
}

fn form_and_verify(cluster: &mut Cluster, members: &[usize]) {
    let outcomes = cluster.form_among(members, |_| {});
    verify_all(cluster, members, outcomes);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_teams_form_one_after_another_on_one_store(
        places in prop::collection::vec((0..4usize, 0..5usize), 1..24),
        seed: u64,
    ) {
        let mut cluster = Cluster::new(places.iter().map(|&(host, _)| host), SPREAD, seed);
        for (node, &(_, user)) in cluster.nodes.iter_mut().zip(&places) {
            node.user = user / 4;
        }
        for _ in 0..3 {
            let mut members = Vec::from_iter(0..places.len());
            cluster.rng.shuffle(&mut members);
            members.truncate(cluster.rng.usize(1..=places.len()));
            form_and_verify(&mut cluster, &members);
            let place = |index: usize| (cluster.nodes[index].host, cluster.nodes[index].user);
            let spans_hosts = members.iter().any(|&index| place(index) != place(members[0]));
            for &index in &members {
                let counts = &cluster.nodes[index].counts;
                prop_assert_eq!(counts.has_opened_ucx, spans_hosts);
                prop_assert!(counts.sockets_tried.iter().all(|&to| place(to).0 == place(index).0));
            }
        }
    }
}

#[test]
fn a_later_team_of_known_processes_is_sent_no_address_and_no_host() {
    let mut cluster = Cluster::new((0..128).map(|process| process / 8), SPREAD, 1);
    let world = Vec::from_iter(0..128);
    // The addresses alone take three pieces.
    form_and_verify(&mut cluster, &world);
    assert!(cluster.nodes.iter().all(|node| node.counts.bytes_received > 127 * 1500));
    for members in [world, (3..128).step_by(8).rev().collect()] {
        form_and_verify(&mut cluster, &members);
        for counts in members.iter().map(|&index| &cluster.nodes[index].counts) {
            assert!(counts.largest_value < 200, "{}", counts.largest_value);
        }
        // A leaf receives only tables: an id, two numbers and a flag, and a host, for each rank.
        let leaf = &cluster.nodes[members[1]].counts;
        assert!(leaf.bytes_received < 35 * members.len(), "{}", leaf.bytes_received);
    }
}

#[test]
fn a_rank_that_is_known_to_others_but_knows_nobody_is_told() {
    for forgetful in 0..6 {
        let (mut cluster, world) = (Cluster::new(0..6, SPREAD, 2), Vec::from_iter(0..6));
        form_and_verify(&mut cluster, &world);
        cluster.nodes[forgetful].learnt = None;
        form_and_verify(&mut cluster, &world);
    }
}

#[test]
fn a_team_forms_on_what_a_killed_job_has_left_at_any_point() {
    for actions in 0..12 {
        let mut killed = Cluster::new([0, 0, 1, 1, 1], SPREAD, actions as u64);
        killed.nodes.iter_mut().for_each(|node| node.fault = Some((actions, Halt::Kill)));
        killed.form();
        for size in [3, 5, 7] {
            let mut cluster = Cluster::new(vec![0; size], SPREAD, 100 + size as u64);
            (cluster.store, cluster.nodes[0].arrival) = (killed.store.clone(), Some(2 * SPREAD));
            form_and_verify(&mut cluster, &Vec::from_iter(0..size));
            assert!(cluster.nodes.iter().all(|node| !node.counts.has_opened_ucx));
        }
    }
}
