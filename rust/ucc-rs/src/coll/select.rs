//! Picks the algorithm. Every threshold between two algorithms stands in this file, or follows
//! from the model in [`cost`].
//!
//! [`select`] is a pure function of values that all ranks share, so all pick the same. Each phase
//! of a hierarchical algorithm is a step on one level, and takes that level's branch of it:
//! [`intranode`] or [`internode`].

pub(crate) mod cost;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

use self::cost::{AllToAll, CHUNK, Internode, LATENCY, log_steps, short_part};
use super::libucc::reduction::Reduction;
use crate::base::dtype::DType;
use crate::base::host_map::HostMap;
use crate::call::lower::{Kind, Shape};
use crate::memory::shared_heap;
use crate::reduce::op::ReduceOp;
use crate::transport::shm::team::HostConfig;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Slices and chunks are whole cache lines, which also keeps every element whole.
pub(super) const LINE: usize = 64;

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
pub(crate) enum Intranode {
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
    /// Shared memory for the parts that stay on their host. The others go through the leaders if
    /// none has more than `gathers_to` bytes, and else straight to their ranks.
    AllToAll {
        gathers_to: usize,
    },
    /// Every rank takes one stripe of a long step across the network.
    Striped {
        chunks: Chunks,
        agrees_first: bool,
    },
    LeaderBased {
        chunks: Chunks,
        agrees_first: bool,
    },
}

impl Hier {
    /// Whether hosts of several ranks agree before any data moves. Otherwise the signatures travel
    /// with the first chunk.
    pub(super) fn agrees_first(self) -> bool {
        match self {
            Self::Barrier | Self::Flat => true,
            Self::AllToAll { .. } => false,
            Self::Striped { agrees_first, .. } | Self::LeaderBased { agrees_first, .. } => {
                agrees_first
            }
        }
    }
}

/// How a pipeline cuts a step: `count` times `bytes` of each part, in `scratch` bytes each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chunks {
    pub(super) count: usize,
    pub(super) bytes: usize,
    pub(super) scratch: usize,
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
    /// When staged: the bytes of each part in a pinned slot.
    pub(super) chunk_bytes: usize,
}

/// Larger slots take more pinned memory and fill the pipeline later. Smaller ones add steps.
#[inline]
pub(super) fn staging_slot_bytes(size: usize) -> usize {
    (4 * MIB).max(size * 4 * KIB)
}

/// Picks the algorithms for a step. `cluster` is `None` if the team uses shared memory alone.
// Inlined, so that a caller computes only the route that it asks about.
#[inline(always)]
pub(super) fn select(shape: Shape, host: HostConfig, cluster: Option<&ClusterConfig>) -> Selection {
    let Shape { kind, size, op, dtype, parts, longest, is_uneven, .. } = shape;
    let chunk_bytes = staging_slot_bytes(size) / parts.max(1) / LINE * LINE;
    // The ranks of a host read each other's parts by their own counts, so uneven ones must have
    // matched first. And all ranks must know before a long step whether it will be staged in chunks.
    let agrees_first = is_uneven || longest > chunk_bytes;
    let device = Device {
        is_announced: cluster.is_none() || agrees_first,
        has_arithmetic: op.is_none_or(|op| op.is_on_devices(dtype)),
        is_two_shot: kind == Kind::AllReduce && size > 2 && longest > 256 * KIB,
        chunk_bytes,
    };
    let export_from = match kind {
        _ if size == 1 => usize::MAX,
        Kind::Reduce => usize::MAX,
        // Zero-copy takes a second round, which on oversubscribed cores costs as much as a long copy.
        _ if host.is_oversubscribed => 64 * KIB,
        _ => shared_heap::SMALLEST,
    };
    let cpu = match cluster {
        None => Cpu::OneHost { algorithm: intranode(shape, host), export_from },
        Some(cluster) => hier(shape, cluster, agrees_first),
    };
    Selection { cpu, device }
}

