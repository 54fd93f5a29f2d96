//! Rings, for long parts. A rank talks to its two neighbours only, and packs nothing.
//!
//! Reduce-scatter and all-gather take `size - 1` steps, in which a rank sends every part but one:
//! the least that any algorithm can.

use futures_lite::future::zip;

use super::local::{Workspace, copy};
use super::subgroup::Subgroup;
use super::sums::Sums;
use crate::coll::select::cost::CHUNK;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// Reduces every rank's `send_to(r)` into rank `r`'s `output`. The terms' order depends on `r`.
/// Partial sums must be as wide as the inputs.
pub(super) async fn reduce_scatter<'a>(
    group: Subgroup<'_, impl Tagged>,
    sums: Sums<'_>,
    send_to: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'_>,
) {
    let (size, next, previous) = (group.size(), group.after(1), group.before(1));
    let longest = (0..size).map(|to| send_to(to).len()).max().unwrap_or(0);
    let partial = Workspace::new(longest.min(CHUNK));
    for offset in (0..longest).step_by(CHUNK) {
        let mut outgoing = send_to(previous).window(offset, CHUNK);
        for hop in 1..size {
            let mine = send_to(group.before(hop + 1)).window(offset, CHUNK);
            let add = |at, theirs: Buffer<'_>| {
                let terms = [theirs, mine.part(at, theirs.len())];
                match hop == size - 1 {
                    true => sums.total(output.part(offset + at, theirs.len()), &terms),
                    false => sums.partial(partial.buffer().part(at, theirs.len()), &terms),
                }
            };
            group.sendrecv_with((next, outgoing), (previous, mine.len()), true, add).await;
            outgoing = partial.buffer().part(0, mine.len());
        }
    }
}

/// Copies rank `r`'s `input` into every rank's `recv_from(r)`.
pub(super) async fn all_gather<'a>(
    group: Subgroup<'_, impl Tagged>,
    input: Buffer<'_>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) {
    let own = copy(recv_from(group.rank), input);
    let hops = async move {
        let mut outgoing = input;
        for hop in 1..group.size() {
            let incoming = recv_from(group.before(hop));
            group.sendrecv((group.after(1), outgoing), (group.before(1), incoming)).await;
            outgoing = incoming;
        }
    };
    zip(hops, own).await;
}
