//! All-gather and gather: each rank publishes one buffer, and reads those that it wants.
//!
//! One round per slot of the longest buffer. A byte is copied in once, and out once per reader.

use std::ops::ControlFlow::Continue;

use super::peers;
use crate::coll::agree::{RoundResult, collect};
use crate::memory::buffer::Buffer;
use crate::transport::shm::rounds::Rounds;

/// Copies each rank's `input` into `recv_from(that rank)`, which is empty if it is not wanted.
pub(crate) async fn all_gather<'a>(
    rounds: &mut impl Rounds,
    input: Buffer<'_>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) -> RoundResult {
    for offset in (0..).step_by(rounds.capacity()) {
        if !rounds.has_head_start() {
            publish(rounds, input, recv_from(rounds.rank()), offset);
        }
        let has_more = collect(rounds).await?;
        read(rounds, &recv_from, offset);
        if !has_more {
            break;
        }
    }
    Continue(())
}

/// Publishes one chunk of `input`, and copies it into this rank's `own` output.
#[inline(always)]
pub(super) fn publish(rounds: &mut impl Rounds, input: Buffer<'_>, own: Buffer<'_>, offset: usize) {
    let len = rounds.capacity();
    let chunk = input.window(offset, len);
    rounds.send_slot(chunk.len()).copy_from(chunk);
    rounds.publish(input.len() > offset + len);
    own.window(offset, len).copy_from(chunk);
}

#[inline(always)]
pub(super) fn read<'a>(
    rounds: &impl Rounds,
    recv_from: impl Fn(usize) -> Buffer<'a>,
    offset: usize,
) {
    for peer in peers(rounds.rank(), rounds.size()) {
        recv_from(peer).window(offset, rounds.capacity()).copy_from(rounds.peer_slot(peer));
    }
}
