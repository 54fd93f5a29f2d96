//! One-shot all-reduce and reduce: every rank that wants the result sums everything.
//!
//! One round per slot. Each rank writes the buffer once and reads it `size - 1` times, so this is
//! for small buffers.

use std::ops::ControlFlow::Continue;

use super::part_capacity;
use crate::call::lower::Lowered;
use crate::coll::agree::{RoundResult, collect};
use crate::reduce::Kernel;
use crate::transport::shm::rounds::Rounds;

pub(super) async fn run(rounds: &mut impl Rounds, step: &Lowered<'_>) -> RoundResult {
    for offset in (0..).step_by(part_capacity(rounds, 1)) {
        if !rounds.has_head_start() {
            publish(rounds, step, offset);
        }
        let has_more = collect(rounds).await?;
        read(rounds, step, step.kernel(), offset);
        if !has_more {
            break;
        }
    }
    Continue(())
}

#[inline(always)]
pub(super) fn publish(rounds: &mut impl Rounds, step: &Lowered<'_>, offset: usize) {
    let len = part_capacity(rounds, 1);
    let mine = step.input().window(offset, len);
    rounds.send_slot(mine.len()).copy_from(mine);
    rounds.publish(step.input().len() > offset + len);
}

#[inline(always)]
pub(super) fn read(rounds: &impl Rounds, step: &Lowered<'_>, kernel: Kernel, offset: usize) {
    let len = part_capacity(rounds, 1);
    let mine = step.input().window(offset, len);
    let term = |peer| if peer == step.rank { mine } else { rounds.peer_slot(peer) };
    step.output().window(offset, len).reduce(kernel, None, (0..step.size).map(term));
}
