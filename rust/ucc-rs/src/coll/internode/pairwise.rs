//! Pairwise exchange: an all-to-all, a gather or a scatter of long parts.
//!
//! `size - 1` steps, a few at a time. In step `k` a rank sends to the `k`th rank after it. Each byte
//! is sent once, straight to where it is needed.

use futures_lite::future::zip;

use super::local::copy;
use super::subgroup::Subgroup;
use crate::memory::buffer::Buffer;
use crate::progress::task::concurrently;
use crate::transport::ucx::tagged::Tagged;

/// More steps at once hide more latency, but let many ranks flood one.
const STEPS_IN_FLIGHT: usize = 8;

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
