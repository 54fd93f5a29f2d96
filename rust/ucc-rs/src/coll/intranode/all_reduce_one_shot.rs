//! All-reduce in which every rank sums everything.
//!
//! One round per send slot. Each rank writes the buffer once and reads it `size - 1` times, so this
//! is for small buffers and for two ranks.

use super::part_capacity;
use crate::memory::buffer::{Buffer, Buffers};
use crate::reduce::Kernel;
use crate::transport::shm::rounds::{Agreed, Rounds};

/// Summing one chunk and publishing the next take turns in blocks of this size. Then fetching from
/// the peer's cache overlaps fetching from memory, and a block that was read is still in L1 when
/// it is written again.
const BLOCK: usize = 4096;

pub(super) async fn all_reduce(
    rounds: &mut impl Rounds,
    input: Buffer<'_>,
    output: Buffer<'_>,
    kernel: Kernel,
) -> Agreed {
    let (rank, size, chunk) = (rounds.rank(), rounds.size(), part_capacity(rounds, 1));
    let first = input.window(0, chunk);
    rounds.send_slot(first.len()).copy_from(first);
    let mut offset = 0;
    loop {
        rounds.publish(false);
        rounds.collect().await?;
        let (piece, next) = (input.window(offset, chunk), input.window(offset + chunk, chunk));
        let terms = (0..size).map(|peer| if peer == rank { piece } else { rounds.peer_slot(peer) });
        if next.is_empty() {
            output.window(offset, chunk).reduce(kernel, None, terms);
            return Ok(());
        }
        let terms = Buffers::from_iter(terms);
        let (sum, send_slot) = (output.window(offset, chunk), rounds.send_slot(next.len()));
        for at in (0..piece.len()).step_by(BLOCK) {
            let block = |buffer| Buffer::window(buffer, at, BLOCK);
            block(sum).reduce(kernel, None, terms.iter().copied().map(block));
            block(send_slot).copy_from(block(next));
        }
        offset += chunk;
    }
}
