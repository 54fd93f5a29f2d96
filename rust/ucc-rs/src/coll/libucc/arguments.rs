//! Describes a step to libucc, on memory of our own.

use rustix::io::Errno;
use ucc_sys::ucc::*;

use super::reduction::Reduction;
use super::staging::{Layout, Staging, describe_whole};
use crate::base::error::{Error, Result};
use crate::call::lower::{Kind, Lowered, Shape};
use crate::memory::buffer::Buffer;

/// From this many ranks on, the headers of libucc's logarithmic all-to-all leave no room for data
/// in its buffer, and later overrun it.
const TOO_MANY_FOR_BRUCK: usize = 16_000;

const UCC_COLL_ARGS_FLAG_IN_PLACE: u64 = 1 << 0;

pub(super) struct Arguments(pub(super) ucc_coll_args_t);

// SAFETY: its pointers are into memory of the communicator that it travels with.
unsafe impl Send for Arguments {}

impl Arguments {
    pub(super) fn barrier() -> Self {
        Self(ucc_coll_args_t { coll_type: UCC_COLL_TYPE_BARRIER, ..Default::default() })
    }

    /// For a step that libucc can run where it lies, because all of it is one range of `memory`.
    pub(super) fn in_place(
        step: &Lowered<'_>,
        reduction: Reduction,
        memory: Buffer<'_>,
    ) -> Option<Self> {
        let (parts, own) = match step.kind {
            Kind::AllReduce | Kind::AllGather => (step.outputs, step.input()),
            Kind::ReduceScatter => (step.inputs, step.output()),
            _ => return None,
        };
        let (start, len) = (memory.as_ptr(), own.len());
        let is_nth = |nth: usize, part: &Buffer<'_>| {
            part.as_ptr() == start.wrapping_add(nth * len) && part.len() == len
        };
        let fits = len > 0 && parts.len() * len <= memory.len() && start.cast::<u64>().is_aligned();
        let is_in_place = is_nth(step.rank % parts.len(), &own)
            && parts.iter().enumerate().all(|(nth, part)| is_nth(nth, part));
        let whole = describe_whole(start, parts.len() * len, reduction);
        (fits && is_in_place && !step.shape().is_uneven).then(|| {
            Self(ucc_coll_args_t {
                mask: UCC_COLL_ARGS_FIELD_FLAGS,
                flags: UCC_COLL_ARGS_FLAG_IN_PLACE,
                coll_type: coll_type(step.shape()),
                src: whole,
                dst: whole,
                op: reduction.op,
                ..Default::default()
            })
        })
    }
}

/// A copy of the same window of each of a step's buffers. So an output may be its own input.
#[derive(Default)]
pub(super) struct Chunk {
    input: Staging,
    output: Staging,
    offset: usize,
    len: usize,
}

impl Chunk {
    /// Copies the inputs in. The arguments are valid until this is next called.
    pub(super) fn fill<'a>(
        &mut self,
        step: &Lowered<'a>,
        reduction: Reduction,
        offset: usize,
        len: usize,
    ) -> Result<Arguments> {
        let (&Lowered { inputs, outputs, root, size, .. }, coll_type) =
            (step, coll_type(step.shape()));
        (self.offset, self.len) = (offset, len);
        let window = |buffer: &Buffer<'a>| buffer.window(offset, len);
        // A broadcast has one buffer, which libucc calls its source. An uneven reduce-scatter
        // describes every rank's part as its destination, and writes its own at the start.
        let (sent, received) = match coll_type {
            UCC_COLL_TYPE_BCAST if inputs.is_empty() => (outputs, inputs),
            UCC_COLL_TYPE_REDUCE_SCATTERV => (inputs, inputs),
            _ => (inputs, outputs),
        };
        for (staging, buffers) in [(&mut self.input, sent), (&mut self.output, received)] {
            let lens = buffers.iter().map(|buffer| window(buffer).len());
            let arranged = staging.arrange(lens, reduction);
            arranged.map_err(|_| Error::os("allocate a buffer for libucc", Errno::NOMEM))?;
        }
        self.input.fill(inputs.iter().map(window));
        if coll_type == UCC_COLL_TYPE_ALLTOALLV && inputs.len() == 1 {
            self.input.repeat(size);
        }
        let (sent, received) = match coll_type {
            // From 64 ranks on libucc has a logarithmic all-to-all, but only for 32-bit counts.
            UCC_COLL_TYPE_ALLTOALLV if size < TOO_MANY_FOR_BRUCK => {
                (Layout::Parts32, Layout::Parts32)
            }
            UCC_COLL_TYPE_ALLTOALLV => (Layout::Parts64, Layout::Parts64),
            UCC_COLL_TYPE_SCATTERV => (Layout::Parts64, Layout::Whole),
            UCC_COLL_TYPE_REDUCE_SCATTERV => (Layout::Whole, Layout::Parts64),
            _ => (Layout::Whole, Layout::Whole),
        };
        let width = match sent {
            Layout::Parts32 => 0,
            _ => UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT,
        };
        Ok(Arguments(ucc_coll_args_t {
            mask: UCC_COLL_ARGS_FIELD_FLAGS,
            flags: width | UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER,
            coll_type,
            src: self.input.describe(sent),
            dst: self.output.describe(received),
            op: reduction.op,
            root: root.unwrap_or(0) as u64,
            ..Default::default()
        }))
    }

    /// Copies the results out.
    pub(super) fn drain(&mut self, step: &Lowered<'_>) {
        let result = if step.kind == Kind::Broadcast { &mut self.input } else { &mut self.output };
        result.drain(step.outputs.iter().map(|buffer| buffer.window(self.offset, self.len)));
    }
}

fn coll_type(shape: Shape) -> ucc_coll_type_t {
    match shape.kind {
        Kind::Refusal | Kind::Barrier => UCC_COLL_TYPE_BARRIER,
        Kind::Broadcast => UCC_COLL_TYPE_BCAST,
        Kind::AllReduce => UCC_COLL_TYPE_ALLREDUCE,
        Kind::Reduce => UCC_COLL_TYPE_REDUCE,
        // libucc 1.8's all-gather-v crashes in a context that has no topology.
        Kind::AllGather if shape.is_uneven => UCC_COLL_TYPE_ALLTOALLV,
        Kind::AllGather => UCC_COLL_TYPE_ALLGATHER,
        Kind::ReduceScatter if shape.is_uneven => UCC_COLL_TYPE_REDUCE_SCATTERV,
        Kind::ReduceScatter => UCC_COLL_TYPE_REDUCE_SCATTER,
        Kind::Gather => UCC_COLL_TYPE_GATHER,
        // libucc's UCX transport has no plain scatter.
        Kind::Scatter => UCC_COLL_TYPE_SCATTERV,
        // No rank can tell whether the other pairs' parts are even.
        Kind::AllToAll => UCC_COLL_TYPE_ALLTOALLV,
    }
}
