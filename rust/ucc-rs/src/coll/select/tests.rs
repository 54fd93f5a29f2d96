//! Both sides of every threshold, as docs/algorithms.md gives them, and what holds for any step.

use proptest::prelude::*;

use super::*;
use crate::testing::{Case, seeded};
use crate::transport::shm::team::HostConfig;

/// A float32 step whose parts all have `bytes` bytes. A reduction is a sum.
fn shape(kind: Kind, size: usize, bytes: usize) -> Shape {
    let is_reduction = matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter);
    let (op, parts) =
        (is_reduction.then_some(ReduceOp::Sum), if kind.has_parts() { size } else { 1 });
    let (dtype, is_uneven) = (DType::F32, kind == Kind::AllToAll);
    Shape { kind, size, op, dtype, parts, longest: bytes, total: bytes * parts, is_uneven }
}

/// `labels` are each rank's host.
fn cluster(labels: &[usize]) -> ClusterConfig {
    let hosts = Arc::new(HostMap::new(labels.iter().copied()));
    ClusterConfig { hosts, is_deterministic: false, has_libucc: false, chunk_bytes: None }
}

fn on_cluster(shape: Shape, config: &ClusterConfig) -> (Hier, bool) {
    match select(shape, HostConfig::for_tests(false), Some(config)).cpu {
        Cpu::Cluster { algorithm, uses_libucc } => (algorithm, uses_libucc),
        other => panic!("{other:?}"),
    }
}

#[test]
fn on_one_host() {
    use Intranode::*;
    const NEVER: usize = usize::MAX;
    for (kind, size, bytes, is_oversubscribed, algorithm, export_from) in [
        (Kind::Refusal, 4, 0, false, Barrier, 4 * KIB),
        (Kind::Barrier, 4, 0, false, Barrier, 4 * KIB),
        (Kind::AllReduce, 1, 16 * MIB, false, OneShot, NEVER),
        (Kind::AllReduce, 2, 64 * KIB - 4, false, OneShot, 4 * KIB),
        (Kind::AllReduce, 2, 64 * KIB, false, TwoShot, 4 * KIB),
        (Kind::AllReduce, 4, 4 * KIB - 4, false, OneShot, 4 * KIB),
        (Kind::AllReduce, 4, 4 * KIB, false, TwoShot, 4 * KIB),
        (Kind::AllReduce, 4, 64 * KIB - 4, true, OneShot, 64 * KIB),
        (Kind::AllReduce, 4, 64 * KIB, true, TwoShot, 64 * KIB),
        (Kind::Reduce, 2, 16 * MIB, false, ReduceScatter, NEVER),
        (Kind::Reduce, 3, 8 * KIB - 4, false, OneShot, NEVER),
        (Kind::Reduce, 3, 8 * KIB, false, TwoShot, NEVER),
        (Kind::Broadcast, 4, 8, false, Broadcast { chunk_bytes: 64 * KIB }, 4 * KIB),
        (Kind::Broadcast, 4, MIB, false, Broadcast { chunk_bytes: 256 * KIB }, 4 * KIB),
        (Kind::Broadcast, 4, MIB, true, Broadcast { chunk_bytes: MIB }, 64 * KIB),
        (Kind::AllGather, 4, MIB, false, AllGather, 4 * KIB),
        (Kind::Gather, 4, MIB, false, AllGather, 4 * KIB),
        (Kind::ReduceScatter, 4, MIB, false, ReduceScatter, 4 * KIB),
        (Kind::Scatter, 4, MIB, false, AllToAll, 4 * KIB),
        (Kind::AllToAll, 4, 0, false, AllToAll, 4 * KIB),
    ] {
        let selected =
            select(shape(kind, size, bytes), HostConfig::for_tests(is_oversubscribed), None).cpu;
        assert_eq!(selected, Cpu::OneHost { algorithm, export_from }, "{kind:?} {size} {bytes}");
    }
}

