//! Binomial-tree broadcast, for short buffers.
//!
//! `ceil(log2(size))` steps. The root sends the buffer once in each.

use super::subgroup::Subgroup;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

pub(super) async fn broadcast(group: Subgroup<'_, impl Tagged>, data: Buffer<'_>, root: usize) {
    let (size, distance) = (group.size(), group.before(root));
    for reached in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
        if distance < reached && distance + reached < size {
            group.send(group.after(reached), data).await;
        } else if (reached..2 * reached).contains(&distance) {
            group.recv(group.before(reached), data).await;
        }
    }
}
