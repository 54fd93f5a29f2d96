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
    for offset in (0..).step_by(chunk_len(rounds)) {
        if !rounds.has_head_start() {
            publish_and_keep(rounds, &send_to, recv_from(rounds.rank()), offset);
        }
        let has_more = collect(rounds).await?;
        read(rounds, &recv_from, offset);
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
    for offset in (0..).step_by(chunk_len(rounds)) {
        if !rounds.has_head_start() {
            publish(rounds, &send_to, offset);
        }
        let has_more = collect(rounds).await?;
        reduce(rounds, &send_to, output, kernel, offset);
        if !has_more {
            break;
        }
    }
    Continue(())
}

#[inline(always)]
fn chunk_len(rounds: &impl Rounds) -> usize {
    part_capacity(rounds, rounds.size() - 1)
}

/// Publishes, for each peer, one chunk from `offset` on of what this rank sends to it.
#[inline(always)]
pub(super) fn publish<'a>(
    rounds: &mut impl Rounds,
    send_to: impl Fn(usize) -> Buffer<'a>,
    offset: usize,
) {
    let (rank, size, len) = (rounds.rank(), rounds.size(), chunk_len(rounds));
    let longest = peers(rank, size).map(|peer| send_to(peer).len()).max().unwrap_or(0);
    let slot = rounds.send_slot(longest.saturating_sub(offset).min(len) * (size - 1));
    for peer in peers(rank, size) {
        let chunk = send_to(peer).window(offset, len);
        part_for(slot, size, rank, peer).part(0, chunk.len()).copy_from(chunk);
    }
    rounds.publish(longest.max(send_to(rank).len()) > offset + len);
}

/// The same, and copies the chunk that stays on this rank into its `own` output.
#[inline(always)]
pub(super) fn publish_and_keep<'a>(
    rounds: &mut impl Rounds,
    send_to: impl Fn(usize) -> Buffer<'a>,
    own: Buffer<'_>,
    offset: usize,
) {
    publish(rounds, &send_to, offset);
    let len = chunk_len(rounds);
    own.window(offset, len).copy_from(send_to(rounds.rank()).window(offset, len));
}

#[inline(always)]
pub(super) fn read<'a>(
    rounds: &impl Rounds,
    recv_from: impl Fn(usize) -> Buffer<'a>,
    offset: usize,
) {
    let (rank, size, len) = (rounds.rank(), rounds.size(), chunk_len(rounds));
    for peer in peers(rank, size) {
        let chunk = part_for(rounds.peer_slot(peer), size, peer, rank);
        recv_from(peer).window(offset, len).copy_from(chunk);
    }
}

#[inline(always)]
pub(super) fn reduce<'a>(
    rounds: &impl Rounds,
    send_to: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'_>,
    kernel: Kernel,
    offset: usize,
) {
    let (rank, size, len) = (rounds.rank(), rounds.size(), chunk_len(rounds));
    let terms = (0..size).map(|peer| match peer == rank {
        true => send_to(rank).window(offset, len),
        false => part_for(rounds.peer_slot(peer), size, peer, rank),
    });
    output.window(offset, len).reduce(kernel, None, terms);
}

/// The part for `reader` in a slot of `writer`, which has equal parts for all ranks but itself.
#[inline(always)]
fn part_for(slot: Buffer<'_>, size: usize, writer: usize, reader: usize) -> Buffer<'_> {
    let stride = if size > 2 { slot.len() / (size - 1) } else { slot.len() };
    slot.part(stride * (reader - usize::from(reader > writer)), stride)
}
