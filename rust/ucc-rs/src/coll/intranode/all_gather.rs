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
    let (rank, size, len) = (rounds.rank(), rounds.size(), rounds.capacity());
    for offset in (0..).step_by(len) {
        let chunk = input.window(offset, len);
        rounds.send_slot(chunk.len()).copy_from(chunk);
        rounds.publish(input.len() > offset + len);
        recv_from(rank).window(offset, len).copy_from(chunk);
        let has_more = collect(rounds).await?;
        for peer in peers(rank, size) {
            recv_from(peer).window(offset, len).copy_from(rounds.peer_slot(peer));
        }
        if !has_more {
            break;
        }
    }
    Continue(())
}
