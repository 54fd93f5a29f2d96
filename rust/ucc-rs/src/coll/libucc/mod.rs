//! Collectives through libucc, as futures that may be dropped at any point.
//!
//! libucc cannot cancel anything. So it is only ever shown memory of our own, and a call that is
//! dropped or fails leaves that memory, the request and the team to libucc for good.

pub(crate) mod adapter;
mod arguments;
mod communicator;
pub(crate) mod library;
pub(super) mod reduction;
mod staging;
mod team;
#[cfg(all(test, not(loom)))]
mod tests;

use crate::memory::buffer::Buffer;

/// How the ranks of a new communicator reach each other before libucc can connect them.
pub(crate) trait OutOfBand {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Fills `all` with every rank's `mine`, in rank order. All ranks pass the same length.
    fn all_gather(&self, mine: Buffer<'_>, all: Buffer<'_>) -> impl Future<Output = ()> + Send;
}
