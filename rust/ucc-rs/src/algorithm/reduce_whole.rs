//! All-reduce in which every rank sums everything.
//!
//! One round per outbox. Each rank writes the buffer once and reads it `size - 1` times, so this
//! is for small buffers and for two ranks.

use super::{Agreed, Rounds, part_capacity};
use crate::Buffer;
use crate::reduce::Kernel;

pub(super) async fn reduce_whole(
    rounds: &mut impl Rounds,
    input: Buffer,
    output: Buffer,
    kernel: Kernel,
) -> Agreed {
    let (rank, size, chunk) = (rounds.rank(), rounds.size(), part_capacity(rounds, 1));
    for offset in (0..input.len().max(1)).step_by(chunk) {
        let piece = input.window(offset, chunk);
        rounds.outbox(piece.len()).copy_from(piece);
        rounds.publish(false);
        rounds.collect().await?;
        let terms = (0..size).map(|peer| if peer == rank { piece } else { rounds.inbox(peer) });
        output.window(offset, chunk).reduce(kernel, None, terms);
    }
    Ok(())
}
