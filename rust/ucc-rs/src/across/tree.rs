//! Binomial-tree broadcast, for short buffers.
//!
//! `ceil(log2(size))` steps. The root sends the buffer once in each.

use super::{Circle, Wire};
use crate::Buffer;

pub(super) async fn broadcast(circle: Circle<'_, impl Wire>, data: Buffer, root: usize) {
    let (size, distance) = (circle.size(), circle.before(root));
    for reached in (0..size.next_power_of_two().ilog2()).map(|step| 1 << step) {
        if distance < reached && distance + reached < size {
            circle.send(circle.after(reached), data).await;
        } else if (reached..2 * reached).contains(&distance) {
            circle.receive(circle.before(reached), data).await;
        }
    }
}
