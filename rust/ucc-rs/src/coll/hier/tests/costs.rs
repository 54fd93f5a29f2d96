//! What the selected algorithms cost on the timed simulator, beside the lower bound.

use super::timed::{Call, Simulator};
use crate::base::dtype::DType::{BF16, F16, F32};
use crate::call::lower::Kind::{self, AllGather, AllReduce, Broadcast, ReduceScatter};
use crate::coll::select::cost::LATENCY;
use crate::reduce::op::ReduceOp::{Avg, Sum};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const CALLS: [Call; 7] = [
    Call { kind: AllReduce, dtype: F32, op: Some(Sum) },
    Call { kind: AllReduce, dtype: BF16, op: Some(Sum) },
    Call { kind: AllGather, dtype: F32, op: None },
    Call { kind: ReduceScatter, dtype: F32, op: Some(Sum) },
    Call { kind: ReduceScatter, dtype: BF16, op: Some(Sum) },
    Call { kind: Broadcast, dtype: F32, op: None },
    Call { kind: ReduceScatter, dtype: F16, op: Some(Avg) },
];

/// The fewest steps in which a host can hear from all, and the fewest bytes that some host sends.
fn lower_bound(kind: Kind, hosts: usize, bytes: usize) -> (usize, usize) {
    let steps = (0..).find(|&steps| 1 << steps >= hosts).unwrap();
    match kind {
        Broadcast => (steps, bytes),
        AllReduce => (steps, 2 * bytes * (hosts - 1) / hosts),
        _ => (steps, bytes * (hosts - 1) / hosts),
    }
}

/// The time of a call over that of the bound.
fn ratio(simulator: &mut Simulator, call: Call, bytes: usize) -> f64 {
    let cost = simulator.time(call, bytes);
    let (steps, least) = lower_bound(call.kind, simulator.hosts(), cost.whole);
    let ratio = cost.time as f64 / (steps * LATENCY + least) as f64;
    // Latency and bytes can overlap, but nothing beats either on its own.
    assert!(cost.time >= least.max(steps * LATENCY), "{call:?} of {bytes}: {cost:?}");
    ratio
}

/// Asserts the factor of two for each call of each size, and gives the worst ratio of each call.
fn check(hosts: usize, ranks_each: usize, sizes: &[usize]) -> [f64; CALLS.len()] {
    let mut simulator = Simulator::new(hosts, ranks_each);
    CALLS.map(|call| {
        let ratios = sizes.iter().map(|&bytes| {
            let ratio = ratio(&mut simulator, call, bytes);
            assert!(ratio <= 2.0, "{call:?} of {bytes} bytes on {hosts} x {ranks_each}: {ratio}");
            ratio
        });
        ratios.fold(0.0, f64::max)
    })
}

/// Sizes from 1 KiB to `most`, each `factor` times the last, and those that just need a second chunk
/// or an agreement of their own.
fn sizes(factor: f64, most: usize) -> Vec<usize> {
    let sizes = (0..).map(|nth| (KIB as f64 * factor.powi(nth)) as usize);
    let edges = [4, 64 * KIB + 4, 513 * KIB, 4 * MIB + 64 * KIB, 16 * MIB + 64 * KIB];
    sizes.take_while(|&bytes| bytes <= most).chain(edges).collect()
}

#[test]
fn no_call_takes_more_than_twice_the_lower_bound() {
    for hosts in (2..=10).chain([15, 16, 17, 33]) {
        check(hosts, 1, &sizes(1.7, 512 * MIB));
        check(hosts, 2 + hosts % 3, &sizes(2.3, 128 * MIB));
    }
    check(129, 1, &sizes(4.0, 64 * MIB));
    check(3, 8, &sizes(1.5, 4 * MIB));
    check(65, 8, &[4, 200 * KIB, 5 * MIB]);
    check(1025, 1, &[200 * KIB]);
}

