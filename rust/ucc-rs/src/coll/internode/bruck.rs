//! Bruck's all-gather, for short parts.
//!
//! `ceil(log2(size))` steps for any size. A rank sends as many bytes as on a ring, and stages all.

use super::subgroup::Subgroup;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// Copies rank `r`'s `input` into every rank's `part(r)`.
pub(crate) async fn all_gather<'a>(
    subgroup: Subgroup<'_, impl Tagged>,
    input: Buffer<'a>,
    part: impl Fn(usize) -> Buffer<'a>,
) {
    let size = subgroup.size();
    // The parts are staged in the order of the subgroup, starting with this rank's.
    let mut starts = vec![0];
    (0..size).for_each(|nth| starts.push(starts[nth] + part(subgroup.after(nth)).len()));
    let staged = BounceBuffer::new(starts[size]);
    let span = |first: usize, count: usize| {
        staged.buffer().part(starts[first], starts[first + count] - starts[first])
    };
    span(0, 1).copy_from(input);
    for held in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
        let count = held.min(size - held);
        subgroup
            .sendrecv(
                (subgroup.before(held), span(0, count)),
                (subgroup.after(held), span(held, count)),
            )
            .await;
    }
    (0..size).for_each(|nth| part(subgroup.after(nth)).copy_from(span(nth, 1)));
}
