//! Gather and all-gather: each rank publishes one buffer, and reads those it wants.
//!
//! One round per outbox of the longest buffer. A byte is copied in once, and out once per reader.

use super::{Agreed, Rounds, peers};
use crate::Buffer;

/// Copies each rank's `source` into `sink(that rank)`. An empty sink means "not wanted here".
pub(crate) async fn share(
    rounds: &mut impl Rounds,
    source: Buffer,
    sink: impl Fn(usize) -> Buffer,
) -> Agreed {
    let (rank, size, chunk) = (rounds.rank(), rounds.size(), rounds.capacity());
    let mut offset = 0;
    loop {
        let piece = source.window(offset, chunk);
        rounds.outbox(piece.len()).copy_from(piece);
        rounds.publish(source.len() > offset + chunk);
        sink(rank).window(offset, chunk).copy_from(piece);
        let more = rounds.collect().await?;
        for peer in peers(rank, size) {
            sink(peer).window(offset, chunk).copy_from(rounds.inbox(peer));
        }
        if !more {
            return Ok(());
        }
        offset += chunk;
    }
}