#[test]
fn between_hosts() {
    use Internode::*;
    use cost::{AllGather as Ag, AllToAll as A2a, ReduceScatter as Rs};
    let (halving, direct) = (Rs::RecursiveHalving, Rs::Direct(A2a::Pairwise));
    let (doubling, bruck) = (Ag::RecursiveDoubling, A2a::Bruck { limit: 6250 });
    // On 16 hosts: for float32, for 16-bit floats, and in rank order.
    for (kind, bytes, expected) in [
        (Kind::Broadcast, 128 * KIB, [Broadcast { passes: 1 }; 3]),
        (Kind::Broadcast, 256 * KIB, [Broadcast { passes: 2 }; 3]),
        (Kind::Broadcast, 64 * MIB, [Broadcast { passes: 12 }; 3]),
        (Kind::AllReduce, 16 * KIB, [RecursiveDoubling, RecursiveDoubling, OneShot]),
        (
            Kind::AllReduce,
            64 * KIB,
            [RecursiveDoubling, RecursiveDoubling, TwoShot(Rs::Direct(bruck), doubling)],
        ),
        (Kind::AllReduce, 256 * KIB, [halving, halving, direct].map(|s| TwoShot(s, doubling))),
        (Kind::AllReduce, 8 * MIB, [halving, direct, direct].map(|s| TwoShot(s, Ag::Ring))),
        (Kind::AllReduce, 16 * MIB, [Rs::Ring, direct, direct].map(|s| TwoShot(s, Ag::Ring))),
        (Kind::Reduce, 16 * KIB, [RecursiveDoubling, RecursiveDoubling, OneShot]),
        (
            Kind::Reduce,
            MIB,
            [halving, halving, direct].map(|s| ReduceScatterGather(s, A2a::Pairwise)),
        ),
        (Kind::ReduceScatter, 8, [halving, halving, Rs::Direct(bruck)].map(ReduceScatter)),
        (Kind::ReduceScatter, MIB, [Rs::Ring, direct, direct].map(ReduceScatter)),
        (Kind::AllGather, 256 * KIB, [AllGather(doubling); 3]),
        (Kind::AllGather, 512 * KIB, [AllGather(Ag::Ring); 3]),
        (Kind::Gather, 6250, [AllToAll(bruck); 3]),
        (Kind::Scatter, 6252, [AllToAll(A2a::Pairwise); 3]),
        (Kind::AllToAll, 0, [AllToAll(bruck); 3]),
    ] {
        let (shape, config) = (shape(kind, 16, bytes), cluster(&[0, 1]));
        assert_eq!(internode(shape, &config), expected[0], "{shape:?}");
        assert_eq!(internode(Shape { size: 2, ..shape }, &config), Pair);
        for dtype in [DType::F16, DType::BF16, DType::Complex32] {
            assert_eq!(internode(Shape { dtype, ..shape }, &config), expected[1], "{shape:?}");
            let greatest = Shape { dtype, op: shape.op.and(Some(ReduceOp::Max)), ..shape };
            assert_eq!(internode(greatest, &config), expected[0], "{shape:?}");
        }
        let config = ClusterConfig { is_deterministic: true, ..config };
        assert_eq!(internode(shape, &config), expected[2], "{shape:?}");
    }
}

