//! Rings, for long buffers. A rank talks to its two neighbours only.
//!
//! Reduce-scatter and all-gather take `size - 1` steps, in which a rank sends every part but one:
//! the least that any algorithm can. The broadcast sends the buffer once from each rank but the last.

use super::wire::copy;
use super::{Circle, Fold, SLAB, Wire};
use crate::Buffer;
use crate::parcel::Parcel;

/// Reduces every rank's `part(r)` into rank `r`'s `output`. The order of the terms depends on `r`.
pub(super) async fn reduce_scatter(
    circle: Circle<'_, impl Wire>,
    part: impl Fn(usize) -> Buffer,
    output: Buffer,
    fold: Fold,
) {
    let size = circle.size();
    let longest = (0..size).map(|rank| part(rank).len()).max().unwrap_or(0);
    let partial = Parcel::new(longest.min(SLAB));
    for start in (0..longest).step_by(SLAB) {
        let mut outgoing = part(circle.before(1)).window(start, SLAB);
        for step in 1..size {
            let is_last = step == size - 1;
            let mine = part(circle.before(step + 1)).window(start, SLAB);
            let sum = if is_last { output.window(start, SLAB) } else { partial.buffer() };
            let add = |offset, theirs: Buffer| {
                let terms = [theirs, mine.part(offset, theirs.len())].into_iter();
                sum.part(offset, theirs.len()).reduce(fold.kernel(is_last), None, terms);
            };
            circle.trade((circle.after(1), outgoing), (circle.before(1), mine.len()), add).await;
            outgoing = sum.part(0, mine.len());
        }
    }
}

/// Copies rank `r`'s `input` into every rank's `part(r)`.
pub(super) async fn all_gather(
    circle: Circle<'_, impl Wire>,
    input: Buffer,
    part: impl Fn(usize) -> Buffer,
) {
    let mut outgoing = input;
    for step in 1..circle.size() {
        let incoming = part(circle.before(step));
        circle.swap((circle.after(1), outgoing), (circle.before(1), incoming)).await;
        outgoing = incoming;
    }
    copy(part(circle.rank), input).await;
}

/// Passes `data` down a chain from the root. Each rank sends one slab while it receives the next.
pub(super) async fn broadcast(circle: Circle<'_, impl Wire>, data: Buffer, root: usize) {
    let (next, previous) = (circle.after(1), circle.before(1));
    if circle.rank == root {
        return circle.send(next, data).await;
    } else if next == root {
        return circle.receive(previous, data).await;
    }
    let mut outgoing = Buffer::EMPTY;
    for start in (0..data.len() + SLAB).step_by(SLAB) {
        let incoming = data.window(start, SLAB);
        circle.swap((next, outgoing), (previous, incoming)).await;
        outgoing = incoming;
    }
}
