//! Some ranks of a team, and the sends and receives that the algorithms between hosts are made of.

use std::collections::VecDeque;

use futures_lite::future::yield_now;

use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// A long transfer is cut into messages of this size, which stay in L2 between being copied to a
/// bounce buffer and being sent.
const FRAGMENT: usize = 128 << 10;

/// The fragments in flight each way, which hide the round trip that each begins with on RDMA.
const WINDOW: usize = 2;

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

    /// Sends `data` to rank `to` while it receives `len` bytes from rank `from`.
    ///
    /// `consume` gets each arriving fragment with its offset. By then the bytes of `data` at that
    /// offset have been sent, so it may overwrite them. An empty side sends or awaits nothing.
    pub(super) async fn sendrecv_with(
        self,
        (to, data): (usize, Buffer<'_>),
        (from, len): (usize, usize),
        mut consume: impl FnMut(usize, Buffer<'_>),
    ) {
        let Self { transport, class, members, .. } = self;
        let mut offsets = (0..len.max(data.len())).step_by(FRAGMENT);
        let mut in_flight = VecDeque::new();
        loop {
            for offset in offsets.by_ref().take(WINDOW - in_flight.len()) {
                let (fragment, rest) = (data.window(offset, FRAGMENT), len.saturating_sub(offset));
                let received =
                    (rest > 0).then(|| transport.receive(class, members[from], rest.min(FRAGMENT)));
                let sent = (!fragment.is_empty())
                    .then(|| transport.send(class, members[to], BounceBuffer::copy_of(fragment)));
                in_flight.push_back((offset, received, sent));
            }
            let Some((offset, received, sent)) = in_flight.pop_front() else { return };
            if let Some(received) = received {
                consume(offset, received.await.buffer().part(0, (len - offset).min(FRAGMENT)));
            }
            if let Some(sent) = sent {
                sent.await;
            }
            if !in_flight.is_empty() {
                yield_now().await;
            }
        }
    }

    /// Sends as [`Self::sendrecv_with`] does, and fills `target` with what arrives.
    pub(super) async fn sendrecv(
        self,
        to: (usize, Buffer<'_>),
        (from, target): (usize, Buffer<'_>),
    ) {
        let fill = |at, fragment: Buffer<'_>| target.part(at, fragment.len()).copy_from(fragment);
        self.sendrecv_with(to, (from, target.len()), fill).await;
    }

    pub(super) async fn send(self, to: usize, data: Buffer<'_>) {
        self.sendrecv((to, data), (to, Buffer::EMPTY)).await;
    }

    pub(super) async fn recv(self, from: usize, target: Buffer<'_>) {
        self.sendrecv((from, Buffer::EMPTY), (from, target)).await;
    }
}

/// A local copy, one fragment to a poll, so that other teams get their turn.
pub(super) async fn copy(target: Buffer<'_>, source: Buffer<'_>) {
    for offset in (0..target.len()).step_by(FRAGMENT) {
        if offset > 0 {
            yield_now().await;
        }
        target.window(offset, FRAGMENT).copy_from(source.window(offset, FRAGMENT));
    }
}

/// A copy of `parts`, end to end.
pub(super) fn concat(parts: &[Buffer]) -> BounceBuffer {
    let lens = || parts.iter().map(|part| part.len());
    let packed = BounceBuffer::new(lens().sum());
    packed.buffer().split(lens()).iter().zip(parts).for_each(|(to, &from)| to.copy_from(from));
    packed
}
