//! Every algorithm on simulated peers, with send slots so small that a few kilobytes take many rounds.

use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;

use proptest::prelude::*;

use super::run;
use crate::coll::agree::Verdict;
use crate::coll::select;
use crate::testing::{Case, host_views, run_shuffled, seeded};
use crate::transport::shm::slots::Slots;
use crate::transport::shm::team::{HostConfig, Layout};

/// Runs `programs[rank]` on each rank, and checks each result that a rank accepts.
fn simulate(programs: &[Vec<Case>], lines: usize, seed: u64) -> Vec<ControlFlow<Verdict>> {
    let size = programs.len();
    let layout = Layout::new(size, HostConfig::for_tests(false)).with_capacity(64 * size * lines);
    let ranks = host_views(layout, size).into_iter().zip(programs).map(|(shm, program)| {
        Box::pin(async move {
            let (rank, mut slots) = (shm.rank, Slots::new(shm));
            for (sequence, case) in program.iter().enumerate() {
                let posed = case.pose(rank);
                posed.step().check(rank, size).unwrap();
                slots.set_signature(posed.signature(sequence as u64));
                let step = posed.lowered();
                run(
                    &mut slots,
                    select::intranode(step.shape(), HostConfig::for_tests(false)),
                    &step,
                )
                .await?;
                case.verify(rank, &posed);
            }
            Continue(())
        }) as Pin<Box<dyn Future<Output = ControlFlow<Verdict>>>>
    });
    run_shuffled(ranks.collect(), seed)
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn any_program_gives_the_rank_order_result_under_any_timing(
        program in (1..10usize).prop_flat_map(|n| prop::collection::vec(Case::any(n, 5000), 1..6)),
        lines in 1..40usize,
        seed: u64,
    ) {
        let results = simulate(&vec![program.clone(); program[0].size], lines, seed);
        prop_assert!(results.iter().all(ControlFlow::is_continue));
    }

    #[test]
    fn a_rank_with_another_size_fails_the_call_on_every_rank(
        case in (2..8usize).prop_flat_map(|n| Case::any(n, 5000)),
        odd_rank: prop::sample::Index,
        seed: u64,
    ) {
        // With a count below 2, uneven parts may all be empty, and so even.
        prop_assume!(case.operation != "barrier" && case.count > 1);
        let mut programs = vec![vec![case.clone()]; case.size];
        odd_rank.get_mut(&mut programs)[0].count += 8;
        for result in simulate(&programs, 2, seed) {
            let is_by_pair = case.operation == "all_to_all"
                || case.is_uneven && ["all_gather", "reduce_scatter"].contains(&case.operation);
            prop_assert_eq!(result == Break(Verdict::CountsDiffer), is_by_pair);
            prop_assert_eq!(matches!(result, Break(Verdict::Mismatch(_))), !is_by_pair);
        }
    }
}

#[test]
fn sixty_four_ranks_run_every_operation() {
    let program = crate::testing::OPERATIONS.map(|operation| Case {
        operation,
        size: 64,
        root: 63,
        count: 301,
        is_uneven: true,
        is_in_place: true,
        is_exact: false,
    });
    assert!(simulate(&vec![program.to_vec(); 64], 1, 7).iter().all(ControlFlow::is_continue));
}