#[test]
fn a_short_call_takes_log_steps_with_its_agreement() {
    for (hosts, ranks_each, log) in [(2, 1, 1), (3, 2, 2), (16, 8, 4), (100, 1, 7), (1000, 1, 10)] {
        let mut simulator = Simulator::new(hosts, ranks_each);
        for call in &CALLS[..6] {
            assert_eq!(simulator.steps(*call, 4 * KIB), log, "{call:?} on {hosts}");
        }
        if hosts == 1000 {
            assert_eq!(simulator.steps(CALLS[0], MIB), 20);
        }
    }
}

#[test]
fn every_rank_of_a_host_sends_its_share_of_a_long_call() {
    let mut simulator = Simulator::new(5, 4);
    for call in [CALLS[0], CALLS[2], CALLS[3]] {
        let cost = simulator.time(call, 20 * MIB);
        let (_, least) = lower_bound(call.kind, 5, 20 * MIB);
        assert!((least..least + KIB).contains(&cost.bytes_of_host), "{call:?}: {cost:?}");
        assert!(cost.bytes_of_rank < least / 4 + KIB, "{call:?}: {cost:?}");
    }
}

/// Prints the tables of docs/algorithms.md, and checks far more cases than the test above.
#[test]
#[ignore = "it takes minutes: make bench-model"]
fn tables() {
    let name = |call: Call| format!("{:?} {}", call.kind, call.dtype);
    for call in &CALLS[..6] {
        println!("{}", name(*call));
        for hosts in [2, 3, 16, 128, 1000, 2048] {
            let mut simulator = Simulator::new(hosts, 1);
            let (steps, least) = lower_bound(call.kind, hosts, MIB);
            let cells = [8 * KIB, MIB, 64 * MIB].map(|bytes| {
                let (steps, cost) = (simulator.steps(*call, bytes), simulator.time(*call, bytes));
                let bound = lower_bound(call.kind, hosts, cost.whole);
                let ratio = cost.time as f64 / (bound.0 * LATENCY + bound.1) as f64;
                format!(
                    "{steps}, {:.2}, **{ratio:.2}**",
                    cost.bytes_of_host as f64 / cost.whole as f64
                )
            });
            println!(
                "| {hosts} | {steps}, {:.2} | {} |",
                least as f64 / MIB as f64,
                cells.join(" | ")
            );
        }
    }
}

#[test]
#[ignore = "it takes minutes: make bench-model"]
fn worst_cases() {
    println!("{:?}", CALLS.map(|call| format!("{:?} {}", call.kind, call.dtype)));
    let row = |hosts: &[usize], ranks_each: usize, sizes: &[usize]| {
        let worst = hosts.iter().map(|&hosts| check(hosts, ranks_each, sizes));
        let worst = worst.reduce(|a, b| std::array::from_fn(|nth| a[nth].max(b[nth]))).unwrap();
        println!("{hosts:?} x {ranks_each}, {} sizes: {worst:.2?}", sizes.len());
    };
    row(&Vec::from_iter(2..=40), 1, &sizes(1.3, 1024 * MIB));
    row(&Vec::from_iter(2..=20), 3, &sizes(1.5, 256 * MIB));
    row(&[2, 3, 5, 9, 16, 33], 8, &sizes(1.5, 256 * MIB));
    row(&[65, 128, 129, 257], 1, &sizes(2.0, 256 * MIB));
    row(&[128, 129], 8, &sizes(4.0, 64 * MIB));
    row(&[1025, 2048], 1, &sizes(4.0, 16 * MIB));
    row(&[1025], 2, &[4, 256 * KIB, 9 * MIB, 17 * MIB]);
}

/// Prints what `benchmarks/cost_model.py` compares with real hosts.
#[test]
#[ignore = "it only prints: make bench-model"]
fn predictions_for_16_hosts() {
    let mut simulator = Simulator::new(16, 1);
    for (call, bytes) in
        CALLS[..6].iter().flat_map(|&call| [KIB, MIB, 8 * MIB].map(|bytes| (call, bytes)))
    {
        let (steps, cost) = (simulator.steps(call, bytes), simulator.time(call, bytes));
        println!(
            "predicted {:?} {} {bytes} {steps} {} {}",
            call.kind, call.dtype, cost.bytes_of_host, cost.time
        );
    }
}
