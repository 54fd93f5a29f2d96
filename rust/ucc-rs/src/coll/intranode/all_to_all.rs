//! All-to-all and scatter: each rank publishes a separate part for each peer.
//!
//! One round per `capacity / (size - 1)` bytes of the longest part. A byte is copied twice.

use super::{deal, part_capacity, part_for, peers};
use crate::memory::buffer::Buffer;
use crate::transport::shm::rounds::{Agreed, Rounds};

/// Copies rank `s`'s `source(r)` into rank `r`'s `sink(s)`.
pub(crate) async fn all_to_all<'a>(
    rounds: &mut impl Rounds,
    source: impl Fn(usize) -> Buffer<'a>,
    sink: impl Fn(usize) -> Buffer<'a>,
) -> Agreed {
    let (rank, size) = (rounds.rank(), rounds.size());
    let chunk = part_capacity(rounds, size - 1);
    let mut offset = 0;
    loop {
        deal(rounds, &source, offset, chunk);
        sink(rank).window(offset, chunk).copy_from(source(rank).window(offset, chunk));
        let more = rounds.collect().await?;
        for peer in peers(rank, size) {
            let piece = part_for(rounds.peer_slot(peer), size, peer, rank);
            sink(peer).window(offset, chunk).copy_from(piece);
        }
        if !more {
            return Ok(());
        }
        offset += chunk;
    }
}
