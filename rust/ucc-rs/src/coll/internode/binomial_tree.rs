//! Binomial-tree broadcast, for short buffers.
//!
//! `ceil(log2(size))` steps. The root sends the buffer once in each.

use super::subgroup::Subgroup;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

pub(super) async fn broadcast(subgroup: Subgroup<'_, impl Tagged>, data: Buffer<'_>, root: usize) {
    let (size, distance) = (subgroup.size(), subgroup.before(root));
    for reached in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
        if distance < reached && distance + reached < size {
            subgroup.send(subgroup.after(reached), data).await;
        } else if (reached..2 * reached).contains(&distance) {
            subgroup.receive(subgroup.before(reached), data).await;
        }
    }
}
