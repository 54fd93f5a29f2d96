//! What healthy ranks get.

use rustix::process::{Resource, Rlimit, getrlimit};

use super::*;
use crate::base::dtype::DType;
use crate::call::Collective;
use crate::call::lower::Kind;
use crate::coll::libucc::communicator::part_len;
use crate::coll::libucc::reduction::Reduction;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Scratch;
use crate::reduce::Kernel;
use crate::reduce::op::ReduceOp;
use crate::testing::OPERATIONS;

fn run_every_operation(size: usize, counts: &[usize]) {
    let mut team = form(&libraries(size));
    for (operation, &count) in OPERATIONS.iter().flat_map(|&o| counts.iter().map(move |c| (o, c))) {
        for is_odd in [false, true] {
            let case =
                Case { is_uneven: is_odd, is_in_place: is_odd, ..case(operation, size, count) };
            println!("{case:?}");
            run_case(&mut team, &case);
        }
    }
}

#[test]
fn every_operation_is_exact_on_any_number_of_ranks() {
    quietly(|| {
        for size in [1, 2, 3, 4, 5, 7, 8] {
            run_every_operation(size, &[0, 1, 2, 3, 7, 100, 255, 1023, 1025, 8193, 40_001]);
        }
    });
}

#[test]
fn steps_of_several_rounds_are_exact() {
    quietly(|| run_every_operation(3, &[1_100_003, 1_700_003]));
}

#[test]
fn a_chunk_has_32_kib_for_each_of_1024_ranks_and_never_outgrows_32_bit_counts() {
    assert_eq!(part_len(1024), 32 << 10);
    for parts in 1..=16_384 {
        let len = part_len(parts);
        assert!(len > 0 && len.is_multiple_of(16) && parts * len <= 64 << 20, "{parts}: {len}");
    }
}

#[test]
fn a_short_all_to_all_on_64_ranks_connects_only_a_few_of_the_pairs() {
    quietly(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit { current: getrlimit(Resource::Nofile).maximum, ..getrlimit(Resource::Nofile) },
        )
        .unwrap();
        let mut team = form(&libraries(64));
        let before = descriptors();
        for is_uneven in [false, true] {
            run_case(&mut team, &Case { is_uneven, ..case("all_to_all", 64, 2) });
        }
        // Each rank has 6 peers on either side. Pairwise, it would have 63.
        assert!(descriptors() - before <= 64 * 24, "{}", descriptors() - before);
    });
}

#[test]
fn a_step_in_a_workspace_is_exact_and_keeps_it_if_given_up() {
    quietly(|| {
        for size in [2, 3, 4, 5, 8] {
            let mut team = form(&libraries(size));
            for kind in [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter] {
                for count in [1, 7, 1025, 70_001] {
                    let ranks = Vec::from_iter(
                        (0..size).map(|rank| InWorkspace::new(kind, rank, size, count)),
                    );
                    join(team.iter_mut().zip(&ranks).map(|(team, rank)| rank.run(team)))
                        .into_iter()
                        .for_each(Result::unwrap);
                    ranks.iter().for_each(InWorkspace::verify);
                    assert!(ranks.iter().all(|rank| Arc::strong_count(&rank.memory) == 1));
                }
            }
            // Each rank gives up. libucc may still write into the memory.
            let ranks = Vec::from_iter(
                (0..size).map(|rank| InWorkspace::new(Kind::AllReduce, rank, size, 70_001)),
            );
            for (mut team, rank) in team.into_iter().zip(&ranks) {
                assert!(poll_once(std::pin::pin!(rank.run(&mut team))).is_pending());
                drop(team);
                assert_eq!(Arc::strong_count(&rank.memory), 2);
            }
        }
    });
}

/// One rank's side of a step as a pipeline poses it: in place, with its parts end to end.
struct InWorkspace {
    kind: Kind,
    rank: usize,
    size: usize,
    count: usize,
    memory: Arc<BounceBuffer>,
}

