//! Recursive doubling: an all-gather, and the all-reduce of a short buffer.
//!
//! Both take `ceil(log2(size))` steps, in each of which a rank passes on all that it has heard.

use std::ops::ControlFlow::Continue;
use std::ops::Range;

use super::chunks;
use super::exchanges::{Exchanges, Flow, Sink};
use super::local::{Copier, Workspace, copy_now, pieces, starts};
use super::pattern::Pattern;
use super::sums::Sums;
use crate::call::lower::Lowered;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// Copies rank `r`'s `input` into every rank's `recv_from(r)`. A rank sends as many bytes as on a
/// ring, and copies all parts once more.
pub(super) async fn all_gather<'a>(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    input: Buffer<'_>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) -> Flow {
    let (pattern, rank, mut copier) = (exchanges.pattern, exchanges.group.rank, Copier::default());
    for (offset, len) in chunks(pattern.size, &recv_from) {
        // The parts are packed by their ranks' distance behind this one.
        let part = |distance| recv_from(pattern.behind(rank, distance)).window(offset, len);
        let starts = starts((0..pattern.size).map(|distance| part(distance).len()));
        let packed = Workspace::new(starts[pattern.size]);
        let span = |first: usize, count: usize| {
            packed.buffer().part(starts[first], starts[first + count] - starts[first])
        };
        copier.copy(span(0, 1), input.window(offset, len)).await;
        for step in 0..pattern.steps {
            let (held, count) = (pattern.skip(step), pattern.gain(step));
            exchanges.exchange(span(0, count), Sink::Fill(span(held, count))).await?;
        }
        for distance in 0..pattern.size {
            copier.copy(part(distance), span(distance, 1)).await;
        }
    }
    Continue(())
}

/// All ranks add along the same binary tree over the ranks, so all get the same bits. A rank holds
/// the sums of the largest subtrees that it has heard from in full, and sends those that are new to
/// its peer: one buffer on a hypercube, and otherwise about `k + 1` in step `k`.
pub(super) async fn all_reduce(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    step: &Lowered<'_>,
) -> Flow {
    let (pattern, rank, sums) = (exchanges.pattern, step.rank, Sums::of(step));
    let len =
        |ranks: &Range<usize>| step.input().len() * if ranks.len() > 1 { sums.width } else { 1 };
    let (mut held, mut heard) = (vec![(rank..rank + 1, Workspace::new(step.input().len()))], 1);
    copy_now(held[0].1.buffer(), step.input());
    for skip in (0..pattern.steps).map(|step| pattern.skip(step)) {
        let is_new_to = |rank, ranks: &Range<usize>| {
            !pattern
                .window(rank, heard)
                .iter()
                .any(|has| has.start <= ranks.start && ranks.end <= has.end)
        };
        let to = pattern.ahead(rank, skip);
        let sent = Vec::from_iter(held.iter().filter(|(ranks, _)| is_new_to(to, ranks)));
        let packed = (sent.len() != 1).then(|| {
            let starts = starts(sent.iter().map(|(ranks, _)| len(ranks)));
            let packed = Workspace::new(starts[sent.len()]);
            for ((ranks, sum), &start) in sent.iter().zip(&starts) {
                copy_now(packed.buffer().part(start, len(ranks)), sum.buffer());
            }
            packed
        });
        let outgoing = packed.as_ref().unwrap_or_else(|| &sent[0].1).buffer();

        let mut theirs = subtrees(pattern, pattern.behind(rank, skip), heard);
        theirs.retain(|ranks| is_new_to(rank, ranks));
        let starts = starts(theirs.iter().map(len));
        let received = Vec::from_iter(theirs.iter().map(|ranks| Workspace::new(len(ranks))));
        let keep = &mut |offset, fragment: Buffer<'_>| {
            for (nth, at, piece) in pieces(&starts, offset, fragment) {
                copy_now(received[nth].buffer().part(at, piece.len()), piece);
            }
        };
        exchanges.exchange(outgoing, Sink::Consume(starts[theirs.len()], keep)).await?;
        held.extend(theirs.into_iter().zip(received));
        held = join(held, sums, step);
        heard += skip;
    }
    Continue(())
}

/// The ranks of a subtree, and the sum of their inputs.
type Subtree = (Range<usize>, Workspace);

/// Drops the subtrees that lie in others, and adds siblings. The root's sum goes to the output.
fn join(mut all: Vec<Subtree>, sums: Sums<'_>, step: &Lowered<'_>) -> Vec<Subtree> {
    all.sort_unstable_by_key(|(ranks, _)| (ranks.start, usize::MAX - ranks.end));
    let mut joined = Vec::<Subtree>::new();
    for (mut ranks, mut sum) in all {
        if joined.last().is_some_and(|(last, _)| ranks.end <= last.end) {
            continue;
        }
        while let Some((left, term)) = joined.pop_if(|(left, _)| {
            let parent_end = step.size.min(left.end + left.len());
            left.start.is_multiple_of(2 * left.len()) && ranks == (left.end..parent_end)
        }) {
            ranks.start = left.start;
            let terms = [term.buffer(), sum.buffer()];
            if ranks.len() == step.size {
                sums.total(step.output(), &terms);
                return Vec::new();
            }
            let parent = Workspace::new(step.input().len() * sums.width);
            sums.partial(parent.buffer(), &terms);
            sum = parent;
        }
        joined.push((ranks, sum));
    }
    joined
}

/// The largest subtrees within a rank's window of `heard` ranks, ascending.
fn subtrees(pattern: Pattern, rank: usize, heard: usize) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for Range { mut start, end } in pattern.window(rank, heard) {
        while start < end {
            let tallest = pattern.steps.min(start.trailing_zeros() as usize);
            let mut ends =
                (0..=tallest).rev().map(|height| pattern.size.min(start + (1 << height)));
            let next = ends.find(|&next| next <= end).unwrap_or(start + 1);
            found.push(start..next);
            start = next;
        }
    }
    found
}
