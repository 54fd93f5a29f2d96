//! Two-shot all-reduce and reduce: a reduce-scatter of slices, then an all-gather or a gather.
//!
//! The steps of both halves. A rank sends `(size - 1) / size` of the buffer in the first half, and
//! in an all-reduce as much again in the second.

use super::subgroup::Subgroup;
use super::{CHUNK, bruck, pairwise, ring};
use crate::call::lower::Lowered;
use crate::coll::select::{AllGather, LINE, ReduceScatter};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// Also runs a short reduce, whose result all ranks but the root discard.
pub(super) async fn all_reduce(
    group: Subgroup<'_, impl Tagged>,
    scatter: ReduceScatter,
    gather: AllGather,
    step: &Lowered<'_>,
) {
    let discarded = step.outputs.is_empty().then(|| BounceBuffer::new(step.input().len()));
    let output = discarded.as_ref().map_or(step.output(), BounceBuffer::buffer);
    let mine = slice(output, step.rank, step.size);
    reduce_scatter(group, scatter, step, |to| slice(step.input(), to, step.size), mine).await;
    all_gather(group, gather, mine, |from| slice(output, from, step.size)).await;
}

pub(super) async fn reduce(
    group: Subgroup<'_, impl Tagged>,
    scatter: ReduceScatter,
    step: &Lowered<'_>,
) {
    let (size, len) = (step.size, CHUNK * step.size);
    let sum = BounceBuffer::new(step.input().len().min(CHUNK));
    for offset in (0..step.input().len()).step_by(len) {
        let (input, output) = (step.input().window(offset, len), step.output().window(offset, len));
        let mine = sum.buffer().part(0, slice(input, step.rank, size).len());
        reduce_scatter(group, scatter, step, |to| slice(input, to, size), mine).await;
        let send_to = |to| if step.root == Some(to) { mine } else { Buffer::EMPTY };
        pairwise::all_to_all(group, send_to, |from| slice(output, from, size)).await;
    }
}

/// Reduces every rank's `send_to(r)` into rank `r`'s `output`, with the kernels of `step`.
pub(super) async fn reduce_scatter<'a>(
    group: Subgroup<'_, impl Tagged>,
    algorithm: ReduceScatter,
    step: &Lowered<'_>,
    send_to: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'_>,
) {
    match algorithm {
        ReduceScatter::Ring => ring::reduce_scatter(group, step, send_to, output).await,
        ReduceScatter::Pairwise => pairwise::reduce_scatter(group, step, send_to, output).await,
    }
}

/// Copies rank `r`'s `input` into every rank's `recv_from(r)`.
pub(super) async fn all_gather<'a>(
    group: Subgroup<'_, impl Tagged>,
    algorithm: AllGather,
    input: Buffer<'_>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) {
    match algorithm {
        AllGather::Ring => ring::all_gather(group, input, recv_from).await,
        AllGather::Bruck => bruck::all_gather(group, input, recv_from).await,
    }
}

/// One of `size` near-equal slices of a buffer.
fn slice(buffer: Buffer<'_>, nth: usize, size: usize) -> Buffer<'_> {
    let len = buffer.len().div_ceil(size).next_multiple_of(LINE);
    buffer.window(nth * len, len)
}
