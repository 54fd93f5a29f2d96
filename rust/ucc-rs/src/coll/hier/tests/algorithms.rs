//! Each algorithm between hosts on sizes that the selection would not give it, and the agreement.

use std::pin::Pin;

use half::{bf16, f16};
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::{FakeTransport, World};
use crate::base::dtype::DType;
use crate::call::lower::Lowered;
use crate::call::origin::Origin;
use crate::call::signature::{CallId, Signature};
use crate::call::{Collective, Step};
use crate::coll::agree::{Summary, Verdict};
use crate::coll::hier::Cluster;
use crate::coll::internode;
use crate::coll::internode::exchanges::Exchanges;
use crate::coll::select::cost::{AllGather, AllToAll, Internode, ReduceScatter};
use crate::memory::buffer::{Buffer, Scratch};
use crate::reduce::op::ReduceOp;
use crate::testing::{Case, run_shuffled, seeded};
use crate::transport::shm::slots::Slots;

const BRUCK: AllToAll = AllToAll::Bruck { limit: 1000 };
const SCATTERS: [ReduceScatter; 4] = [
    ReduceScatter::RecursiveHalving,
    ReduceScatter::Direct(BRUCK),
    ReduceScatter::Direct(AllToAll::Pairwise),
    ReduceScatter::Ring,
];

/// All algorithms that can run an operation.
fn algorithms(operation: &str) -> Vec<Internode> {
    let (gathers, moves) =
        ([AllGather::RecursiveDoubling, AllGather::Ring], [BRUCK, AllToAll::Pairwise]);
    let whole = [Internode::RecursiveDoubling, Internode::OneShot].into_iter();
    match operation {
        "broadcast" => (1..5).map(|passes| Internode::Broadcast { passes }).collect(),
        "all_reduce" => whole
            .chain(SCATTERS.iter().flat_map(|&s| gathers.map(|g| Internode::TwoShot(s, g))))
            .collect(),
        "reduce" => whole
            .chain(
                SCATTERS.iter().flat_map(|&s| moves.map(|m| Internode::ReduceScatterGather(s, m))),
            )
            .collect(),
        "reduce_scatter" => SCATTERS.map(Internode::ReduceScatter).to_vec(),
        "all_gather" => gathers.map(Internode::AllGather).to_vec(),
        _ => moves.map(Internode::AllToAll).to_vec(),
    }
}

/// Runs `program` on every rank to its end, and checks that no message is left unmatched.
fn on_all<T>(world: &World, program: impl AsyncFn(Cluster<FakeTransport>, Slots) -> T) -> Vec<T> {
    let (ranks, network) = world.ranks();
    let ranks = ranks.into_iter().map(|(cluster, slots)| {
        Box::pin(program(cluster, slots)) as Pin<Box<dyn Future<Output = T>>>
    });
    let results = run_shuffled(ranks.collect(), world.seed);
    assert!(network.directions.lock().is_empty());
    results
}

async fn run(
    cluster: &Cluster<FakeTransport>,
    algorithm: Internode,
    step: &Lowered<'_>,
) -> Verdict {
    let mut exchanges = Exchanges::new(cluster.world(), Summary::of(step, signature(step)));
    let flow = internode::run(&mut exchanges, algorithm, step).await;
    let verdict =
        cluster.conclude(&mut exchanges).await.map_or_else(Verdict::Mismatch, Summary::verdict);
    assert!(flow.is_continue() || verdict != Verdict::Run);
    verdict
}

fn signature(step: &Lowered<'_>) -> Signature {
    Signature::of(step, CallId { sequence: 0, origin: Origin::Program })
}

