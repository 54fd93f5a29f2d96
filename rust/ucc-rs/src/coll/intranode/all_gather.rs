//! Gather and all-gather: each rank publishes one buffer, and reads those it wants.
//!
//! One round per send slot of the longest buffer. A byte is copied in once, and out once per reader.

use super::peers;
use crate::memory::buffer::Buffer;
use crate::transport::shm::rounds::{Agreed, Rounds};

/// Copies each rank's `source` into `sink(that rank)`. An empty sink means "not wanted here".
pub(crate) async fn all_gather<'a>(
    rounds: &mut impl Rounds,
    source: Buffer<'a>,
    sink: impl Fn(usize) -> Buffer<'a>,
) -> Agreed {
    let (rank, size, chunk) = (rounds.rank(), rounds.size(), rounds.capacity());
    let mut offset = 0;
    loop {
        let piece = source.window(offset, chunk);
        rounds.send_slot(piece.len()).copy_from(piece);
        rounds.publish(source.len() > offset + chunk);
        sink(rank).window(offset, chunk).copy_from(piece);
        let more = rounds.collect().await?;
        for peer in peers(rank, size) {
            sink(peer).window(offset, chunk).copy_from(rounds.peer_slot(peer));
        }
        if !more {
            return Ok(());
        }
        offset += chunk;
    }
}
