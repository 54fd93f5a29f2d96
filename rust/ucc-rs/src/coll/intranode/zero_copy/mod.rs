//! Zero-copy collectives on shared tensors, which peers read and write where they lie.
//!
//! Two rounds: in the first a rank exports its inputs, and the second ends the step. Nothing is
//! staged, and a byte is read once. In an all-reduce each rank sums its slice, and writes the sum
//! into everyone's buffer.

pub(crate) mod export;

use std::future::pending;
use std::iter::{once, repeat_n};

use futures_lite::future::yield_now;
use smallvec::SmallVec;

use super::{barrier, peers};
use crate::base::error::Result;
use crate::call::lower::{Kind, Lowered};
use crate::coll::select::LINE;
use crate::memory::buffer::{Buffer, Buffers};
use crate::memory::intra_op;
use crate::memory::shared_heap::{CHUNK, Descriptor};
use crate::transport::shm::slots::Slots;

/// A sum of this size is still in L1 when it is copied to the third rank and beyond.
const BLOCK: usize = 4096;

/// Runs the rest of a step whose first round gave the verdict `ZeroCopy`.
pub(crate) async fn run(slots: &mut Slots, step: &Lowered<'_>) -> Result<()> {
    let mut mappings = SmallVec::<[_; 8]>::new();
    for (rank, member) in slots.shm().members.iter().enumerate() {
        let Some(peer) = &member.peer else { continue };
        if let Some(Descriptor { block, block_len, at }) = export::descriptor_from(slots, rank) {
            mappings.push((rank, at, peer.heap.map(block, block_len).await?));
        }
    }
    // Each starts with what that rank sends to this one.
    let mut sources = Buffers::from_iter(repeat_n(Buffer::EMPTY, step.size));
    sources[step.rank] = step.send_to(step.rank);
    for (rank, at, mapping) in &mappings {
        sources[*rank] = mapping.buffer(*at, mapping.len() - at);
    }
    match step.kind {
        Kind::AllReduce => all_reduce(step, &sources).await,
        Kind::ReduceScatter => {
            let (output, kernel) = (step.output(), step.kernel());
            let terms = |at, len| sources.iter().map(move |term| term.part(at, len));
            let sum = |at, len| output.part(at, len).reduce(kernel, None, terms(at, len));
            in_chunks(output.len(), sum).await;
        }
        _ => {
            for peer in once(step.rank).chain(peers(step.rank, step.size)) {
                let (target, source) = (step.recv_from(peer), sources[peer]);
                let copy = |at, len| target.part(at, len).copy_from(source.part(at, len));
                in_chunks(target.len(), copy).await;
            }
        }
    }
    if slots.shm().is_any_export_revoked() {
        // What was read may be anything. The exporter's failure reaches this rank and ends the call.
        pending::<()>().await;
    }
    // This round is not signed, so it has no verdict.
    _ = barrier(slots).await;
    Ok(())
}

/// Each rank's input is also its output.
async fn all_reduce(step: &Lowered<'_>, buffers: &[Buffer<'_>]) {
    let (rank, size, total, kernel) = (step.rank, step.size, step.input().len(), step.kernel());
    let len = total.div_ceil(size).next_multiple_of(LINE);
    // Each line is written just after it was read, so it is in the cache already.
    let slices = buffers.iter().map(|all| all.part(0, total).window(rank * len, len));
    let slices = Buffers::from_iter(slices.map(Buffer::through_cache));
    in_chunks(slices[rank].len(), |start, len| {
        let block = if size > 2 { BLOCK } else { len };
        for at in (start..start + len).step_by(block) {
            let of = |peer: usize| slices[peer].window(at, block);
            let mut others = peers(rank, size).map(of);
            of(rank).reduce(kernel, others.next(), (0..size).map(of));
            others.for_each(|other| other.copy_from(of(rank)));
        }
    })
    .await;
}

async fn in_chunks(len: usize, work: impl Fn(usize, usize) + Sync) {
    let mut start = 0;
    while start < len {
        if start > 0 {
            yield_now().await;
        }
        let chunk = (CHUNK * intra_op::threads()).min(len - start);
        intra_op::in_parts(chunk, |at, len| work(start + at, len));
        start += chunk;
    }
}
