//! Pairwise exchange: all-to-all, gather, scatter, and the reduction that adds in rank order.
//!
//! `size - 1` steps, a few at a time. In step `k` a rank sends to the rank `k` places on. Each byte
//! is sent once, straight to where it is needed.

use super::SLAB;
use super::subgroup::{Subgroup, copy};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::progress::task::concurrently;
use crate::reduce::Kernel;
use crate::transport::ucx::tagged::Tagged;

/// More steps at once hide more latency, but let many ranks flood one.
const STEPS_IN_FLIGHT: usize = 8;

/// The most that a rank holds of its peers' unreduced parts.
const UNREDUCED: usize = 8 << 20;

/// Copies rank `s`'s `source(r)` into rank `r`'s `sink(s)`.
pub(crate) async fn all_to_all<'a>(
    subgroup: Subgroup<'_, impl Tagged>,
    source: impl Fn(usize) -> Buffer<'a>,
    sink: impl Fn(usize) -> Buffer<'a>,
) {
    let mut steps = Vec::new();
    for step in 1..subgroup.size() {
        let (to, from) = (subgroup.after(step), subgroup.before(step));
        if !(source(to).is_empty() && sink(from).is_empty()) {
            steps.push(((to, source(to)), (from, sink(from))));
        }
    }
    concurrently(STEPS_IN_FLIGHT, steps.len(), |nth| subgroup.sendrecv(steps[nth].0, steps[nth].1))
        .await;
    copy(sink(subgroup.rank), source(subgroup.rank)).await;
}

/// Reduces every rank's `part(r)` into rank `r`'s `output`, in rank order and with one rounding.
pub(super) async fn reduce_scatter<'a>(
    subgroup: Subgroup<'_, impl Tagged>,
    part: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'a>,
    kernel: Kernel,
) {
    let (rank, size) = (subgroup.rank, subgroup.size());
    let longest = (0..size).map(|rank| part(rank).len()).max().unwrap_or(0);
    let slab = (UNREDUCED / size / 64 * 64).clamp(64, SLAB);
    let width = output.len().min(slab);
    let terms = BounceBuffer::new(width * size);
    for start in (0..longest).step_by(slab) {
        let mine = part(rank).window(start, slab);
        let term =
            |from| if from == rank { mine } else { terms.buffer().part(from * width, mine.len()) };
        all_to_all(subgroup, |to| part(to).window(start, slab), term).await;
        output.window(start, slab).reduce(kernel, None, (0..size).map(term));
    }
}
