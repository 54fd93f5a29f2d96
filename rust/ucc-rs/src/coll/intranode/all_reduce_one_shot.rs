//! One-shot all-reduce and reduce: every rank that wants the result sums everything.
//!
//! One round per slot. Each rank writes the buffer once and reads it `size - 1` times, so this is
//! for small buffers and for two ranks.

use std::ops::ControlFlow::Continue;

use super::part_capacity;
use crate::call::lower::Lowered;
use crate::coll::agree::{RoundResult, collect};
use crate::memory::buffer::Buffers;
use crate::transport::shm::rounds::Rounds;

/// Summing one chunk and publishing the next take turns in blocks of this size. Then fetching from
/// the peer's cache overlaps fetching from memory, and a block that was read is still in L1 when
/// it is written again.
const BLOCK: usize = 4096;

pub(super) async fn run(rounds: &mut impl Rounds, step: &Lowered<'_>) -> RoundResult {
    let (input, kernel, len) = (step.input(), step.kernel(), part_capacity(rounds, 1));
    rounds.send_slot(input.len().min(len)).copy_from(input);
    let mut offset = 0;
    loop {
        rounds.publish(false);
        collect(rounds).await?;
        let (mine, next) = (input.window(offset, len), input.window(offset + len, len));
        let term = |peer| if peer == step.rank { mine } else { rounds.peer_slot(peer) };
        let (terms, sum) = ((0..step.size).map(term), step.output().window(offset, len));
        if next.is_empty() {
            sum.reduce(kernel, None, terms);
            return Continue(());
        }
        let (terms, slot) = (Buffers::from_iter(terms), rounds.send_slot(next.len()));
        for at in (0..mine.len()).step_by(BLOCK) {
            let blocks = terms.iter().map(|term| term.window(at, BLOCK));
            sum.window(at, BLOCK).reduce(kernel, None, blocks);
            slot.window(at, BLOCK).copy_from(next.window(at, BLOCK));
        }
        offset += len;
    }
}
