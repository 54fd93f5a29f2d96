//! The algorithms among the ranks of one host.
//!
//! Each is a sequence of [`Rounds`]. Every rank takes every round, and every algorithm takes at
//! least one, because the first carries the signature.

pub(super) mod all_gather;
mod all_reduce_one_shot;
mod all_reduce_two_shot;
pub(super) mod all_to_all;
mod broadcast;
pub(super) mod head_start;
#[cfg(all(test, not(loom)))]
mod tests;
pub(super) mod zero_copy;

use self::all_gather::all_gather;
use self::all_to_all::{all_to_all, reduce_scatter};
use super::agree::{RoundResult, collect};
use super::select::{Intranode, LINE};
use crate::call::lower::Lowered;
use crate::transport::shm::rounds::Rounds;

/// Runs a checked step, unless the agreement in its first round breaks it off.
pub(super) async fn run(
    rounds: &mut impl Rounds,
    algorithm: Intranode,
    step: &Lowered<'_>,
) -> RoundResult {
    match algorithm {
        Intranode::Barrier => barrier(rounds).await,
        Intranode::Broadcast { chunk_bytes } => broadcast::run(rounds, step, chunk_bytes).await,
        Intranode::OneShot => all_reduce_one_shot::run(rounds, step).await,
        Intranode::TwoShot => all_reduce_two_shot::run(rounds, step).await,
        Intranode::AllGather => all_gather(rounds, step.input(), |from| step.recv_from(from)).await,
        Intranode::ReduceScatter => {
            reduce_scatter(rounds, |to| step.send_to(to), step.output(), step.kernel()).await
        }
        Intranode::AllToAll => {
            all_to_all(rounds, |to| step.send_to(to), |from| step.recv_from(from)).await
        }
    }
}

/// One round, with whatever the caller has put in its send slot.
pub(super) async fn barrier(rounds: &mut impl Rounds) -> RoundResult {
    if !rounds.has_head_start() {
        rounds.publish(false);
    }
    collect(rounds).await.map_continue(drop)
}

/// The bytes that each of `parts` parts may take of a slot.
fn part_capacity(rounds: &impl Rounds, parts: usize) -> usize {
    (if parts > 1 { rounds.capacity() / parts } else { rounds.capacity() }) / LINE * LINE
}

/// The other ranks, starting with the next, so that they do not all turn to the same peer at once.
pub(super) fn peers(rank: usize, size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (rank + 1..rank + size).map(move |peer| if peer < size { peer } else { peer - size })
}
