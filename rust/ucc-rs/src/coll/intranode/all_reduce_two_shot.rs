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
    input: Buffer,
    output: Buffer,
    kernel: Kernel,
) -> Agreed {
    let (rank, size) = (rounds.rank(), rounds.size());
    let even_share = input.len().div_ceil(size).next_multiple_of(LINE).max(LINE);
    let width = part_capacity(rounds, size).min(even_share);
    let chunks = input.len().div_ceil(width * size);
    let slice = |buffer: Buffer, chunk: usize, owner: usize| {
        buffer.window((chunk * size + owner) * width, width)
    };
    let place = |send_slot: Buffer, owner: usize| send_slot.part(owner * width, width);

    let mut send_slot = rounds.send_slot(width * size);
    for chunk in 0..=chunks {
        for peer in peers(rank, size) {
            let piece = slice(input, chunk, peer);
            place(send_slot, peer).part(0, piece.len()).copy_from(piece);
        }
        rounds.publish(false);
        rounds.collect().await?;

        if chunk < chunks {
            send_slot = rounds.send_slot(width * size);
            let mine = slice(input, chunk, rank);
            let terms = (0..size)
                .map(|peer| if peer == rank { mine } else { place(rounds.peer_slot(peer), rank) });
            let result = Some(slice(output, chunk, rank)).filter(|result| !result.is_empty());
            place(send_slot, rank).part(0, mine.len()).reduce(kernel, result, terms);
        }
        if let Some(previous) = chunk.checked_sub(1) {
            for peer in peers(rank, size) {
                slice(output, previous, peer).copy_from(place(rounds.peer_slot(peer), peer));
            }
        }
    }
    Ok(())
}
