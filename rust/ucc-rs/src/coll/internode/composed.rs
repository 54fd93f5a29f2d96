//! The reductions that are made of other collectives.

use std::ops::ControlFlow::Continue;

use super::exchanges::{Exchanges, Flow};
use super::local::{Copier, PER_POLL, Workspace};
use super::sums::Sums;
use super::{all_gather, all_to_all, chunks, recursive_doubling, reduce_scatter};
use crate::call::lower::Lowered;
use crate::coll::select::LINE;
use crate::coll::select::cost::{AllGather, AllToAll, CHUNK, ReduceScatter};
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::ucx::tagged::Tagged;

/// An all-reduce or a reduce in which every rank gathers all terms, and adds them in rank order.
pub(super) async fn one_shot(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    step: &Lowered<'_>,
) -> Flow {
    let memory = Workspace::new(step.input().len() * step.size);
    let terms = memory.buffer().split((0..step.size).map(|_| step.input().len()));
    recursive_doubling::all_gather(exchanges, step.input(), |rank| terms[rank]).await?;
    Sums::of(step).total(step.output(), &terms);
    Continue(())
}

/// An all-reduce as a reduce-scatter of slices and an all-gather. Each sends `(size - 1) / size` of
/// the buffer.
pub(super) async fn two_shot(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    (scatter, gather): (ReduceScatter, AllGather),
    step: &Lowered<'_>,
) -> Flow {
    let mine = slice(step.output(), step.rank, step);
    reduce_scatter(exchanges, scatter, step, |to| slice(step.input(), to, step), mine).await?;
    all_gather(exchanges, gather, mine, |from| slice(step.output(), from, step)).await
}

/// A reduce as a reduce-scatter of slices and a gather.
pub(super) async fn reduce(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    (scatter, gather): (ReduceScatter, AllToAll),
    step: &Lowered<'_>,
) -> Flow {
    let len = CHUNK * step.size;
    for offset in (0..step.input().len()).step_by(len) {
        let (input, output) = (step.input().window(offset, len), step.output().window(offset, len));
        let sum = Workspace::new(slice(input, step.rank, step).len());
        reduce_scatter(exchanges, scatter, step, |to| slice(input, to, step), sum.buffer()).await?;
        let send_to = |to| if step.root == Some(to) { sum.buffer() } else { Buffer::EMPTY };
        all_to_all(exchanges, gather, send_to, |from| slice(output, from, step)).await?;
    }
    Continue(())
}

/// A reduce-scatter as an all-to-all of the terms, which are then added in rank order.
pub(super) async fn direct<'a>(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    algorithm: AllToAll,
    step: &Lowered<'_>,
    send_to: &(impl Fn(usize) -> Buffer<'a> + Sync),
    output: Buffer<'_>,
) -> Flow {
    let (rank, size, mut copier) = (step.rank, step.size, Copier::default());
    for (offset, len) in chunks(size, send_to) {
        let mine = send_to(rank).window(offset, len);
        let memory = Workspace::new(mine.len() * size);
        let term = |from| match from == rank {
            true => mine,
            false => memory.buffer().part(from * mine.len(), mine.len()),
        };
        all_to_all(exchanges, algorithm, |to| send_to(to).window(offset, len), term).await?;
        let block = (PER_POLL / size).next_multiple_of(LINE).max(4096);
        for at in (0..mine.len()).step_by(block) {
            copier.count(block * size).await;
            let terms = Buffers::from_iter((0..size).map(|from| term(from).window(at, block)));
            Sums::of(step).total(output.part(offset + at, terms[0].len()), &terms);
        }
    }
    Continue(())
}

/// One of `size` slices of a buffer, any run of which has its fair share of the bytes. Long slices
/// are whole cache lines.
fn slice<'a>(buffer: Buffer<'a>, nth: usize, step: &Lowered<'_>) -> Buffer<'a> {
    let unit = if buffer.len() >= 64 * LINE * step.size { LINE } else { step.dtype.size() };
    let start = |nth: usize| buffer.len().div_ceil(unit) * nth / step.size * unit;
    buffer.window(start(nth), start(nth + 1) - start(nth))
}
