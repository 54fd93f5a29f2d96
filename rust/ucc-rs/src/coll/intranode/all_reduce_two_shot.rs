//! Two-shot all-reduce and reduce: each rank sums its own slice of every chunk.
//!
//! One round per chunk, plus one. Each rank writes the buffer once and reads it under twice,
//! whatever the number of ranks. A slot has a part for each rank: the peers' parts hold their
//! slices of this chunk, and the writer's own holds its sum of the chunk before.

use std::ops::ControlFlow::Continue;

use super::{part_capacity, peers};
use crate::call::lower::Lowered;
use crate::coll::agree::{RoundResult, collect};
use crate::coll::select::LINE;
use crate::transport::shm::rounds::Rounds;

pub(super) async fn run(rounds: &mut impl Rounds, step: &Lowered<'_>) -> RoundResult {
    let (rank, size, input, kernel) = (step.rank, step.size, step.input(), step.kernel());
    let even_share = input.len().div_ceil(size).next_multiple_of(LINE).max(LINE);
    let len = part_capacity(rounds, size).min(even_share);
    let chunks = input.len().div_ceil(len * size);
    let start = move |chunk: usize, owner: usize| (chunk * size + owner) * len;
    // In place, a result's lines were read a round before, and are still in the cache.
    let is_cached = step.output().as_ptr() == input.as_ptr() && !rounds.is_oversubscribed();
    let output = if is_cached { step.output().through_cache() } else { step.output() };

    for chunk in 0..=chunks {
        let slot = rounds.send_slot(len * size);
        for peer in peers(rank, size) {
            let slice = input.window(start(chunk, peer), len);
            slot.part(peer * len, slice.len()).copy_from(slice);
        }
        rounds.publish(false);
        collect(rounds).await?;

        if chunk < chunks {
            let mine = input.window(start(chunk, rank), len);
            let theirs = |peer| rounds.peer_slot(peer).part(rank * len, len);
            let terms = (0..size).map(|peer| if peer == rank { mine } else { theirs(peer) });
            let result = output.window(start(chunk, rank), len);
            let result = Some(result).filter(|result| !result.is_empty());
            let sum = rounds.send_slot(len * size).part(rank * len, mine.len());
            sum.reduce(kernel, result, terms);
        }
        if let Some(previous) = chunk.checked_sub(1) {
            for peer in peers(rank, size) {
                let sum = rounds.peer_slot(peer).part(peer * len, len);
                output.window(start(previous, peer), len).copy_from(sum);
            }
        }
    }
    Continue(())
}
