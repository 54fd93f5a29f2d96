//! Cuts a step into chunks of bounded size, each of which is one libucc collective.
//!
//! A chunk takes the same window of every buffer, so an output may be its own input.

use std::slice::from_ref as one;

use ucc_sys::ucc::*;

use crate::call::Collective;
use crate::memory::buffer::Buffer;

/// The bytes on either side of a chunk. More would hide more latency, and cost memory and cache.
const CHUNK: usize = 4 << 20;

/// A window is a multiple of this, and so of every element's size.
const GRAIN: usize = 4096;

/// What every chunk of a step has in common.
pub(super) struct Chunks<'a> {
    pub(super) kind: ucc_coll_type_t,
    /// What this rank sends. An all-to-all with one input sends it to everyone.
    pub(super) inputs: &'a [Buffer<'a>],
    /// What this rank receives.
    pub(super) outputs: &'a [Buffer<'a>],
    /// The longest buffer on any rank.
    pub(super) longest: usize,
    /// The most buffers on either side of any rank.
    pub(super) parts: usize,
}

impl<'a> Chunks<'a> {
    /// `None` for a barrier, which has no data.
    pub(super) fn of(
        collective: &'a Collective<'_>,
        rank: usize,
        size: usize,
        longest_pair: usize,
    ) -> Option<Self> {
        let is_root = collective.root() == Some(rank);
        let only_if = |is_used, buffers: &'a [Buffer<'a>]| if is_used { buffers } else { &[] };
        let longest = |buffers: &[Buffer]| buffers.iter().map(|b| b.len()).max().unwrap_or(0);
        let is_even = |buffers: &[Buffer]| buffers.iter().all(|b| b.len() == buffers[0].len());
        let (kind, inputs, outputs, longest, parts): (_, &[_], &[_], _, _) = match collective {
            Collective::Barrier => return None,
            Collective::Broadcast { data, .. } => {
                let (sent, received) = (only_if(is_root, one(data)), only_if(!is_root, one(data)));
                (UCC_COLL_TYPE_BCAST, sent, received, data.len(), 1)
            }
            Collective::AllReduce { input, output, .. } => {
                (UCC_COLL_TYPE_ALLREDUCE, one(input), one(output), input.len(), 1)
            }
            Collective::Reduce { input, output, .. } => {
                (UCC_COLL_TYPE_REDUCE, one(input), only_if(is_root, one(output)), input.len(), 1)
            }
            Collective::AllGather { input, outputs } => {
                let kind = match is_even(outputs) {
                    true => UCC_COLL_TYPE_ALLGATHER,
                    // libucc 1.8's all-gather-v crashes in a context that has no topology.
                    false => UCC_COLL_TYPE_ALLTOALLV,
                };
                (kind, one(input), outputs, longest(outputs), size)
            }
            Collective::ReduceScatter { inputs, output, .. } => {
                let kind = match is_even(inputs) {
                    true => UCC_COLL_TYPE_REDUCE_SCATTER,
                    false => UCC_COLL_TYPE_REDUCE_SCATTERV,
                };
                (kind, inputs, one(output), longest(inputs), size)
            }
            Collective::Gather { input, outputs, .. } => {
                (UCC_COLL_TYPE_GATHER, one(input), only_if(is_root, outputs), input.len(), size)
            }
            // libucc's UCX transport has no plain scatter.
            Collective::Scatter { inputs, output, .. } => {
                (UCC_COLL_TYPE_SCATTERV, only_if(is_root, inputs), one(output), output.len(), size)
            }
            // No rank can tell whether the other pairs' parts are even.
            Collective::AllToAll { inputs, outputs } => {
                (UCC_COLL_TYPE_ALLTOALLV, inputs, outputs, longest_pair, size)
            }
        };
        Some(Self { kind, inputs, outputs, longest, parts })
    }

    /// Each chunk's offset and length in every buffer. The same on all ranks.
    pub(super) fn windows(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let len = (CHUNK / self.parts / GRAIN).max(1) * GRAIN;
        (0..self.longest).step_by(len).map(move |offset| (offset, len))
    }

    /// Whether libucc wants the input, and the output, described part by part.
    pub(super) fn is_by_part(&self) -> (bool, bool) {
        match self.kind {
            UCC_COLL_TYPE_ALLTOALLV => (true, true),
            UCC_COLL_TYPE_SCATTERV => (true, false),
            UCC_COLL_TYPE_REDUCE_SCATTERV => (false, true),
            _ => (false, false),
        }
    }
}
