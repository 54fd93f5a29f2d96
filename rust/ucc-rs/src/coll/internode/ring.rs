//! Rings, for long buffers. A rank talks to its two neighbours only.
//!
//! Reduce-scatter and all-gather take `size - 1` steps, in which a rank sends every part but one:
//! the least that any algorithm can. The broadcast sends the buffer once from each rank but the last.

use super::subgroup::{Subgroup, copy};
use super::{Fold, SLAB};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// Reduces every rank's `part(r)` into rank `r`'s `output`. The order of the terms depends on `r`.
pub(super) async fn reduce_scatter<'a>(
    subgroup: Subgroup<'_, impl Tagged>,
    part: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'a>,
    fold: Fold,
) {
    let size = subgroup.size();
    let longest = (0..size).map(|rank| part(rank).len()).max().unwrap_or(0);
    let partial = BounceBuffer::new(longest.min(SLAB));
    for start in (0..longest).step_by(SLAB) {
        let mut outgoing = part(subgroup.before(1)).window(start, SLAB);
        for step in 1..size {
            let is_last = step == size - 1;
            let mine = part(subgroup.before(step + 1)).window(start, SLAB);
            let sum = if is_last { output.window(start, SLAB) } else { partial.buffer() };
            let add = |offset, theirs: Buffer| {
                let terms = [theirs, mine.part(offset, theirs.len())].into_iter();
                sum.part(offset, theirs.len()).reduce(fold.kernel(is_last), None, terms);
            };
            subgroup
                .sendrecv_with((subgroup.after(1), outgoing), (subgroup.before(1), mine.len()), add)
                .await;
            outgoing = sum.part(0, mine.len());
        }
    }
}

/// Copies rank `r`'s `input` into every rank's `part(r)`.
pub(super) async fn all_gather<'a>(
    subgroup: Subgroup<'_, impl Tagged>,
    input: Buffer<'a>,
    part: impl Fn(usize) -> Buffer<'a>,
) {
    let mut outgoing = input;
    for step in 1..subgroup.size() {
        let incoming = part(subgroup.before(step));
        subgroup.sendrecv((subgroup.after(1), outgoing), (subgroup.before(1), incoming)).await;
        outgoing = incoming;
    }
    copy(part(subgroup.rank), input).await;
}

/// Passes `data` down a chain from the root. Each rank sends one slab while it receives the next.
pub(super) async fn broadcast(subgroup: Subgroup<'_, impl Tagged>, data: Buffer<'_>, root: usize) {
    let (next, previous) = (subgroup.after(1), subgroup.before(1));
    if subgroup.rank == root {
        return subgroup.send(next, data).await;
    } else if next == root {
        return subgroup.receive(previous, data).await;
    }
    let mut outgoing = Buffer::EMPTY;
    for start in (0..data.len() + SLAB).step_by(SLAB) {
        let incoming = data.window(start, SLAB);
        subgroup.sendrecv((next, outgoing), (previous, incoming)).await;
        outgoing = incoming;
    }
}