/// Hosts of one rank, and two calls for them, each with some algorithm. Few hosts get long parts.
fn world_and_two_calls() -> impl Strategy<Value = (World, [(Case, Internode); 2])> {
    prop_oneof![2..7usize, 2..36usize].prop_flat_map(|size| {
        let call = || {
            (Case::any(size, 600_000 / size.pow(3)), any::<prop::sample::Index>()).prop_map(
                |(case, index)| {
                    let algorithm = *index.get(&algorithms(case.operation));
                    (Case { is_exact: true, ..case }, algorithm)
                },
            )
        };
        let world = any::<(bool, u64)>().prop_map(move |(is_eager, seed)| World {
            is_eager,
            seed,
            ..World::of(size, 1)
        });
        (world, [call(), call()])
    })
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn every_algorithm_is_right_on_any_number_of_hosts((world, calls) in world_and_two_calls()) {
        on_all(&world, async |cluster, _| {
            for (case, algorithm) in &calls {
                let posed = case.pose(cluster.rank);
                assert_eq!(run(&cluster, *algorithm, &posed.lowered()).await, Verdict::Run);
                case.verify(cluster.rank, &posed);
            }
        });
    }

    #[test]
    fn whatever_two_calls_meet_every_host_ends_with_all_signatures(
        (world, calls) in world_and_two_calls(),
        sides in prop_oneof![any::<u64>(), (0..36).prop_map(|rank| 1u64 << rank)],
    ) {
        let call = |rank: usize| &calls[(sides >> rank & 1) as usize];
        let all = Vec::from_iter((0..world.labels.len()).map(|rank| (rank, call(rank).0.pose(rank).signature(0))));
        prop_assume!(all.iter().any(|(_, other)| !other.matches(all[0].1)));
        on_all(&world, async |cluster, _| {
            let (case, algorithm) = call(cluster.rank);
            let verdict = run(&cluster, *algorithm, &case.pose(cluster.rank).lowered()).await;
            assert_eq!(verdict, Verdict::Mismatch(all.clone()));
        });
    }

    #[test]
    fn a_call_that_one_ranks_device_breaks_off_can_be_run_again(
        (world, [(case, algorithm), _]) in world_and_two_calls(),
        odd_rank: prop::sample::Index,
    ) {
        on_all(&world, async |cluster, mut slots| {
            let posed = case.pose(cluster.rank);
            let verdict = if cluster.rank == odd_rank.index(case.size) {
                let mine = Summary::new(posed.signature(0).on_device(), 0);
                cluster.agree(&mut slots, mine).await.unwrap().verdict()
            } else {
                run(&cluster, algorithm, &posed.lowered()).await
            };
            assert_eq!(verdict, Verdict::Device);
            assert_eq!(run(&cluster, algorithm, &posed.lowered()).await, Verdict::Run);
            case.verify(cluster.rank, &posed);
        });
    }
}

#[test]
fn every_host_sees_any_one_wrong_count_and_no_right_one() {
    let memory = Scratch::zeroed(64);
    for size in (2..20usize).chain([33, 37, 67]) {
        // The last of these has no odd rank.
        for odd_rank in (0..size).rev().step_by(size.div_ceil(8)).chain([size]) {
            on_all(&World::of(size, 1), async |cluster, _| {
                let (rank, part) = (cluster.rank, |len| memory.buffer().part(0, len));
                let extra = |from| usize::from(rank == odd_rank && from == size / 2);
                let inputs = (0..size).map(|to| part((3 * rank + to) % 7)).collect();
                let outputs =
                    (0..size).map(|from| part((3 * from + rank) % 7 + extra(from))).collect();
                let step = Step::new(Collective::AllToAll { inputs, outputs }, DType::U8);
                let verdict =
                    run(&cluster, Internode::AllToAll(BRUCK), &step.lower(rank, size)).await;
                assert_eq!(
                    verdict,
                    if odd_rank < size { Verdict::CountsDiffer } else { Verdict::Run }
                );
            });
        }
    }
}

/// What each rank gets from an all-reduce in place, by `algorithm` or else by the selected one.
fn all_reduce(
    world: &World,
    algorithm: Option<Internode>,
    (dtype, op): (DType, ReduceOp),
    input: impl Fn(usize) -> Vec<u8>,
) -> Vec<Vec<u8>> {
    on_all(world, async |cluster, mut slots| {
        let memory = Scratch::new(input(cluster.rank));
        let data: Buffer = memory.buffer();
        let step = Step::new(Collective::AllReduce { input: data, output: data, op }, dtype);
        let step = step.lower(cluster.rank, world.labels.len());
        let verdict = match algorithm {
            Some(algorithm) => run(&cluster, algorithm, &step).await,
            None => super::run_selected(&cluster, &mut slots, &step, signature(&step)).await,
        };
        assert_eq!(verdict, Verdict::Run);
        data.to_vec()
    })
}

