//! Four simulated ranks run random programs. Threads, messages and the clock move in random turns,
//! so any of them may be arbitrarily slow. `ORDER_CASES` sets the number of programs.

mod program;
mod rank;

use std::time::Instant;

use fastrand::Rng;

use self::program::{Label, Shape, Writer};
use self::rank::Rank;
use crate::call::owner::NoOwner;
use crate::order::STALL_TIME;
use crate::order::membership::Membership;

/// Each entry splits the ranks into groups: twice all of them, two kinds of rows, and columns.
const GROUPS: [&[&[usize]]; 5] = [
    &[&[0, 1, 2, 3]],
    &[&[2, 0, 3, 1]],
    &[&[0, 1], &[2, 3]],
    &[&[0, 3], &[1, 2]],
    &[&[0, 2], &[1, 3]],
];
const RANKS: usize = 4;
const MOST_TURNS: usize = 300_000;

fn members(group: usize, rank: usize) -> &'static [usize] {
    GROUPS[group].iter().find(|members| members.contains(&rank)).unwrap()
}

fn rank_in(group: usize, rank: usize) -> usize {
    members(group, rank).iter().position(|&member| member == rank).unwrap()
}

#[derive(Debug, PartialEq)]
enum Ending {
    /// Whether rank 0's calls ran in NCCL's order.
    Finished {
        is_in_order: bool,
    },
    Mismatch,
    Stuck,
}

/// Panics if two different calls pair up.
fn simulate(seed: u64, shape: Shape, has_clock: bool) -> Ending {
    let mut rng = Rng::with_seed(seed);
    let mut writer = Writer::new(&mut rng, shape);
    let (program, expected) = (writer.program(), writer.calls);
    let mut ranks = Vec::from_iter((0..RANKS).map(|rank| {
        // Each process has its own numbers for its groups.
        let member = |group: usize, rank: usize| (rank as u128, ((group + rank) % 5) as u32);
        let membership = |group| {
            let members = members(group, rank).iter().map(|&other| member(group, other));
            Membership::new(rank_in(group, rank), members.collect())
        };
        Rank::new(rank, (0..GROUPS.len()).map(membership).collect(), &program)
    }));
    let used = [shape.program_groups, shape.callback_groups].concat();
    let (mut now, mut ran) = (Instant::now(), Vec::<Label>::new());
    let (mut slow_rank, stall_rarity) = (0, 1 << rng.u32(2..10));
    for _ in 0..MOST_TURNS {
        let (index, group) = (rng.usize(..RANKS), used[rng.usize(..used.len())]);
        if rng.u8(..) == 0 {
            slow_rank = rng.usize(..=RANKS);
        }
        if has_clock && rng.u32(..stall_rarity) == 0 {
            now += STALL_TIME;
        }
        if index == slow_rank {
            continue;
        }
        match rng.u8(..6) {
            0 => ranks[index].settle(rng.usize(..), now),
            1 => ranks[index].poll(group, now),
            2 => deliver(&mut ranks, index, group, &mut rng, now),
            3 => match run_heads(&mut ranks, members(group, index), group) {
                Ok(label) => ran.extend(label.filter(|_| members(group, index).contains(&0))),
                Err(()) => return Ending::Mismatch,
            },
            _ => ranks[index].step(rng.usize(..), now),
        }
        if ranks.iter().all(Rank::is_finished) {
            assert_eq!(ran.len(), expected.len(), "seed {seed}");
            return Ending::Finished { is_in_order: ran == expected };
        }
    }
    Ending::Stuck
}

/// Delivers any one of a rank's messages.
fn deliver(ranks: &mut [Rank], from: usize, group: usize, rng: &mut Rng, now: Instant) {
    let send_slot = ranks[from].groups[group].1.send_slot.get_mut();
    if !send_slot.is_empty() {
        let (to, message) = send_slot.swap_remove(rng.usize(..send_slot.len()));
        let Rank { order, groups, .. } = &mut ranks[members(group, from)[to]];
        let (membership, lane) = &mut groups[group];
        order.receive(membership.id, rank_in(group, from), message, lane, now);
    }
}