impl InWorkspace {
    /// Element `i` of rank `r` is `i + 1000 r`.
    fn new(kind: Kind, rank: usize, size: usize, count: usize) -> Self {
        let parts = if kind == Kind::AllReduce { 1 } else { size };
        let values = (0..parts * count).flat_map(|i| ((i + 1000 * rank) as u32).to_ne_bytes());
        Self {
            kind,
            rank,
            size,
            count,
            memory: BounceBuffer::from_bytes(&Vec::from_iter(values)).into(),
        }
    }

    async fn run(&self, team: &mut Communicator) -> crate::base::error::Result<()> {
        let (whole, op) = (self.memory.buffer(), ReduceOp::Sum);
        let parts = whole.split((0..whole.len() / 4 / self.count).map(|_| 4 * self.count));
        let collective = match self.kind {
            Kind::AllReduce => Collective::AllReduce { input: whole, output: whole, op },
            Kind::AllGather => Collective::AllGather { input: parts[self.rank], outputs: parts },
            _ => Collective::ReduceScatter { output: parts[self.rank], inputs: parts, op },
        };
        let step = Step::new(collective, DType::U32);
        team.run(&step.lower(self.rank, self.size), 0, std::slice::from_ref(&self.memory)).await
    }

    fn verify(&self) {
        let &Self { kind, rank, size, count, .. } = self;
        let written = match kind {
            Kind::ReduceScatter => rank * count..(rank + 1) * count,
            _ => 0..self.memory.buffer().len() / 4,
        };
        for i in written {
            let expected = match kind {
                Kind::AllGather => i + 1000 * (i / count),
                _ => size * i + 500 * size * (size - 1),
            };
            let found: u32 = self.memory.buffer().part(4 * i, 4).read();
            assert_eq!(
                found as usize, expected,
                "{kind:?} of {count} on {size}: rank {rank}, element {i}"
            );
        }
    }
}

#[test]
#[ignore = "opens thousands of sockets"]
fn the_algorithms_for_large_teams_are_exact() {
    quietly(|| run_every_operation(65, &[1, 3, 70, 1025]));
}

#[test]
#[ignore = "needs 5 GiB of memory"]
fn a_buffer_above_two_gibibytes_arrives_whole() {
    quietly(|| {
        let (pattern, len) = (Vec::from_iter((0..1 << 20).map(|i| (i % 251) as u8)), (1 << 31) + 5);
        let memory = [Scratch::zeroed(len), Scratch::zeroed(len)];
        let places = [0, 1 << 30, len - pattern.len()];
        places
            .iter()
            .for_each(|&at| memory[0].buffer().part(at, pattern.len()).write(&pattern[..]));
        let steps = memory.each_ref().map(|memory| Step {
            collective: Collective::Broadcast { data: memory.buffer(), root: 0 },
            dtype: DType::U8,
            declared: DType::U8,
            remaining: 0,
        });
        run(&mut form(&libraries(2)), steps.iter());
        assert!(
            places.iter().all(|&at| memory[1].buffer().part(at, pattern.len()).to_vec() == pattern)
        );
    });
}