#[test]
fn every_host_gets_the_same_bits_of_a_sum_that_depends_on_its_order() {
    for size in (3..20).chain([33, 100]) {
        for algorithm in algorithms("all_reduce").into_iter().take(if size < 20 { 10 } else { 3 }) {
            let results = all_reduce(
                &World::of(size, 1),
                Some(algorithm),
                (DType::F32, ReduceOp::Sum),
                |rank| {
                    let mut rng = fastrand::Rng::with_seed(rank as u64);
                    Vec::from_iter((0..200).map(|_| rng.f32() * 10f32.powi(rng.i32(-3..4))))
                        .as_bytes()
                        .to_vec()
                },
            );
            assert!(results.iter().all(|result| *result == results[0]), "{algorithm:?} on {size}");
        }
    }
}

fn rounded(dtype: DType, value: f64) -> (u16, f64) {
    match dtype {
        DType::BF16 => (bf16::from_f64(value).to_bits(), bf16::from_f64(value).to_f64()),
        _ => (f16::from_f64(value).to_bits(), f16::from_f64(value).to_f64()),
    }
}

#[test]
fn sums_of_16_bit_floats_are_rounded_once_between_hosts() {
    // The longest makes messages of several fragments.
    for (size, count) in [(3, 150_002), (4, 2), (5, 2502), (8, 1100), (11, 1100), (21, 70)] {
        for (dtype, op) in [
            (DType::BF16, ReduceOp::Sum),
            (DType::F16, ReduceOp::Avg),
            (DType::Complex32, ReduceOp::Sum),
        ] {
            // Whole numbers of this size add exactly in float32, but not in 16 bits.
            let mut rng = fastrand::Rng::with_seed(size as u64);
            let terms = Vec::from_iter(
                (0..size * count).map(|_| rounded(dtype, rng.i16(-3000..3000).into())),
            );
            let divisor = if op == ReduceOp::Avg { size as f32 } else { 1.0 };
            let sum = |at: usize| terms[at..].iter().step_by(count).map(|term| term.1).sum::<f64>();
            let expected = Vec::from_iter(
                (0..count).map(|at| rounded(dtype, (sum(at) as f32 / divisor).into()).0),
            );
            // Rings pass on partial sums as narrow as their inputs, so they never get these.
            for algorithm in algorithms("all_reduce").into_iter().take(8) {
                let results =
                    all_reduce(&World::of(size, 1), Some(algorithm), (dtype, op), |rank| {
                        terms[rank * count..][..count]
                            .iter()
                            .flat_map(|term| term.0.to_ne_bytes())
                            .collect()
                    });
                let is_right = results.iter().all(|result| result == expected.as_bytes());
                assert!(is_right, "{algorithm:?} of {dtype} on {size}");
            }
        }
    }
}

#[test]
fn a_float16_average_neither_overflows_on_a_host_nor_loses_small_numbers() {
    for labels in [&[0, 0, 1, 1][..], &[0, 0, 1], &[0, 0, 0, 1, 1, 1], &[0, 1, 0, 2, 0, 3, 3]] {
        for chunk_bytes in [None, Some(64)] {
            let world = World { labels: labels.to_vec(), chunk_bytes, ..World::default() };
            let values = [60_000.0, -65_504.0, 3.0, 1.0 / 4096.0]
                .map(|value| f16::from_f32(value).to_bits());
            let input = values.repeat(50).as_bytes().to_vec();
            for result in all_reduce(&world, None, (DType::F16, ReduceOp::Avg), |_| input.clone()) {
                // Three times the first two needs more bits than one host's sum has.
                for (nth, (got, bits)) in result.chunks(2).zip(values.iter().cycle()).enumerate() {
                    let error = u16::from_ne_bytes([got[0], got[1]]).abs_diff(*bits);
                    assert!(error <= u16::from(nth % 4 < 2), "element {nth} on {labels:?}");
                }
            }
        }
    }
}
