//! Broadcast: the root publishes one chunk while the others copy out the one before.
//!
//! One round per chunk. A byte is copied in once, and out once per reader.

use crate::memory::buffer::Buffer;
use crate::transport::shm::rounds::{Agreed, Rounds};

/// A buffer is cut into this many chunks, so that writing and reading overlap, unless a chunk
/// would be too short to be worth its round. `make bench` sets both.
const CHUNKS: usize = 4;
const SHORTEST_CHUNK: usize = 16 << 10;

pub(super) async fn broadcast(rounds: &mut impl Rounds, data: Buffer<'_>, root: usize) -> Agreed {
    // Ranks that take turns on a core overlap nothing.
    let chunks = if rounds.is_oversubscribed() { 1 } else { CHUNKS };
    let chunk = data.len().div_ceil(chunks).max(SHORTEST_CHUNK).min(rounds.capacity());
    let (is_root, mut offset) = (rounds.rank() == root, 0);
    loop {
        let piece = data.window(offset, chunk);
        if is_root {
            rounds.fill_one_way(piece);
        }
        rounds.publish(false);
        rounds.collect().await?;
        if !is_root {
            piece.copy_from(rounds.peer_slot(root));
        }
        offset += chunk;
        if offset >= data.len() {
            return Ok(());
        }
    }
}
