//! Rings, for long buffers. A rank talks to its two neighbours only.
//!
//! Reduce-scatter and all-gather take `size - 1` steps, in which a rank sends every part but one:
//! the least that any algorithm can. The broadcast sends the buffer once from each rank but the last.

use futures_lite::future::zip;

use super::CHUNK;
use super::subgroup::{Subgroup, copy};
use crate::call::lower::Lowered;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// Reduces every rank's `send_to(r)` into rank `r`'s `output`. The terms' order depends on `r`.
pub(super) async fn reduce_scatter<'a>(
    group: Subgroup<'_, impl Tagged>,
    step: &Lowered<'_>,
    send_to: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'_>,
) {
    let (size, next, previous) = (step.size, group.after(1), group.before(1));
    let longest = (0..size).map(|to| send_to(to).len()).max().unwrap_or(0);
    // Two ranks have no partial sums, and so need neither memory nor chunks.
    let len = if size == 2 { longest.max(1) } else { CHUNK };
    let partial = BounceBuffer::new(if size == 2 { 0 } else { longest.min(len) });
    for offset in (0..longest).step_by(len) {
        let mut outgoing = send_to(previous).window(offset, len);
        for hop in 1..size {
            let mine = send_to(group.before(hop + 1)).window(offset, len);
            let (sum, kernel) = match hop == size - 1 {
                true => (output.window(offset, len), step.kernel()),
                false => (partial.buffer(), step.partial().kernel()),
            };
            let add = |at, theirs: Buffer<'_>| {
                let terms = [theirs, mine.part(at, theirs.len())].into_iter();
                sum.part(at, theirs.len()).reduce(kernel, None, terms);
            };
            group.sendrecv_with((next, outgoing), (previous, mine.len()), add).await;
            outgoing = sum.part(0, mine.len());
        }
    }
}

/// Copies rank `r`'s `input` into every rank's `recv_from(r)`.
pub(super) async fn all_gather<'a>(
    group: Subgroup<'_, impl Tagged>,
    input: Buffer<'_>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) {
    let hops = async {
        let mut outgoing = input;
        for hop in 1..group.size() {
            let incoming = recv_from(group.before(hop));
            group.sendrecv((group.after(1), outgoing), (group.before(1), incoming)).await;
            outgoing = incoming;
        }
    };
    zip(hops, copy(recv_from(group.rank), input)).await;
}

/// Passes `data` down a chain from the root. Each rank sends one chunk while it receives the next.
pub(super) async fn broadcast(group: Subgroup<'_, impl Tagged>, data: Buffer<'_>, root: usize) {
    let (next, previous) = (group.after(1), group.before(1));
    if group.rank == root {
        return group.send(next, data).await;
    } else if next == root {
        return group.recv(previous, data).await;
    }
    let mut outgoing = Buffer::EMPTY;
    for offset in (0..data.len() + CHUNK).step_by(CHUNK) {
        let incoming = data.window(offset, CHUNK);
        group.sendrecv((next, outgoing), (previous, incoming)).await;
        outgoing = incoming;
    }
}
