//! The collectives among the ranks of one host, and the choice between them.
//!
//! Each algorithm is a sequence of [`Rounds`]. Every rank takes every round, and every algorithm
//! takes at least one, because the first carries the signature.

pub(crate) mod all_gather;
mod all_reduce_one_shot;
mod all_reduce_two_shot;
pub(crate) mod all_to_all;
mod broadcast;
pub(crate) mod reduce_scatter;
#[cfg(all(test, not(loom)))]
mod tests;
pub(crate) mod zero_copy;

use self::all_gather::all_gather;
use self::all_to_all::all_to_all;
use self::reduce_scatter::reduce_scatter;
use crate::call::{Collective, Step};
use crate::memory::buffer::Buffer;
use crate::reduce::Kernel;
use crate::transport::shm::rounds::{Agreed, Rounds};

/// Parts of a send slot start on cache lines, which also keeps every element whole.
const LINE: usize = 64;

/// Runs a checked step.
pub(crate) async fn run(rounds: &mut impl Rounds, step: &Step<'_>) -> Agreed {
    let rank = rounds.rank();
    let only = |root: usize, buffer| if rank == root { buffer } else { Buffer::EMPTY };
    let size = rounds.size();
    let kernel = |op| Kernel::new(step.dtype, op, size).expect("the step was checked");
    match step.collective {
        Collective::Barrier => barrier(rounds).await,
        Collective::Broadcast { data, root } => broadcast::broadcast(rounds, data, root).await,
        Collective::AllReduce { input, output, op } => {
            reduce(rounds, input, output, kernel(op)).await
        }
        Collective::Reduce { input, output, op, root } => {
            reduce_to(rounds, root, input, only(root, output), kernel(op)).await
        }
        Collective::AllGather { input, ref outputs } => {
            all_gather(rounds, input, |peer| outputs[peer]).await
        }
        Collective::ReduceScatter { ref inputs, output, op } => {
            reduce_scatter(rounds, |peer| inputs[peer], output, kernel(op)).await
        }
        Collective::Gather { input, ref outputs, root } => {
            let sink = |peer: usize| if rank == root { outputs[peer] } else { Buffer::EMPTY };
            all_gather(rounds, input, sink).await
        }
        Collective::Scatter { ref inputs, output, root } => {
            let source = |peer: usize| if rank == root { inputs[peer] } else { Buffer::EMPTY };
            let sink = |peer| if peer == root { output } else { Buffer::EMPTY };
            all_to_all(rounds, source, sink).await
        }
        Collective::AllToAll { ref inputs, ref outputs } => {
            all_to_all(rounds, |peer| inputs[peer], |peer| outputs[peer]).await
        }
    }
}

pub(crate) async fn barrier(rounds: &mut impl Rounds) -> Agreed {
    rounds.publish(false);
    rounds.collect().await.map(drop)
}

/// Reduces the inputs into the root's output. The others' outputs are empty.
pub(crate) async fn reduce_to(
    rounds: &mut impl Rounds,
    root: usize,
    input: Buffer<'_>,
    output: Buffer<'_>,
    kernel: Kernel,
) -> Agreed {
    if rounds.size() > 2 {
        return reduce(rounds, input, output, kernel).await;
    }
    // With one peer there is no work to share, and the root need not publish its input.
    reduce_scatter(rounds, |to| if to == root { input } else { Buffer::EMPTY }, output, kernel)
        .await
}

/// Reduces the inputs into the output of each rank whose output is not empty.
async fn reduce(
    rounds: &mut impl Rounds,
    input: Buffer<'_>,
    output: Buffer<'_>,
    kernel: Kernel,
) -> Agreed {
    if slices_win(input.len(), rounds.size(), rounds.is_oversubscribed()) {
        all_reduce_two_shot::all_reduce(rounds, input, output, kernel).await
    } else {
        all_reduce_one_shot::all_reduce(rounds, input, output, kernel).await
    }
}

/// Slices cost one round more, and save each rank `size - 2` reads of the buffer. Two ranks
/// save half of the arithmetic only. The limits are where `make bench` breaks even.
fn slices_win(bytes: usize, size: usize, oversubscribed: bool) -> bool {
    match size {
        ..=2 => size == 2 && bytes >= 256 << 10,
        _ => bytes.saturating_mul(size - 2) >= if oversubscribed { 128 << 10 } else { 8 << 10 },
    }
}

/// The bytes that each of `parts` parts may take of a send slot.
fn part_capacity(rounds: &impl Rounds, parts: usize) -> usize {
    rounds.capacity() / parts.max(1) / LINE * LINE
}

/// The part meant for `reader` in a send slot of `writer`, which has equal parts for all but itself.
fn part_for(send_slot: Buffer<'_>, size: usize, writer: usize, reader: usize) -> Buffer<'_> {
    let stride = send_slot.len() / (size - 1);
    send_slot.part(stride * (reader - usize::from(reader > writer)), stride)
}

/// The other ranks, starting with the next, so that readers spread over the writers.
fn peers(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    (rank + 1..size).chain(0..rank)
}

/// Publishes, for each peer, what `source` has for it from `offset` on, up to `limit` bytes.
fn deal<'a>(
    rounds: &mut impl Rounds,
    source: impl Fn(usize) -> Buffer<'a>,
    offset: usize,
    limit: usize,
) {
    let (rank, size) = (rounds.rank(), rounds.size());
    let longest = peers(rank, size).map(|peer| source(peer).len()).max().unwrap_or(0);
    let stride = longest.saturating_sub(offset).min(limit);
    let send_slot = rounds.send_slot(stride * (size - 1));
    for peer in peers(rank, size) {
        let piece = source(peer).window(offset, limit);
        part_for(send_slot, size, rank, peer).part(0, piece.len()).copy_from(piece);
    }
    rounds.publish(longest.max(source(rank).len()) > offset + limit);
}