#[test]
fn on_several_hosts() {
    let leader_based = |count, bytes, scratch, agrees_first| Hier::LeaderBased {
        chunks: Chunks { count, bytes, scratch },
        agrees_first,
    };
    let striped = |count, bytes, scratch, agrees_first| Hier::Striped {
        chunks: Chunks { count, bytes, scratch },
        agrees_first,
    };
    let (alike, unlike, one_each) = (&[0, 0, 1, 1], &[0, 0, 0, 1], &[0, 1, 2, 3]);
    for (kind, bytes, labels, expected) in [
        (Kind::Refusal, 0, alike, Hier::Barrier),
        (Kind::Barrier, 0, one_each, Hier::Barrier),
        (Kind::AllReduce, 64 * MIB, one_each, Hier::Flat),
        (Kind::AllToAll, 0, one_each, Hier::Flat),
        (Kind::AllToAll, 0, unlike, Hier::AllToAll { gathers_to: 8333 }),
        (Kind::AllReduce, 0, alike, leader_based(1, 64, 64, false)),
        (Kind::AllReduce, 512 * KIB, alike, leader_based(1, 512 * KIB, 512 * KIB, false)),
        (Kind::AllReduce, 512 * KIB + 4, alike, striped(1, 256 * KIB + 64, 256 * KIB + 64, false)),
        (Kind::AllReduce, 8 * MIB, alike, striped(8, 512 * KIB, 0, true)),
        (Kind::AllReduce, 64 * MIB, alike, striped(8, 4 * MIB, 0, true)),
        (Kind::AllReduce, 1024 * MIB, alike, striped(32, 16 * MIB, 0, true)),
        (Kind::AllReduce, 4 * MIB, unlike, leader_based(8, 512 * KIB, 512 * KIB, false)),
        (Kind::AllReduce, 8 * MIB, unlike, leader_based(8, MIB, MIB, true)),
        (Kind::AllGather, 128 * KIB, alike, leader_based(1, 128 * KIB, 512 * KIB, false)),
        (Kind::AllGather, MIB, alike, striped(4, 256 * KIB, 0, false)),
        (Kind::AllGather, MIB, unlike, leader_based(8, 128 * KIB, 512 * KIB, false)),
        (Kind::ReduceScatter, MIB, alike, striped(4, 256 * KIB, 512 * KIB, false)),
        (Kind::ReduceScatter, 2 * MIB, alike, striped(8, 256 * KIB, 512 * KIB, true)),
    ] {
        let selected = on_cluster(shape(kind, 4, bytes), &cluster(labels));
        assert_eq!(selected, (expected, false), "{kind:?} of {bytes} on {labels:?}");
    }
}

#[test]
fn sums_in_rank_order_skip_the_leaders_and_libucc() {
    let config = ClusterConfig { has_libucc: true, ..cluster(&[0, 0, 1, 1]) };
    let sum = shape(Kind::AllReduce, 4, KIB);
    assert_ne!(on_cluster(sum, &config).0, Hier::Flat);
    let config = ClusterConfig { is_deterministic: true, ..config };
    assert_eq!(on_cluster(sum, &config), (Hier::Flat, false));
    assert_ne!(on_cluster(shape(Kind::AllGather, 4, KIB), &config).0, Hier::Flat);
}

#[test]
fn libucc_gets_only_what_it_does_right() {
    let (alike, unlike, sum) = (&[0, 0, 1, 1], &[0, 0, 0, 1], shape(Kind::AllReduce, 4, 8 * MIB));
    for (shape, labels, expected) in [
        (sum, alike, true),
        (Shape { op: Some(ReduceOp::Avg), ..sum }, alike, true),
        (Shape { op: Some(ReduceOp::Max), ..sum }, alike, false),
        (Shape { op: Some(ReduceOp::Max), dtype: DType::I32, ..sum }, alike, true),
        (Shape { dtype: DType::BF16, ..sum }, alike, false),
        (shape(Kind::Barrier, 4, 0), alike, true),
        (shape(Kind::Refusal, 4, 0), alike, false),
        (shape(Kind::AllGather, 4, 8), unlike, true),
        (shape(Kind::Gather, 4, 8), alike, true),
        (shape(Kind::Gather, 4, 8), unlike, false),
        (shape(Kind::Scatter, 4, 8), unlike, false),
    ] {
        let config = ClusterConfig { has_libucc: true, ..cluster(labels) };
        let (algorithm, uses_libucc) = on_cluster(shape, &config);
        assert_eq!(uses_libucc, expected, "{shape:?} on {labels:?}");
        assert_eq!(matches!(algorithm, Hier::Striped { .. }), shape.op.is_some());
    }
}

