//! Reduce-scatter: an all-to-all whose parts are reduced straight out of the peers' send slots.
//!
//! One round per `capacity / (size - 1)` bytes of the longest part. A byte is copied once.

use super::{deal, part_capacity, part_for};
use crate::memory::buffer::Buffer;
use crate::reduce::Kernel;
use crate::transport::shm::rounds::{Agreed, Rounds};

/// Reduces every rank's `source(r)` into rank `r`'s `output`, in rank order.
pub(crate) async fn reduce_scatter<'a>(
    rounds: &mut impl Rounds,
    source: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'a>,
    kernel: Kernel,
) -> Agreed {
    let (rank, size) = (rounds.rank(), rounds.size());
    let chunk = part_capacity(rounds, size - 1);
    let mut offset = 0;
    loop {
        deal(rounds, &source, offset, chunk);
        let more = rounds.collect().await?;
        let terms = (0..size).map(|peer| match peer == rank {
            true => source(rank).window(offset, chunk),
            false => part_for(rounds.peer_slot(peer), size, peer, rank),
        });
        output.window(offset, chunk).reduce(kernel, None, terms);
        if !more {
            return Ok(());
        }
        offset += chunk;
    }
}
