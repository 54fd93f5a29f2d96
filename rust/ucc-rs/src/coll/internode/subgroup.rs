//! Some ranks of a team, and the sends and receives that the algorithms between hosts are made of.

use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// Some ranks of a team, numbered from 0, and the class of their tags.
pub(crate) struct Subgroup<'a, T> {
    pub(crate) transport: &'a T,
    pub(crate) class: TagClass,
    /// Their ranks in the team.
    pub(crate) members: &'a [usize],
    /// This rank's index in `members`.
    pub(crate) rank: usize,
}

impl<T> Clone for Subgroup<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Subgroup<'_, T> {}

impl<T: Tagged> Subgroup<'_, T> {
    pub(crate) fn size(self) -> usize {
        self.members.len()
    }

    /// The `nth` rank after this one, wrapping around.
    pub(super) fn after(self, nth: usize) -> usize {
        (self.rank + nth) % self.size()
    }

    pub(super) fn before(self, nth: usize) -> usize {
        (self.rank + self.size() - nth % self.size()) % self.size()
    }

    /// See [`Tagged::sendrecv`].
    pub(super) async fn sendrecv_with(
        self,
        (to, data): (usize, Buffer<'_>),
        (from, len): (usize, usize),
        overwrites: bool,
        consume: impl FnMut(usize, Buffer<'_>) + Send,
    ) {
        let Self { transport, class, members, .. } = self;
        transport
            .sendrecv(class, (members[to], data), (members[from], len), overwrites, consume)
            .await;
    }

    /// The same, and fills `target`, which lies apart from what is sent.
    pub(super) async fn sendrecv(
        self,
        outgoing: (usize, Buffer<'_>),
        (from, target): (usize, Buffer<'_>),
    ) {
        self.sendrecv_with(outgoing, (from, target.len()), false, target.filler()).await;
    }

    pub(super) async fn send(self, to: usize, data: Buffer<'_>) {
        self.sendrecv((to, data), (to, Buffer::EMPTY)).await;
    }
}
