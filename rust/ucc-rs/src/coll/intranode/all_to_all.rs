//! All-to-all, scatter and reduce-scatter: each rank publishes a separate part for each peer.
//!
//! One round per `capacity / (size - 1)` bytes of the longest part. A byte is copied twice, or once
//! if it is reduced straight out of the peer's slot.

use std::ops::ControlFlow::Continue;

use super::{part_capacity, peers};
use crate::coll::agree::{RoundResult, collect};
use crate::memory::buffer::Buffer;
use crate::reduce::Kernel;
use crate::transport::shm::rounds::Rounds;

/// Copies rank `s`'s `send_to(r)` into rank `r`'s `recv_from(s)`.
pub(crate) async fn all_to_all<'a>(
    rounds: &mut impl Rounds,
    send_to: impl Fn(usize) -> Buffer<'a>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) -> RoundResult {
    let (rank, size) = (rounds.rank(), rounds.size());
    let len = part_capacity(rounds, size - 1);
    for offset in (0..).step_by(len) {
        scatter(rounds, &send_to, offset, len);
        recv_from(rank).window(offset, len).copy_from(send_to(rank).window(offset, len));
        let has_more = collect(rounds).await?;
        for peer in peers(rank, size) {
            let chunk = part_for(rounds.peer_slot(peer), size, peer, rank);
            recv_from(peer).window(offset, len).copy_from(chunk);
        }
        if !has_more {
            break;
        }
    }
    Continue(())
}

/// Reduces every rank's `send_to(r)` into rank `r`'s `output`, in rank order.
pub(crate) async fn reduce_scatter<'a>(
    rounds: &mut impl Rounds,
    send_to: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'_>,
    kernel: Kernel,
) -> RoundResult {
    let (rank, size) = (rounds.rank(), rounds.size());
    let len = part_capacity(rounds, size - 1);
    for offset in (0..).step_by(len) {
        scatter(rounds, &send_to, offset, len);
        let has_more = collect(rounds).await?;
        let terms = (0..size).map(|peer| match peer == rank {
            true => send_to(rank).window(offset, len),
            false => part_for(rounds.peer_slot(peer), size, peer, rank),
        });
        output.window(offset, len).reduce(kernel, None, terms);
        if !has_more {
            break;
        }
    }
    Continue(())
}

/// Publishes, for each peer, up to `len` bytes from `offset` on of what this rank sends to it.
fn scatter<'a>(
    rounds: &mut impl Rounds,
    send_to: impl Fn(usize) -> Buffer<'a>,
    offset: usize,
    len: usize,
) {
    let (rank, size) = (rounds.rank(), rounds.size());
    let longest = peers(rank, size).map(|peer| send_to(peer).len()).max().unwrap_or(0);
    let slot = rounds.send_slot(longest.saturating_sub(offset).min(len) * (size - 1));
    for peer in peers(rank, size) {
        let chunk = send_to(peer).window(offset, len);
        part_for(slot, size, rank, peer).part(0, chunk.len()).copy_from(chunk);
    }
    rounds.publish(longest.max(send_to(rank).len()) > offset + len);
}

/// The part for `reader` in a slot of `writer`, which has equal parts for all ranks but itself.
fn part_for(slot: Buffer<'_>, size: usize, writer: usize, reader: usize) -> Buffer<'_> {
    let stride = slot.len() / (size - 1);
    slot.part(stride * (reader - usize::from(reader > writer)), stride)
}