#[test]
fn on_devices() {
    let two_hosts = cluster(&[0, 0, 1, 1]);
    // The last three: whether it is announced between hosts, two-shot, and the bytes of a chunk.
    for (kind, size, bytes, is_announced, is_two_shot, chunk_bytes) in [
        (Kind::AllReduce, 2, 64 * MIB, true, false, 4 * MIB),
        (Kind::AllReduce, 4, 256 * KIB, false, false, 4 * MIB),
        (Kind::AllReduce, 4, 256 * KIB + 4, false, true, 4 * MIB),
        (Kind::Reduce, 4, 4 * MIB, false, false, 4 * MIB),
        (Kind::Reduce, 4, 4 * MIB + 4, true, false, 4 * MIB),
        (Kind::Scatter, 4, MIB, false, false, MIB),
        (Kind::Scatter, 4, MIB + 4, true, false, MIB),
        (Kind::AllToAll, 4, 0, true, false, MIB),
        (Kind::AllGather, 2048, 8, false, false, 4 * KIB),
    ] {
        let device = |cluster| {
            select(shape(kind, size, bytes), HostConfig::for_tests(false), cluster).device
        };
        let (near, far) = (device(None), device(Some(&two_hosts)));
        let selected = (far.is_announced, far.is_two_shot, far.chunk_bytes);
        assert_eq!(selected, (is_announced, is_two_shot, chunk_bytes), "{kind:?} {size} {bytes}");
        assert_eq!(near, Device { is_announced: true, ..far });
    }
    for (dtype, op, expected) in [
        (DType::U32, ReduceOp::Sum, true),
        (DType::U32, ReduceOp::Max, false),
        (DType::U16, ReduceOp::Min, false),
        (DType::U64, ReduceOp::Avg, false),
        (DType::U8, ReduceOp::Max, true),
    ] {
        let shape = Shape { dtype, op: Some(op), ..shape(Kind::AllReduce, 2, 8) };
        assert_eq!(
            select(shape, HostConfig::for_tests(false), None).device.has_arithmetic,
            expected,
            "{op} of {dtype}"
        );
    }
}

/// A call, and a cluster of as many ranks.
fn case_and_labels() -> impl Strategy<Value = (Case, Vec<usize>)> {
    (2..9usize).prop_flat_map(|n| (Case::any(n, 20_000), prop::collection::vec(0..4usize, n)))
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn all_ranks_select_alike(
        (case, labels) in case_and_labels(),
        chunk_bytes in prop::option::of(1..100_000usize),
        [is_deterministic, has_libucc, is_oversubscribed]: [bool; 3],
    ) {
        let config = ClusterConfig { is_deterministic, has_libucc, chunk_bytes, ..cluster(&labels) };
        let on_rank = |rank| {
            let shape = case.pose(rank).lowered().shape();
            let on = |cluster| select(shape, HostConfig::for_tests(is_oversubscribed), cluster);
            (on(None), on(Some(&config)), internode(shape, &config))
        };
        let first = on_rank(0);
        for rank in 1..case.size {
 prop_assert_eq!(on_rank(rank), first);
 }
    }

    #[test]
    fn chunks_cover_the_step_in_whole_lines_and_none_is_left_empty(
        (case, labels) in case_and_labels(),
        chunk_bytes in prop::option::of(1..100_000usize),
    ) {
        let config = ClusterConfig { chunk_bytes, ..cluster(&labels) };
        let shape = case.pose(0).lowered().shape();
        let (chunks, stripes, parts) = match on_cluster(shape, &config).0 {
            Hier::LeaderBased { chunks, .. } => (chunks, 1, shape.parts),
            Hier::Striped { chunks, agrees_first } => match shape.kind {
                Kind::AllReduce => (chunks, config.hosts.most_ranks, usize::from(!agrees_first)),
                Kind::AllGather => (chunks, 1, 0),
                _ => (chunks, 1, config.hosts.count()),
            },
            _ => return Ok(()),
        };
        let each = chunks.bytes * stripes;
        prop_assert_eq!(chunks.bytes % 64, 0);
        prop_assert!(chunks.count * each >= shape.longest);
        prop_assert!((chunks.count - 1) * each < shape.longest.max(1));
        prop_assert!(chunks.scratch >= parts * chunks.bytes.min(shape.longest));
    }
}