/// Runs the group's next call if every member has one. All calls have the same size, so only their
/// origins can show a mismatch.
fn run_heads(ranks: &mut [Rank], members: &[usize], group: usize) -> Result<Option<Label>, ()> {
    let head = |&member: &usize| {
        let call = ranks[member].groups[group].1.calls.front()?;
        Some((call.origin, ranks[member].label_of(call)))
    };
    let Some(heads) = members.iter().map(head).collect::<Option<Vec<_>>>() else { return Ok(None) };
    if heads.iter().any(|head| head.0 != heads[0].0) {
        return Err(());
    }
    assert!(heads.iter().all(|head| *head == heads[0]), "different calls paired up: {heads:?}");
    for &member in members {
        let call = ranks[member].groups[group].1.calls.pop_front().unwrap();
        call.completion.end(Box::new(NoOwner(None)), Ok(None));
    }
    Ok(Some(heads[0].1))
}

fn endings(shape: Shape, has_clock: bool) -> Vec<Ending> {
    let cases = std::env::var("ORDER_CASES").map_or(3000, |text| text.parse().unwrap());
    let simulate = |seed| {
        std::panic::catch_unwind(|| simulate(seed, shape, has_clock))
            .unwrap_or_else(|_| panic!("seed {seed}"))
    };
    (0..cases).map(simulate).collect()
}

fn assert_all_finish(endings: &[Ending]) {
    for (seed, ending) in endings.iter().enumerate() {
        assert!(matches!(ending, Ending::Finished { .. }), "seed {seed}: {ending:?}");
    }
}

fn one_group() -> Shape {
    Shape { program_groups: &[0], callback_groups: &[0], ..Shape::default() }
}

#[test]
fn with_no_stall_calls_run_in_the_order_of_nccl() {
    for (seed, ending) in
        endings(Shape { has_unseen: true, ..one_group() }, false).iter().enumerate()
    {
        assert_eq!(*ending, Ending::Finished { is_in_order: true }, "seed {seed}");
    }
}

#[test]
fn on_one_group_every_program_ends_whatever_stalls() {
    let endings = endings(Shape { has_unseen: true, ..one_group() }, true);
    assert_all_finish(&endings);
    assert!(endings.contains(&Ending::Finished { is_in_order: false }), "no call ever passed");
}

#[test]
fn a_callback_may_wait_for_a_later_call() {
    assert_all_finish(&endings(Shape { waits_for_later_calls: true, ..one_group() }, true));
}

#[test]
fn the_callbacks_of_one_group_may_use_groups_that_the_program_leaves_alone() {
    let shared = Shape { program_groups: &[0], callback_groups: &[0, 1, 2], ..Shape::default() };
    assert_all_finish(&endings(shared, true));
}

#[test]
fn the_callbacks_of_rows_may_share_a_column() {
    let rows = Shape { program_groups: &[2], callback_groups: &[2, 4], ..Shape::default() };
    assert_all_finish(&endings(rows, true));
}

#[test]
fn the_callbacks_of_two_kinds_of_rows_may_share_a_column() {
    let rows = Shape { program_groups: &[2, 3], callback_groups: &[4], ..Shape::default() };
    assert_all_finish(&endings(rows, true));
}

/// Such a program may also be stuck, which the timeout ends: ranks whose calls have raced on two
/// groups can each wait for the other.
#[test]
fn calls_that_race_across_groups_never_pair_up_wrongly() {
    for groups in [&[0, 1][..], &[0, 1, 2, 3, 4]] {
        let shape = Shape { program_groups: groups, callback_groups: groups, ..Shape::default() };
        let endings = endings(shape, true);
        assert!(endings.contains(&Ending::Mismatch), "nothing ever raced");
    }
}
