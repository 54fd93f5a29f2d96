//! Bruck's all-gather, for short parts, and the one-shot all-reduce that is built on it.
//!
//! `ceil(log2(size))` steps for any size. A rank sends as many bytes as on a ring, and copies all
//! parts once more.

use super::subgroup::Subgroup;
use crate::call::lower::Lowered;
use crate::coll::libucc::OutOfBand;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// Copies rank `r`'s `input` into every rank's `recv_from(r)`.
pub(crate) async fn all_gather<'a>(
    group: Subgroup<'_, impl Tagged>,
    input: Buffer<'_>,
    recv_from: impl Fn(usize) -> Buffer<'a>,
) {
    let size = group.size();
    // The parts are packed in rank order, rotated to start with this rank's.
    let mut starts = vec![0];
    (0..size).for_each(|nth| starts.push(starts[nth] + recv_from(group.after(nth)).len()));
    let packed = BounceBuffer::new(starts[size]);
    let span = |first: usize, count: usize| {
        packed.buffer().part(starts[first], starts[first + count] - starts[first])
    };
    span(0, 1).copy_from(input);
    for held in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
        let (to, from, count) = (group.before(held), group.after(held), held.min(size - held));
        group.sendrecv((to, span(0, count)), (from, span(held, count))).await;
    }
    (0..size).for_each(|nth| recv_from(group.after(nth)).copy_from(span(nth, 1)));
}

/// Gathers all terms on every rank, which adds them in rank order and rounds once.
pub(super) async fn all_reduce(group: Subgroup<'_, impl Tagged>, step: &Lowered<'_>) {
    let len = step.input().len();
    let terms = BounceBuffer::new(len * step.size);
    let term = |rank: usize| terms.buffer().part(rank * len, len);
    all_gather(group, step.input(), term).await;
    step.output().reduce(step.kernel(), None, (0..step.size).map(term));
}

impl<T: Tagged> OutOfBand for Subgroup<'_, T> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    async fn all_gather(&self, mine: Buffer<'_>, all: Buffer<'_>) {
        let group = Subgroup { class: TagClass::Signatures, ..*self };
        all_gather(group, mine, move |rank| all.part(rank * mine.len(), mine.len())).await;
    }
}
