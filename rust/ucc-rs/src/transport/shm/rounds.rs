//! The interface that the algorithms within a host are written against.

use crate::call::signature::Signature;
use crate::memory::buffer::Buffer;

/// What the ranks' flags say about one round.
#[derive(Clone, Copy, Default)]
pub(crate) struct Round {
    /// Whether it is a step's first round, which carries signatures.
    pub(crate) has_signatures: bool,
    /// Whether any rank has more rounds to go, has published an export, or has published data.
    pub(crate) has_more: bool,
    pub(crate) has_export: bool,
    pub(crate) has_data: bool,
    /// Whether any has told a lateness other than zero.
    pub(crate) has_lateness: bool,
}

/// A transport on which, in each round, every rank publishes one send slot for all to read.
pub(crate) trait Rounds {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// The most bytes that a send slot holds: at least a cache line for each rank.
    fn capacity(&self) -> usize;

    /// Whether ranks take turns on the cores, and so empty each other's caches between rounds.
    fn is_oversubscribed(&self) -> bool;

    /// The next round's send slot. It may be filled while the last round's peers' slots are being read,
    /// except that between two ranks, each byte of it may overwrite that byte of the peer's slot.
    fn send_slot(&self, bytes: usize) -> Buffer<'_>;

    /// Takes the next round's send slot and fills it, where no data comes the other way.
    fn fill_one_way(&mut self, data: Buffer<'_>);

    /// Follows each such round, when it is over. The next will probably have `bytes` bytes.
    fn expect_one_way(&mut self, bytes: usize);

    /// Ends this rank's use of the peers' slots, and publishes its send slot (empty, if none was taken).
    fn publish(&mut self, has_more: bool);

    /// Whether this step's first round is published already, and has not been waited for.
    fn has_head_start(&self) -> bool;

    /// Waits for every rank to publish. Algorithms call `agree::collect`, which also judges the round.
    async fn wait(&mut self) -> Round;

    /// A rank's signature, if the last round was signed.
    fn signature(&self, rank: usize) -> Signature;

    /// What another rank published in the last round.
    fn peer_slot(&self, rank: usize) -> Buffer<'_>;
}
