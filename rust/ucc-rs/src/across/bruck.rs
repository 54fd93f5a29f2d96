//! Bruck's all-gather, for short parts.
//!
//! `ceil(log2(size))` steps for any size. A rank sends as many bytes as on a ring, and stages all.

use super::{Circle, Wire};
use crate::Buffer;
use crate::parcel::Parcel;

/// Copies rank `r`'s `input` into every rank's `part(r)`.
pub(crate) async fn all_gather(
    circle: Circle<'_, impl Wire>,
    input: Buffer,
    part: impl Fn(usize) -> Buffer,
) {
    let size = circle.size();
    // The parts are staged in the order of the circle, starting with this rank's.
    let mut starts = vec![0];
    (0..size).for_each(|nth| starts.push(starts[nth] + part(circle.after(nth)).len()));
    let staged = Parcel::new(starts[size]);
    let span = |first: usize, count: usize| {
        staged.buffer().part(starts[first], starts[first + count] - starts[first])
    };
    span(0, 1).copy_from(input);
    for held in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
        let count = held.min(size - held);
        circle
            .swap((circle.before(held), span(0, count)), (circle.after(held), span(held, count)))
            .await;
    }
    (0..size).for_each(|nth| part(circle.after(nth)).copy_from(span(nth, 1)));
}
