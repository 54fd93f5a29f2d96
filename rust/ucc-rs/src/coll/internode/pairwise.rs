//! Pairwise exchange: all-to-all, gather, scatter, and the reduction that adds in rank order.
//!
//! `size - 1` steps, a few at a time. In step `k` a rank sends to the `k`th rank after it. Each byte
//! is sent once, straight to where it is needed.

use futures_lite::future::zip;

use super::CHUNK;
use super::subgroup::{Subgroup, copy};
use crate::call::lower::Lowered;
use crate::coll::select::LINE;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::progress::task::concurrently;
use crate::transport::ucx::tagged::Tagged;

/// More steps at once hide more latency, but let many ranks flood one.
const STEPS_IN_FLIGHT: usize = 8;

/// The most bytes that a rank holds of its peers' unreduced parts.
const MAX_UNREDUCED: usize = 8 << 20;

/// Copies rank `s`'s `send_to(r)` into rank `r`'s `recv_from(s)`.
pub(super) async fn all_to_all<'a>(
    group: Subgroup<'_, impl Tagged>,
    send_to: impl Fn(usize) -> Buffer<'a>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) {
    let mut steps = Vec::new();
    for (to, from) in (1..group.size()).map(|step| (group.after(step), group.before(step))) {
        if !(send_to(to).is_empty() && recv_from(from).is_empty()) {
            steps.push(((to, send_to(to)), (from, recv_from(from))));
        }
    }
    let start = |nth: usize| group.sendrecv(steps[nth].0, steps[nth].1);
    let own = copy(recv_from(group.rank), send_to(group.rank));
    zip(concurrently(STEPS_IN_FLIGHT, steps.len(), start), own).await;
}

/// Reduces every rank's `send_to(r)` into rank `r`'s `output`, in rank order and with one rounding.
pub(super) async fn reduce_scatter<'a>(
    group: Subgroup<'_, impl Tagged>,
    step: &Lowered<'_>,
    send_to: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'_>,
) {
    let (rank, size) = (step.rank, step.size);
    let longest = (0..size).map(|to| send_to(to).len()).max().unwrap_or(0);
    let len = (MAX_UNREDUCED / size / LINE * LINE).clamp(LINE, CHUNK);
    let stride = output.len().min(len);
    let terms = BounceBuffer::new(stride * size);
    for offset in (0..longest).step_by(len) {
        let mine = send_to(rank).window(offset, len);
        let term =
            |from| if from == rank { mine } else { terms.buffer().part(from * stride, mine.len()) };
        all_to_all(group, |to| send_to(to).window(offset, len), term).await;
        output.window(offset, len).reduce(step.kernel(), None, (0..size).map(term));
    }
}
