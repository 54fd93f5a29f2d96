//! Broadcast: the root publishes one chunk while the others copy out the one before.
//!
//! One round per chunk. A byte is copied in once, and out once per reader.

use std::ops::ControlFlow::Continue;

use crate::call::lower::Lowered;
use crate::coll::agree::{RoundResult, collect};
use crate::transport::shm::rounds::Rounds;

pub(super) async fn run(
    rounds: &mut impl Rounds,
    step: &Lowered<'_>,
    chunk_bytes: usize,
) -> RoundResult {
    for offset in (0..).step_by(chunk_bytes.min(rounds.capacity())) {
        if !rounds.has_head_start() {
            publish(rounds, step, chunk_bytes, offset);
        }
        let has_more = collect(rounds).await?;
        read(rounds, step, chunk_bytes, offset);
        if !has_more {
            break;
        }
    }
    Continue(())
}

#[inline(always)]
pub(super) fn publish(
    rounds: &mut impl Rounds,
    step: &Lowered<'_>,
    chunk_bytes: usize,
    offset: usize,
) {
    let (data, len) = (step.input(), chunk_bytes.min(rounds.capacity()));
    if !data.is_empty() {
        rounds.fill_one_way(data.window(offset, len));
    }
    rounds.publish(data.len() > offset + len);
}

#[inline(always)]
pub(super) fn read(
    rounds: &mut impl Rounds,
    step: &Lowered<'_>,
    chunk_bytes: usize,
    offset: usize,
) {
    let (data, len) = (step.data(), chunk_bytes.min(rounds.capacity()));
    match step.root.filter(|&root| root != step.rank) {
        Some(root) => data.window(offset, len).copy_from(rounds.peer_slot(root)),
        // While the peers read a short broadcast, the root has time to prepare for the next.
        None => rounds.expect_one_way(if data.len() <= len { data.len() } else { 0 }),
    }
}
