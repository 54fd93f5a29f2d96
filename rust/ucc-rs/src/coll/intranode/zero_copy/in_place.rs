//! Every collective, on inputs that the peers have lent.
//!
//! No round of its own, and no staging: a byte is read once, from where its owner keeps it. In an
//! all-reduce each rank sums its slice, and writes the sum into everyone's buffer.

use crate::call::{Collective, Step};
use crate::coll::intranode::{LINE, peers};
use crate::memory::buffer::{Buffer, Buffers};
use crate::progress::task::pause;
use crate::reduce::Kernel;

/// One poll works through this much of a buffer, so that an abort never waits long.
const STINT: usize = 512 << 10;

/// A sum of this size is still in L1 when it is copied to the third rank and beyond.
const BLOCK: usize = 4096;

/// `exported[peer]` starts with what that peer has for this rank.
pub(crate) async fn run_in_place(step: &Step<'_>, rank: usize, exported: &[Buffer<'_>]) {
    let size = exported.len();
    let kernel = |op| Kernel::new(step.dtype, op, size).expect("the step was checked");
    let with_own = |own| {
        Buffers::from_iter((0..size).map(|peer| if peer == rank { own } else { exported[peer] }))
    };
    match step.collective {
        Collective::AllReduce { output, op, .. } => {
            all_reduce(rank, &with_own(output), kernel(op)).await;
        }
        Collective::ReduceScatter { ref inputs, output, op } => {
            let (terms, kernel) = (with_own(inputs[rank]), kernel(op));
            in_stints(output.len(), |at, len| {
                output.part(at, len).reduce(kernel, None, terms.iter().map(|t| t.part(at, len)));
            })
            .await;
        }
        Collective::Broadcast { data, root } if rank != root => copy(data, exported[root]).await,
        Collective::Scatter { ref inputs, output, root } => {
            copy(output, if rank == root { inputs[rank] } else { exported[root] }).await;
        }
        Collective::AllGather { input, ref outputs } => pull(rank, outputs, &with_own(input)).await,
        Collective::Gather { input, ref outputs, root } if rank == root => {
            pull(rank, outputs, &with_own(input)).await;
        }
        Collective::AllToAll { ref inputs, ref outputs } => {
            pull(rank, outputs, &with_own(inputs[rank])).await;
        }
        Collective::Broadcast { .. } | Collective::Gather { .. } => {}
        Collective::Barrier | Collective::Reduce { .. } => unreachable!("these lend nothing"),
    }
}

async fn all_reduce<'a>(rank: usize, buffers: &[Buffer<'a>], kernel: Kernel) {
    let (size, len) = (buffers.len(), buffers[rank].len());
    let width = len.div_ceil(size).next_multiple_of(LINE);
    // Each line is written just after it was read, so it is in the cache already.
    let slice =
        |buffer: &Buffer<'a>| buffer.part(0, len).window(rank * width, width).through_cache();
    let slices = Buffers::from_iter(buffers.iter().map(slice));
    let block = if size > 2 { BLOCK } else { STINT };
    in_stints(slices[rank].len(), |start, len| {
        for at in (start..start + len).step_by(block) {
            let of = |peer: usize| slices[peer].window(at, block);
            let mut others = peers(rank, size).map(of);
            of(rank).reduce(kernel, others.next(), (0..size).map(of));
            others.for_each(|other| other.copy_from(of(rank)));
        }
    })
    .await;
}

async fn pull(rank: usize, outputs: &[Buffer<'_>], sources: &[Buffer<'_>]) {
    for peer in [rank].into_iter().chain(peers(rank, sources.len())) {
        copy(outputs[peer], sources[peer]).await;
    }
}

async fn copy(target: Buffer<'_>, source: Buffer<'_>) {
    in_stints(target.len(), |at, len| target.part(at, len).copy_from(source.part(at, len))).await;
}

async fn in_stints(len: usize, mut work: impl FnMut(usize, usize)) {
    for at in (0..len).step_by(STINT) {
        if at > 0 {
            pause().await;
        }
        work(at, STINT.min(len - at));
    }
}
