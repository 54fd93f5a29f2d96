//! All-reduce in which each rank sums its own slice of every chunk.
//!
//! One round per chunk, plus one. Each rank writes the buffer once and reads it under twice,
//! whatever the number of ranks. A send slot has a place for each rank: in the peers' places go
//! their slices of this chunk, and in the writer's own goes its sum of the chunk before.

use super::{LINE, part_capacity, peers};
use crate::memory::buffer::Buffer;
use crate::reduce::Kernel;
use crate::transport::shm::rounds::{Agreed, Rounds};

pub(super) async fn all_reduce(
    rounds: &mut impl Rounds,
    input: Buffer<'_>,
    output: Buffer<'_>,
    kernel: Kernel,
) -> Agreed {
    let (rank, size) = (rounds.rank(), rounds.size());
    let even_share = input.len().div_ceil(size).next_multiple_of(LINE).max(LINE);
    let width = part_capacity(rounds, size).min(even_share);
    let chunks = input.len().div_ceil(width * size);
    let slice = |buffer, chunk: usize, owner: usize| {
        Buffer::window(buffer, (chunk * size + owner) * width, width)
    };
    for chunk in 0..=chunks {
        let send_slot = rounds.send_slot(width * size);
        for peer in peers(rank, size) {
            let piece = slice(input, chunk, peer);
            send_slot.part(peer * width, width).part(0, piece.len()).copy_from(piece);
        }
        rounds.publish(false);
        rounds.collect().await?;

        if chunk < chunks {
            let send_slot = rounds.send_slot(width * size);
            let mine = slice(input, chunk, rank);
            let terms = (0..size).map(|peer| {
                if peer == rank { mine } else { rounds.peer_slot(peer).part(rank * width, width) }
            });
            let result = Some(slice(output, chunk, rank)).filter(|result| !result.is_empty());
            send_slot.part(rank * width, width).part(0, mine.len()).reduce(kernel, result, terms);
        }
        if let Some(previous) = chunk.checked_sub(1) {
            for peer in peers(rank, size) {
                slice(output, previous, peer)
                    .copy_from(rounds.peer_slot(peer).part(peer * width, width));
            }
        }
    }
    Ok(())
}
