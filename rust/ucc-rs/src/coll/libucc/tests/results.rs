//! What healthy ranks get.

use super::*;
use crate::base::dtype::DType;
use crate::call::Collective;
use crate::coll::libucc::reduction::Reduction;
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
    quietly(|| run_every_operation(3, &[1_100_003]));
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
                    communicator.run(&posed.lowered(), 4 * case.count).await.unwrap();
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
