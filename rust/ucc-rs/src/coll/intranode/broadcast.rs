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
    let (data, len) = (step.data(), chunk_bytes.min(rounds.capacity()));
    let sender = step.root.filter(|&root| root != step.rank);
    for offset in (0..data.len().max(1)).step_by(len) {
        if sender.is_none() {
            rounds.fill_one_way(data.window(offset, len));
        }
        rounds.publish(false);
        collect(rounds).await?;
        if let Some(root) = sender {
            data.window(offset, len).copy_from(rounds.peer_slot(root));
        }
    }
    Continue(())
}
