//! The interface that the algorithms within a host are written against.

use crate::call::signature::Disagreement;
use crate::memory::buffer::Buffer;

pub(crate) type Agreed<T = ()> = Result<T, Disagreement>;

/// A transport on which, in each round, every rank publishes one send slot for all to read.
pub(crate) trait Rounds {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// The most bytes that a send slot holds: at least a cache line for each rank.
    fn capacity(&self) -> usize;

    /// Whether ranks take turns on the cores, which makes a round expensive.
    fn is_oversubscribed(&self) -> bool;

    /// The next round's send slot. It may be filled while the last round's peers' slots are being read,
    /// except that between two ranks, each byte of it may overwrite that byte of the peer's slot.
    fn send_slot(&self, bytes: usize) -> Buffer<'_>;

    /// Takes the next round's send slot and fills it, where no data comes the other way.
    fn fill_one_way(&mut self, data: Buffer<'_>);

    /// Ends this rank's use of the peers' slots, and publishes its send slot (empty, if none was taken).
    fn publish(&mut self, has_more: bool);

    /// Waits for every rank to publish, and tells whether any of them has more.
    async fn collect(&mut self) -> Agreed<bool>;

    /// What another rank published in the round last collected.
    fn peer_slot(&self, rank: usize) -> Buffer<'_>;
}