#[inline(always)]
pub(super) fn intranode(Shape { kind, size, longest, .. }: Shape, host: HostConfig) -> Intranode {
    let is_oversubscribed = host.is_oversubscribed;
    // Two-shot costs one round more, and saves each rank `size - 2` reads of the buffer. Two ranks
    // save only half of the arithmetic. The limits here are where `make bench` breaks even.
    let is_two_shot = match size {
        ..=2 => size == 2 && longest >= host.level2 / 16,
        _ => {
            longest.saturating_mul(size - 2) >= if is_oversubscribed { 128 * KIB } else { 8 * KIB }
        }
    };
    match kind {
        Kind::Refusal | Kind::Barrier => Intranode::Barrier,
        // In several chunks, writing overlaps reading, unless the ranks take turns on the cores.
        Kind::Broadcast => Intranode::Broadcast {
            chunk_bytes: longest.div_ceil(if is_oversubscribed { 1 } else { 4 }).max(host.chunk()),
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
    let (Shape { kind, op, dtype, .. }, hosts) = (shape, &cluster.hosts);
    let in_rank_order = needs_rank_order(shape, cluster);
    let uses_libucc = match kind {
        _ if !cluster.has_libucc || in_rank_order => false,
        Kind::Refusal => false,
        // libucc gathers and scatters only equal parts, and a leader's part is its whole host's.
        Kind::Gather | Kind::Scatter => hosts.are_alike(),
        _ => op.is_none_or(|op| Reduction::of(op, dtype).is_some()),
    };
    let algorithm = match kind {
        Kind::Refusal | Kind::Barrier => Hier::Barrier,
        _ if in_rank_order || hosts.is_one_rank_each() => Hier::Flat,
        Kind::AllToAll if uses_libucc => Hier::AllToAll { gathers_to: 0 },
        Kind::AllToAll => {
            Hier::AllToAll { gathers_to: short_part(hosts.count(), hosts.most_ranks) }
        }
        _ if is_worth_striping(shape, cluster) => {
            let stripes = hosts.most_ranks;
            let chunks = match kind {
                Kind::AllReduce => chunks(shape.longest.div_ceil(stripes), 1, cluster),
                _ => chunks(shape.longest, hosts.count(), cluster),
            };
            // Stripes cross from output to output where they can, which spares two copies. An
            // all-reduce's output is its input, and must stay as it is until the ranks have agreed.
            // libucc is never shown the caller's memory.
            let is_in_output =
                kind == Kind::AllGather || kind == Kind::AllReduce && agrees_first && !uses_libucc;
            let scratch = if is_in_output { 0 } else { chunks.scratch };
            Hier::Striped { chunks: Chunks { scratch, ..chunks }, agrees_first }
        }
        _ => {
            Hier::LeaderBased { chunks: chunks(shape.longest, shape.parts, cluster), agrees_first }
        }
    };
    Cpu::Cluster { algorithm, uses_libucc }
}

/// Stripes multiply the messages, which pays once bytes take several times as long as latencies.
/// The parts of each host take a round of their own, so those must not be tiny either.
fn is_worth_striping(shape: Shape, cluster: &ClusterConfig) -> bool {
    let (least_total, least_part) = match cluster.chunk_bytes {
        Some(bytes) => (bytes, 0),
        None => (log_steps(cluster.hosts.count()) * 512 * KIB, 4 * KIB),
    };
    matches!(shape.kind, Kind::AllReduce | Kind::AllGather | Kind::ReduceScatter)
        && cluster.hosts.are_alike()
        && !shape.is_uneven
        && shape.total > least_total
        && shape.longest >= least_part
}

/// About equal chunks of `parts` parts of `len` bytes, which one rank takes across the network.
fn chunks(len: usize, parts: usize, cluster: &ClusterConfig) -> Chunks {
    // Small chunks overlap better and stay in cache, but each pays the latencies of all its steps.
    // So they grow with the hosts, and on a long link it helps that there are only a few.
    let hosts = cluster.hosts.count();
    let worthwhile = (hosts * 256 * KIB).max(log_steps(hosts).saturating_sub(1) * 16 * LATENCY);
    let chunk = cluster.chunk_bytes.unwrap_or(worthwhile.max(len * parts / 8).min(CHUNK));
    let most = (chunk / parts / LINE * LINE).max(LINE);
    let bytes = len.div_ceil(len.div_ceil(most).max(1)).next_multiple_of(LINE).max(LINE);
    Chunks { count: len.div_ceil(bytes).max(1), bytes, scratch: bytes * parts }
}

/// The algorithm between hosts for a step that moves data.
#[inline]
pub(super) fn internode(shape: Shape, cluster: &ClusterConfig) -> Internode {
    if shape.kind == Kind::AllToAll && !cluster.hosts.is_one_rank_each() {
        // Short parts have gone through the leaders.
        return Internode::AllToAll(AllToAll::Pairwise);
    }
    cost::internode(shape, needs_rank_order(shape, cluster))
}

/// Whether partial results must be float32, because they would otherwise each be rounded.
pub(super) fn has_wide_sums(op: Option<ReduceOp>, dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::Complex32)
        && !matches!(op, None | Some(ReduceOp::Min | ReduceOp::Max))
}

/// Whether the terms of all ranks must meet in one place, without a sum for each host.
fn needs_rank_order(shape: Shape, cluster: &ClusterConfig) -> bool {
    shape.op.is_some() && cluster.is_deterministic
}
