//! Picks the algorithm between hosts that a model of latency and bandwidth finds cheapest.
//!
//! A step costs one latency and the time of its bytes. Costs are in bytes, so only the product of
//! latency and bandwidth enters. Nothing is measured at run time, since all ranks must pick alike.

use super::{KIB, LINE, MIB, has_wide_sums};
use crate::call::lower::{Kind, Shape};

/// The bytes that a link could have carried during one step's latency: 25 µs at 4 GB/s over TCP,
/// or 4 µs at 25 GB/s over RDMA. `make bench-model` checks the costs that follow from it.
pub(crate) const LATENCY: usize = 100_000;

/// How many times faster than the network a local copy is.
const COPY_SPEED: usize = 4;

/// An algorithm with memory of its own goes through longer data in chunks of this size. Each chunk
/// pays all latencies again.
pub(crate) const CHUNK: usize = 16 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Internode {
    Pair,
    /// Goes through the pattern of steps this many times.
    Broadcast {
        passes: usize,
    },
    RecursiveDoubling,
    OneShot,
    TwoShot(ReduceScatter, AllGather),
    ReduceScatterGather(ReduceScatter, AllToAll),
    ReduceScatter(ReduceScatter),
    AllGather(AllGather),
    AllToAll(AllToAll),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReduceScatter {
    RecursiveHalving,
    Ring,
    /// The terms go to their ranks unreduced.
    Direct(AllToAll),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AllGather {
    RecursiveDoubling,
    Ring,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AllToAll {
    /// Pairwise after all, if the agreement finds a part of more than `limit` bytes.
    Bruck {
        limit: usize,
    },
    Pairwise,
}

/// The algorithm for a step that moves data. With `in_rank_order`, no partial sums may travel.
#[inline]
pub(crate) fn internode(shape: Shape, in_rank_order: bool) -> Internode {
    if shape.size == 2 { Internode::Pair } else { Model::new(shape, in_rank_order).cheapest() }
}

/// The steps in which every rank can hear from all.
pub(crate) fn log_steps(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}

/// The bytes that one chunk takes of each of `size` parts. The chunks are about equal.
pub(crate) fn chunk_len(size: usize, longest: usize, total: usize) -> usize {
    let count = if total <= CHUNK { 1 } else { (longest * size).div_ceil(CHUNK) };
    longest.div_ceil(count).next_multiple_of(LINE).max(LINE)
}

/// The longest part of an all-to-all that is worth a detour, which multiplies its bytes by half the
/// steps, and saves its own message. One rank of each host holds the parts of `ranks_each`.
pub(crate) fn short_part(hosts: usize, ranks_each: usize) -> usize {
    let worthwhile = LATENCY / (4 * log_steps(hosts).max(1) * ranks_each);
    worthwhile.min(4096 * KIB / (hosts * ranks_each * ranks_each))
}

struct Model {
    shape: Shape,
    in_rank_order: bool,
    /// The latency of one pass through the pattern of steps, and so of an agreement on its own.
    pass: usize,
    /// The longest part, or slice of an all-reduce.
    part: usize,
}

impl Model {
    fn new(shape: Shape, in_rank_order: bool) -> Self {
        let Shape { size, parts, longest, .. } = shape;
        let part = if parts == 1 { longest.div_ceil(size) } else { longest };
        Self { shape, in_rank_order, pass: log_steps(size) * LATENCY, part }
    }

    fn cheapest(&self) -> Internode {
        match self.shape.kind {
            Kind::Broadcast => Internode::Broadcast { passes: self.broadcast_passes() },
            Kind::AllGather => Internode::AllGather(self.all_gather(self.pass).1),
            Kind::ReduceScatter => Internode::ReduceScatter(self.reduce_scatter().1),
            Kind::AllReduce | Kind::Reduce => {
                let ((first, scatter), (second, gather)) =
                    (self.reduce_scatter(), self.all_gather(0));
                let sliced = match self.shape.kind {
                    Kind::Reduce => Internode::ReduceScatterGather(scatter, self.all_to_all()),
                    _ => Internode::TwoShot(scatter, gather),
                };
                cheaper(self.whole_all_reduce(), (first + second, sliced)).1
            }
            _ => Internode::AllToAll(self.all_to_all()),
        }
    }

    /// One more pass takes more steps, but with shorter blocks, so the pipeline fills sooner.
    fn broadcast_passes(&self) -> usize {
        let steps = log_steps(self.shape.size);
        let cost = |passes: usize| {
            passes * (self.pass + steps * self.shape.total.div_ceil((passes - 1) * steps + 1))
        };
        (1..).find(|&passes| cost(passes) <= cost(passes + 1)).unwrap_or(1)
    }

    /// An all-reduce in one pass, whose steps send whole buffers.
    fn whole_all_reduce(&self) -> (usize, Internode) {
        let (Shape { size, total, op, dtype, .. }, steps) =
            (self.shape, log_steps(self.shape.size));
        let sums = if size.is_power_of_two() { steps } else { steps * (steps + 1) / 2 };
        let sums = if has_wide_sums(op, dtype) { 2 * sums - 1 } else { sums };
        let (buffers, algorithm) = match self.in_rank_order {
            true => (size - 1, Internode::OneShot),
            false => (sums.min(size - 1), Internode::RecursiveDoubling),
        };
        (self.pass + buffers * total + buffers * total / COPY_SPEED, algorithm)
    }

    fn reduce_scatter(&self) -> (usize, ReduceScatter) {
        let Shape { size, total, op, dtype, .. } = self.shape;
        let pairwise =
            (self.pass + self.linear(self.chunks()), ReduceScatter::Direct(AllToAll::Pairwise));
        let halving = |bytes| {
            let copies = total / 2 / COPY_SPEED;
            (self.chunks() * self.pass + bytes + copies, ReduceScatter::RecursiveHalving)
        };
        if self.in_rank_order {
            match self.all_to_all() {
                AllToAll::Pairwise => pairwise,
                bruck => (self.pass + log_steps(size) * total / 2, ReduceScatter::Direct(bruck)),
            }
        } else if has_wide_sums(op, dtype) {
            cheaper(halving(self.logarithmic_bytes() * 3 / 2), pairwise)
        } else {
            let ring = self.pass + self.linear(self.part.div_ceil(CHUNK).max(1));
            cheaper(halving(self.logarithmic_bytes()), (ring, ReduceScatter::Ring))
        }
    }

    /// `agreement` is what it costs to compare the signatures before a ring.
    fn all_gather(&self, agreement: usize) -> (usize, AllGather) {
        let doubling =
            self.chunks() * self.pass + self.logarithmic_bytes() + self.shape.total / COPY_SPEED;
        cheaper(
            (agreement + self.linear(1), AllGather::Ring),
            (doubling, AllGather::RecursiveDoubling),
        )
    }

    /// The parts of an all-to-all count as empty here, since only the agreement tells their lengths.
    fn all_to_all(&self) -> AllToAll {
        let limit = short_part(self.shape.size, 1);
        if self.part <= limit { AllToAll::Bruck { limit } } else { AllToAll::Pairwise }
    }

    fn chunks(&self) -> usize {
        self.part.div_ceil(chunk_len(self.shape.size, self.part, self.shape.total)).max(1)
    }

    /// A step for each other rank, in each of `chunks`.
    fn linear(&self, chunks: usize) -> usize {
        (self.shape.size - 1) * (chunks * LATENCY + self.part)
    }

    /// Every other rank's part. Uneven ones may be less, as no step sends more than all of them.
    fn logarithmic_bytes(&self) -> usize {
        ((self.shape.size - 1) * self.part).min(log_steps(self.shape.size) * self.shape.total)
    }
}

/// Of two costs with their algorithms, the first unless the second is less.
fn cheaper<A>(first: (usize, A), second: (usize, A)) -> (usize, A) {
    if second.0 < first.0 { second } else { first }
}
