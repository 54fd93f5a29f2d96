//! Our algorithms between hosts, over tagged messages.

mod agreement;
mod broadcast;
pub(super) mod bruck;
mod composed;
pub(crate) mod exchanges;
pub(super) mod local;
mod pair;
mod pairwise;
mod pattern;
mod recursive_doubling;
mod recursive_halving;
mod ring;
pub(crate) mod subgroup;
mod sums;

use std::ops::ControlFlow::Continue;

use self::exchanges::{Exchanges, Flow};
use self::subgroup::Subgroup;
use self::sums::Sums;
use super::agree::{Mismatch, Summary};
use super::libucc::OutOfBand;
use super::select::cost::{AllGather, AllToAll, Internode, ReduceScatter, chunk_len};
use crate::call::lower::Lowered;
use crate::call::signature::Signature;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// Runs a checked step among two or more ranks, unless the agreement breaks it off. The inputs are
/// then as they were. [`conclude`] follows in either case.
pub(crate) async fn run(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    algorithm: Internode,
    step: &Lowered<'_>,
) -> Flow {
    match algorithm {
        // The others are boxed, so that two hosts do not pay for the room that they need.
        Internode::Pair => pair::run(exchanges, step).await,
        _ => Box::pin(run_among_many(exchanges, algorithm, step)).await,
    }
}

async fn run_among_many(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    algorithm: Internode,
    step: &Lowered<'_>,
) -> Flow {
    let (send_to, recv_from) = (|to| step.send_to(to), |from| step.recv_from(from));
    match algorithm {
        Internode::Pair => unreachable!("it is for two ranks"),
        Internode::Broadcast { passes } => {
            broadcast::run(exchanges, step.data(), step.root.unwrap_or(0), passes).await
        }
        Internode::RecursiveDoubling => recursive_doubling::all_reduce(exchanges, step).await,
        Internode::OneShot => composed::one_shot(exchanges, step).await,
        Internode::TwoShot(scatter, gather) => {
            composed::two_shot(exchanges, (scatter, gather), step).await
        }
        Internode::ReduceScatterGather(scatter, gather) => {
            composed::reduce(exchanges, (scatter, gather), step).await
        }
        Internode::ReduceScatter(scatter) => {
            reduce_scatter(exchanges, scatter, step, send_to, step.output()).await
        }
        Internode::AllGather(gather) => {
            all_gather(exchanges, gather, step.input(), recv_from).await
        }
        Internode::AllToAll(algorithm) => {
            all_to_all(exchanges, algorithm, send_to, recv_from).await
        }
    }
}

/// Completes the agreement, and gives the summary of all ranks. Only if their signatures differ
/// does each rank gather them all.
pub(crate) async fn conclude(
    exchanges: &mut Exchanges<'_, impl Tagged>,
) -> Result<Summary, Mismatch> {
    _ = exchanges.agree().await;
    let (summary, differs) = exchanges.outcome();
    if !differs {
        return Ok(summary);
    }
    let (group, len) = (exchanges.group, size_of::<Signature>());
    let all = BounceBuffer::new(len * group.size());
    let of = |rank: usize| all.buffer().part(rank * len, len);
    of(group.rank).write(&summary.signature);
    Box::pin(group.all_gather(of(group.rank), all.buffer())).await;
    Err((0..group.size()).map(|rank| (rank, of(rank).read())).collect())
}

/// Reduces every rank's `send_to(r)` into rank `r`'s `output`, with the kernels of `step`.
async fn reduce_scatter<'a>(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    algorithm: ReduceScatter,
    step: &Lowered<'_>,
    send_to: impl Fn(usize) -> Buffer<'a> + Sync,
    output: Buffer<'_>,
) -> Flow {
    let sums = Sums::of(step);
    match algorithm {
        ReduceScatter::RecursiveHalving => {
            recursive_halving::reduce_scatter(exchanges, sums, &send_to, output).await
        }
        ReduceScatter::Ring => {
            exchanges.agree().await?;
            ring::reduce_scatter(exchanges.group, sums, send_to, output).await;
            Continue(())
        }
        ReduceScatter::Direct(algorithm) => {
            composed::direct(exchanges, algorithm, step, &send_to, output).await
        }
    }
}

/// Copies rank `r`'s `input` into every rank's `recv_from(r)`.
async fn all_gather<'a>(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    algorithm: AllGather,
    input: Buffer<'_>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) -> Flow {
    if algorithm == AllGather::RecursiveDoubling {
        return recursive_doubling::all_gather(exchanges, input, recv_from).await;
    }
    exchanges.agree().await?;
    ring::all_gather(exchanges.group, input, recv_from).await;
    Continue(())
}

/// Copies rank `s`'s `send_to(r)` into rank `r`'s `recv_from(s)`.
async fn all_to_all<'a>(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    algorithm: AllToAll,
    send_to: impl Fn(usize) -> Buffer<'a>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) -> Flow {
    let (rank, deliver) =
        (exchanges.group.rank, |from, part: Buffer<'_>| recv_from(from).copy_from(part));
    if let AllToAll::Bruck { limit } = algorithm
        && bruck::all_to_all(exchanges, limit, &send_to, deliver).await?
    {
        recv_from(rank).copy_from(send_to(rank));
        return Continue(());
    }
    exchanges.agree().await?;
    pairwise::all_to_all(exchanges.group, send_to, recv_from).await;
    Continue(())
}

/// The offset and the length of each chunk that an algorithm with memory of its own takes of all
/// `size` parts at a time.
fn chunks<'a, F: Fn(usize) -> Buffer<'a>>(
    size: usize,
    part: &F,
) -> impl Iterator<Item = (usize, usize)> + use<F> {
    let lens = (0..size).map(|rank| part(rank).len());
    let (longest, total) = lens.fold((0, 0), |(max, sum), len| (len.max(max), sum + len));
    let len = chunk_len(size, longest, total);
    (0..longest).step_by(len).map(move |offset| (offset, len))
}

impl<T: Tagged> OutOfBand for Subgroup<'_, T> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    async fn all_gather(&self, mine: Buffer<'_>, all: Buffer<'_>) {
        let mut exchanges = Exchanges::agreed(Subgroup { class: TagClass::Signatures, ..*self }, 0);
        let part = move |rank| all.part(rank * mine.len(), mine.len());
        _ = recursive_doubling::all_gather(&mut exchanges, mine, part).await;
    }
}
