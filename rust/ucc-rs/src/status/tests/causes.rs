//! Where the analysis says that a job's waits end.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;

use super::Blocked::{self, Collective, Receive};
use super::{Groups, LIMIT, member};
use crate::fault::query::Standing;
use crate::status::causes::{Cause, Kind};
use crate::status::job::Job;
use crate::status::report::Member;
use crate::testing::seeded;

fn members(
    groups: &Groups,
    waits: &[Option<Blocked>],
    silent: &[usize],
    length: Duration,
) -> Vec<Member> {
    let standing = |rank: usize| match silent.contains(&rank) {
        true => Standing::Silent,
        false => {
            Standing::Answered(groups.report(rank, waits[rank].as_ref().map(|wait| (wait, length))))
        }
    };
    (0..waits.len()).map(|rank| member(rank, standing(rank))).collect()
}

fn verdict(subgroups: &[&[usize]], waits: &[Option<Blocked>], silent: &[usize]) -> String {
    let world = Vec::from_iter(0..waits.len());
    let groups = Groups([&world[..]].iter().chain(subgroups).map(|group| group.to_vec()).collect());
    Cause::verdict(&Job::new(&members(&groups, waits, silent, LIMIT)).causes())
}

#[test]
fn waits_are_followed_through_groups_and_messages_to_the_rank_that_waits_for_nobody() {
    let waits = [Some(Collective(0)), Some(Receive(Some(3))), None, Some(Collective(1))];
    assert_eq!(
        verdict(&[&[2, 3]], &waits, &[]),
        "rank 2 (host n00, pid 5002) is late for all_reduce #412 on group \"g0\", and 3 ranks wait for it"
    );
}

#[test]
fn a_silent_rank_is_named_only_for_its_own_groups_and_before_a_late_one() {
    let waits = [Some(Collective(1)), None, Some(Collective(2)), None];
    assert_eq!(
        verdict(&[&[0, 1], &[2, 3]], &waits, &[3]),
        "rank 3 (host n00, pid 5003) does not answer (stopped, or cut off) and is needed for \
         all_reduce #412 on group \"g2\", and 1 rank waits for it; rank 1 (host n00, pid 5001) is \
         late for all_reduce #412 on group \"g1\", and 1 rank waits for it"
    );
}

#[test]
fn a_receive_from_any_rank_is_a_cause_only_if_it_holds_another_rank_up() {
    assert_eq!(verdict(&[], &[Some(Receive(None)), None], &[]), "");
    assert_eq!(
        verdict(&[], &[Some(Receive(None)), Some(Collective(0))], &[]),
        "rank 0 (host n00, pid 5000) is blocked in recv #7 on group \"g0\", and 1 rank waits for it"
    );
}

#[test]
fn a_call_that_all_have_posted_blames_no_rank() {
    let verdict = verdict(&[], &[Some(Collective(0)), Some(Collective(0))], &[]);
    assert!(verdict.starts_with("every rank has come to all_reduce #412"), "{verdict}");
}

#[test]
fn with_no_cause_the_verdict_tells_of_open_receives_and_of_the_straggler_behind_the_others() {
    let groups = Groups(vec![vec![0, 1, 2, 3], vec![0, 2], vec![1, 3], vec![2, 3]]);
    let mut members = members(&groups, &[Some(Receive(None)), None, None, None], &[], LIMIT);
    for member in &mut members {
        let Standing::Answered(report) = &mut member.standing else { unreachable!() };
        report.groups[1..].iter_mut().for_each(|group| group.stragglers = vec![1]);
    }
    assert_eq!(
        Job::new(&members).view(&[], &Default::default()).verdict,
        "a receive from any rank is waiting on rank 0 (host n00, pid 5000); rank 3 (host n00, pid \
         5003) is a straggler on group \"g2\" and group \"g3\""
    );
}

#[test]
fn short_waits_have_no_cause() {
    let (groups, waits) = (Groups(vec![vec![0, 1]]), [Some(Collective(0)), Some(Receive(Some(0)))]);
    let members = members(&groups, &waits, &[], Duration::from_millis(900));
    assert!(Job::new(&members).causes().is_empty());
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn every_wait_has_a_cause_and_every_cause_is_true(size in 2..9usize, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut groups = vec![Vec::from_iter(0..size)];
        groups.extend((0..4).map(|_| Vec::from_iter((0..size).filter(|_| rng.bool()))));
        groups.retain(|group| group.len() > 1);
        let silent = Vec::from_iter((0..size).filter(|_| rng.u8(..10) == 0));
        let waits = Vec::from_iter((0..size).map(|rank| match rng.u8(..6) {
            _ if silent.contains(&rank) => None,
            0 => None,
            1 | 2 => Some(Receive(Some((rank + rng.usize(1..size)) % size))),
            _ => rng.choice(Vec::from_iter((0..groups.len()).filter(|&g| groups[g].contains(&rank)))).map(Collective),
        }));
        let lacks = |rank: usize| match waits[rank] {
            Some(Collective(group)) => Vec::from_iter(groups[group].iter().copied().filter(|&other| waits[other] != waits[rank])),
            Some(Receive(from)) => Vec::from_iter(from),
            None => Vec::new(),
        };
        let reaches = |rank: usize| {
            let mut reached = BTreeSet::from_iter(lacks(rank));
            for _ in 0..size {
                reached.extend(reached.clone().into_iter().flat_map(lacks));
            }
            reached
        };

        let members = members(&Groups(groups.clone()), &waits, &silent, LIMIT);
        let causes = Job::new(&members).causes();
        let blocked = BTreeSet::from_iter((0..size).filter(|&rank| waits[rank].is_some()));
        assert_eq!(BTreeSet::from_iter(causes.iter().flat_map(|c| c.waiting.clone())), blocked);
        let mut named = Vec::new();
        for Cause { kind, culprits, waiting, .. } in &causes {
            match kind {
                Kind::Cycle => assert!(culprits.iter().all(|&a| culprits.iter().all(|b| reaches(a).contains(b)))),
                Kind::Blocked => assert!(culprits.iter().all(|&rank| lacks(rank).is_empty())),
                _ => {
                    assert!(culprits.iter().all(|rank| silent.contains(rank) == (*kind == Kind::Silent)));
                    let held_up = (0..size).filter(|&rank| culprits.iter().any(|c| reaches(rank).contains(c)));
                    assert!(held_up.eq(waiting.iter().copied()));
                    named.extend(culprits.clone());
                }
            }
        }
        named.sort_unstable();
        assert!(BTreeSet::from_iter((0..size).flat_map(lacks)).difference(&blocked).eq(&named));
    }
}