fn all_reduce_step(buffer: Buffer<'_>, op: ReduceOp, dtype: DType) -> Step<'_> {
    let collective = Collective::AllReduce { input: buffer, output: buffer, op };
    Step::new(collective, dtype)
}

fn all_reduce(
    team: &mut [Communicator],
    inputs: &[Vec<u8>],
    op: ReduceOp,
    dtype: DType,
) -> Vec<Vec<u8>> {
    let memory = Vec::from_iter(inputs.iter().cloned().map(Scratch::new));
    let steps = Vec::from_iter(memory.iter().map(|m| all_reduce_step(m.buffer(), op, dtype)));
    run(team, steps.iter());
    memory.iter().map(|memory| memory.buffer().to_vec()).collect()
}

/// Integers take any value, and so overflow. Floats are small, so that no order chunks.
fn elements(rng: &mut fastrand::Rng, dtype: DType, count: usize) -> Vec<u8> {
    let element = |_| match dtype {
        DType::F32 => f32::from(rng.i8(-9..9)).to_ne_bytes().to_vec(),
        DType::F64 => f64::from(rng.i8(-9..9)).to_ne_bytes().to_vec(),
        _ => (0..dtype.size()).map(|_| rng.u8(..)).collect(),
    };
    (0..count).flat_map(element).collect()
}

#[test]
fn every_supported_reduction_equals_our_own() {
    quietly(|| {
        let ops = (0..=u8::MAX).filter_map(ReduceOp::from_code);
        let pairs =
            ops.flat_map(|op| (0..=u8::MAX).filter_map(DType::from_code).map(move |d| (op, d)));
        let pairs = Vec::from_iter(pairs.filter(|&(op, dtype)| {
            op != ReduceOp::Avg && op.supports(dtype) && Reduction::of(op, dtype).is_some()
        }));
        assert_eq!(pairs.len(), 8 * 7 + 2 * 3);
        let mut rng = fastrand::Rng::with_seed(1);
        for size in 2..=5 {
            let mut team = form(&libraries(size));
            for (&(op, dtype), count) in pairs.iter().flat_map(|pair| [(pair, 67), (pair, 5003)]) {
                let inputs = Vec::from_iter((0..size).map(|_| elements(&mut rng, dtype, count)));
                let terms = Vec::from_iter(inputs.iter().cloned().map(Scratch::new));
                let expected = Scratch::zeroed(count * dtype.size());
                let kernel = Kernel::new(dtype, op, 1).unwrap();
                expected.buffer().reduce(kernel, None, terms.iter().map(Scratch::buffer));
                let expected = vec![expected.buffer().to_vec(); size];
                assert!(
                    all_reduce(&mut team, &inputs, op, dtype) == expected,
                    "{op} of {count} {dtype} on {size}"
                );
            }
        }
    });
}

#[test]
fn all_ranks_get_the_same_bits_where_the_order_matters() {
    quietly(|| {
        let mut rng = fastrand::Rng::with_seed(1);
        for size in 2..=9 {
            let mut team = form(&libraries(size));
            for (op, count) in [ReduceOp::Sum, ReduceOp::Product]
                .map(|op| [5, 1000, 1025, 70_001].map(|n| (op, n)))
                .concat()
            {
                let mut value = |_| (rng.f32() * 10f32.powi(rng.i32(-3..4))).to_ne_bytes();
                let inputs = Vec::from_iter(
                    (0..size).map(|_| Vec::from_iter((0..count).flat_map(&mut value))),
                );
                let outputs = all_reduce(&mut team, &inputs, op, DType::F32);
                assert!(outputs[0] != inputs[0]);
                assert!(
                    outputs.iter().all(|output| *output == outputs[0]),
                    "{op} of {count} on {size}"
                );
            }
        }
    });
}

#[test]
fn teams_of_one_context_form_and_run_at_the_same_time() {
    quietly(|| {
        let (libraries, boards) = (libraries(3), [(); 4].map(|()| noticeboards(3)));
        let libraries = &libraries;
        join(boards.iter().enumerate().flat_map(|(team, boards)| {
            boards.iter().map(move |slots| async move {
                let library = libraries[(slots.rank + team) % 3].clone();
                let mut communicator = Communicator::create(library, slots).await.unwrap();
                for operation in OPERATIONS {
                    let case = case(operation, 3, 3000 + team);
                    let posed = case.pose(slots.rank);
                    communicator.run(&posed.lowered(), 4 * case.count, &[]).await.unwrap();
                    case.verify(slots.rank, &posed);
                }
            })
        }));
    });
}

#[test]
fn groups_come_and_go_without_using_up_descriptors() {
    quietly(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        // Each rank is dropped while the others are not being polled.
        let cycle = || run_case(&mut form(&libraries(3)), &case("all_to_all", 3, 5000));
        drop(open());
        let unconnected = descriptors();
        drop(open());
        assert_eq!(descriptors(), unconnected);
        (0..3).for_each(|_| cycle());
        let before = descriptors();
        (0..100).for_each(|_| cycle());
        // UCX closes one of two connections that were opened at once, in its own time.
        assert!(descriptors() <= before);
    });
}
