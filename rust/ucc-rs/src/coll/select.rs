//! Picks the algorithm. Every threshold between two algorithms stands in this file.
//!
//! [`select`] is a pure function of values that all ranks share, so all pick the same. Each phase
//! of a hierarchical algorithm is a step on one level, and takes that level's branch of it:
//! [`intranode`] or [`internode`].

#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

use super::libucc::reduction::Reduction;
use crate::base::dtype::DType;
use crate::base::host_map::HostMap;
use crate::call::lower::{Kind, Shape};
use crate::memory::shared_heap;
use crate::reduce::op::ReduceOp;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Slices and chunks are whole cache lines, which also keeps every element whole.
pub(super) const LINE: usize = 64;

/// Between hosts, fewer steps beat fewer bytes up to this many bytes in all.
const SHORT: usize = 64 * KIB;

/// The settings of a team that uses the network.
pub(crate) struct ClusterConfig {
    pub(crate) hosts: Arc<HostMap>,
    pub(crate) is_deterministic: bool,
    pub(crate) has_libucc: bool,
    /// Overrides the size of a pipeline's chunks, so that tests reach many with little data.
    pub(crate) chunk_bytes: Option<usize>,
}

/// The algorithm for each route. Which route a step takes is the agreement's verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Selection {
    pub(super) cpu: Cpu,
    pub(super) device: Device,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cpu {
    /// A rank offers zero-copy if it has at least `export_from` bytes of shared inputs.
    OneHost { algorithm: Intranode, export_from: usize },
    /// With `uses_libucc`, that runs the steps between hosts.
    Cluster { algorithm: Hier, uses_libucc: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Intranode {
    Barrier,
    Broadcast { chunk_bytes: usize },
    OneShot,
    TwoShot,
    AllGather,
    ReduceScatter,
    AllToAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hier {
    /// The agreement alone, and then libucc's barrier if that is in use.
    Barrier,
    /// An [`Internode`] algorithm among all ranks.
    Flat,
    /// Shared memory for the parts that stay on their host, and the network for the others.
    SplitAllToAll,
    /// Every rank takes one stripe of a long all-reduce across the network.
    Striped(Chunks),
    /// Unless the ranks agree first, the signatures travel with the first chunk.
    LeaderBased { chunks: Chunks, agrees_first: bool },
}

/// How a pipeline cuts a step: `count` times `bytes` of each part, in `scratch` bytes each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chunks {
    pub(super) count: usize,
    pub(super) bytes: usize,
    pub(super) scratch: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Internode {
    BinomialTree,
    Chain,
    RecursiveDoubling,
    OneShot,
    TwoShot(ReduceScatter, AllGather),
    ReduceScatterGather(ReduceScatter),
    ReduceScatter(ReduceScatter),
    AllGather(AllGather),
    Pairwise,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReduceScatter {
    Ring,
    Pairwise,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AllGather {
    Ring,
    Bruck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Device {
    /// Whether a rank with a device tells its peers. Otherwise it stages the step as one chunk,
    /// which spares short steps between hosts an agreement of their own.
    pub(super) is_announced: bool,
    /// Whether the device can reduce these elements. If not, the step is staged.
    pub(super) has_arithmetic: bool,
    /// Over device channels: whether each rank sums a slice, and not everything.
    pub(super) is_two_shot: bool,
    /// When staged: the bytes of a pinned slot, and of each part in it.
    pub(super) slot_bytes: usize,
    pub(super) chunk_bytes: usize,
}

/// Picks the algorithms for a step. `cluster` is `None` if the team uses shared memory alone.
// Inlined, so that a caller computes only the route that it asks about.
#[inline(always)]
pub(super) fn select(
    shape: Shape,
    is_oversubscribed: bool,
    cluster: Option<&ClusterConfig>,
) -> Selection {
    let Shape { kind, size, op, dtype, parts, longest, is_uneven, .. } = shape;
    // Larger slots take more pinned memory and fill the pipeline later. Smaller ones add steps.
    let slot_bytes = (4 * MIB).max(size * 4 * KIB);
    let chunk_bytes = slot_bytes / parts / LINE * LINE;
    // The ranks of a host read each other's parts by their own counts, so uneven ones must have
    // matched first. And all ranks must know before a long step whether it will be staged in chunks.
    let agrees_first = is_uneven || longest > chunk_bytes;
    let device = Device {
        is_announced: cluster.is_none() || agrees_first,
        // PyTorch neither compares nor divides unsigned types wider than a byte.
        has_arithmetic: !matches!(dtype, DType::U16 | DType::U32 | DType::U64)
            || !matches!(op, Some(ReduceOp::Min | ReduceOp::Max | ReduceOp::Avg)),
        is_two_shot: kind == Kind::AllReduce && size > 2 && longest > 256 * KIB,
        slot_bytes,
        chunk_bytes,
    };
    let export_from = match kind {
        _ if size == 1 => usize::MAX,
        Kind::Reduce => usize::MAX,
        // Zero-copy takes a second round, which on oversubscribed cores costs as much as a long copy.
        _ if is_oversubscribed => 64 * KIB,
        _ => shared_heap::SMALLEST,
    };
    let cpu = match cluster {
        None => Cpu::OneHost { algorithm: intranode(shape, is_oversubscribed), export_from },
        Some(cluster) => hier(shape, cluster, agrees_first),
    };
    Selection { cpu, device }
}

#[inline]
pub(super) fn intranode(
    Shape { kind, size, longest, .. }: Shape,
    is_oversubscribed: bool,
) -> Intranode {
    // Two-shot costs one round more, and saves each rank `size - 2` reads of the buffer. Two ranks
    // save only half of the arithmetic. The limits here are where `make bench` breaks even.
    let is_two_shot = match size {
        ..=2 => size == 2 && longest >= 256 * KIB,
        _ => {
            longest.saturating_mul(size - 2) >= if is_oversubscribed { 128 * KIB } else { 8 * KIB }
        }
    };
    match kind {
        Kind::Refusal | Kind::Barrier => Intranode::Barrier,
        // In several chunks, writing overlaps reading, unless the ranks take turns on the cores.
        Kind::Broadcast => Intranode::Broadcast {
            chunk_bytes: longest.div_ceil(if is_oversubscribed { 1 } else { 4 }).max(16 * KIB),
        },
        // With one peer there is no work to share, and the root need not publish its input.
        Kind::Reduce if size <= 2 => Intranode::ReduceScatter,
        Kind::AllReduce | Kind::Reduce if is_two_shot => Intranode::TwoShot,
        Kind::AllReduce | Kind::Reduce => Intranode::OneShot,
        Kind::AllGather | Kind::Gather => Intranode::AllGather,
        Kind::ReduceScatter => Intranode::ReduceScatter,
        Kind::Scatter | Kind::AllToAll => Intranode::AllToAll,
    }
}

fn hier(shape: Shape, cluster: &ClusterConfig, agrees_first: bool) -> Cpu {
    let (Shape { kind, size, op, dtype, parts, longest, .. }, hosts) = (shape, &cluster.hosts);
    let in_rank_order = needs_rank_order(shape, cluster);
    let uses_libucc = match kind {
        _ if !cluster.has_libucc || in_rank_order => false,
        Kind::Refusal => false,
        // libucc gathers and scatters only equal parts, and a leader's part is its whole host's.
        Kind::Gather | Kind::Scatter => hosts.are_alike(),
        _ => op.is_none_or(|op| Reduction::of(op, dtype).is_some()),
    };
    // Small chunks overlap better and stay in cache, but each must still give every step of a ring
    // a message that is worth its latency.
    let chunk = cluster.chunk_bytes.unwrap_or((hosts.count() * 256 * KIB).min(16 * MIB));
    let algorithm = match kind {
        Kind::Refusal | Kind::Barrier => Hier::Barrier,
        _ if in_rank_order || hosts.is_one_rank_each() => Hier::Flat,
        Kind::AllToAll => Hier::SplitAllToAll,
        // libucc has no team for the ranks of a stripe.
        Kind::AllReduce if longest > chunk && !uses_libucc && hosts.are_alike() => {
            let stripes = size / hosts.count();
            let bytes = longest.div_ceil(stripes).min(chunk).next_multiple_of(LINE);
            let count = longest.div_ceil(bytes * stripes);
            Hier::Striped(Chunks { count, bytes, scratch: bytes })
        }
        _ => {
            let bytes = (chunk / parts / LINE * LINE).max(LINE);
            let (count, scratch) = (longest.div_ceil(bytes).max(1), longest.min(bytes) * parts);
            Hier::LeaderBased { chunks: Chunks { count, bytes, scratch }, agrees_first }
        }
    };
    Cpu::Cluster { algorithm, uses_libucc }
}

pub(super) fn internode(shape: Shape, cluster: &ClusterConfig) -> Internode {
    let (size, total, is_short) = (shape.size, shape.total, shape.total <= SHORT);
    // A sum in rank order has no partial sums, and those of 16-bit floats would each be rounded.
    let allows_partial_sums = !needs_rank_order(shape, cluster)
        && !matches!(shape.dtype, DType::F16 | DType::BF16 | DType::Complex32);
    let scatter = if allows_partial_sums || size <= 2 {
        ReduceScatter::Ring
    } else {
        ReduceScatter::Pairwise
    };
    let gather = if is_short && size > 3 { AllGather::Bruck } else { AllGather::Ring };
    match shape.kind {
        Kind::Broadcast if is_short => Internode::BinomialTree,
        Kind::Broadcast => Internode::Chain,
        Kind::Reduce if size == 2 => Internode::ReduceScatter(scatter),
        Kind::Reduce if !is_short => Internode::ReduceScatterGather(scatter),
        Kind::AllReduce if size == 2 => Internode::RecursiveDoubling,
        Kind::AllReduce | Kind::Reduce if is_short && allows_partial_sums => {
            Internode::RecursiveDoubling
        }
        Kind::AllReduce | Kind::Reduce if total * size <= SHORT => Internode::OneShot,
        Kind::AllReduce | Kind::Reduce => Internode::TwoShot(scatter, gather),
        Kind::ReduceScatter if is_short && allows_partial_sums && size > 3 => {
            Internode::RecursiveDoubling
        }
        Kind::ReduceScatter => Internode::ReduceScatter(scatter),
        Kind::AllGather => Internode::AllGather(gather),
        Kind::Gather | Kind::Scatter | Kind::AllToAll => Internode::Pairwise,
        Kind::Refusal | Kind::Barrier => Internode::Pairwise,
    }
}

/// The most bytes that a rank may send inline with its signature, to `size - 1` peers between
/// hosts. With one peer none of them is wasted. With more, they also reach ranks that need none.
pub(super) fn inline_limit(size: usize) -> usize {
    // Two ranks also have room for the lengths of two parts.
    if size == 2 { SHORT + 8 } else { 16 * KIB / (size - 1) }
}

/// Whether the terms of all ranks must meet in one place, without a sum for each host.
fn needs_rank_order(Shape { op, dtype, .. }: Shape, cluster: &ClusterConfig) -> bool {
    // A float16 sum may overflow on one host although the average of all hosts does not.
    let may_overflow = op == Some(ReduceOp::Avg) && matches!(dtype, DType::F16 | DType::Complex32);
    op.is_some() && cluster.is_deterministic || may_overflow
}
