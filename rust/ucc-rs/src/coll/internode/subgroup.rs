//! The ranks that an algorithm between hosts runs on, and how they send to each other.

use std::collections::VecDeque;

use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::progress::task::pause;
use crate::transport::ucx::tagged::{Channel, Tagged};

/// Long transfers go in fragments that stay in L2 between being staged and being sent.
pub(super) const FRAGMENT: usize = 128 << 10;

/// The fragments in flight each way, which hide the round trip that each begins with on RDMA.
const WINDOW: usize = 2;

/// Some ranks of a team, numbered from 0, on one channel.
pub(crate) struct Subgroup<'a, W> {
    pub(crate) transport: &'a W,
    pub(crate) channel: Channel,
    pub(crate) members: &'a [usize],
    /// This rank's place in `members`.
    pub(crate) rank: usize,
}

impl<W> Clone for Subgroup<'_, W> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<W> Copy for Subgroup<'_, W> {}

impl<W: Tagged> Subgroup<'_, W> {
    pub(crate) fn size(self) -> usize {
        self.members.len()
    }

    /// The rank `steps` places on, round the subgroup.
    pub(super) fn after(self, steps: usize) -> usize {
        (self.rank + steps) % self.size()
    }

    pub(super) fn before(self, steps: usize) -> usize {
        (self.rank + self.size() - steps % self.size()) % self.size()
    }

    /// Sends `data` to rank `to` while it receives `len` bytes from rank `from`.
    ///
    /// `sink` gets each arriving fragment with its offset. By then the bytes of `data` at that offset
    /// have been sent, so it may overwrite them. An empty side sends or awaits nothing.
    pub(super) async fn sendrecv_with(
        self,
        (to, data): (usize, Buffer<'_>),
        (from, len): (usize, usize),
        mut sink: impl FnMut(usize, Buffer<'_>),
    ) {
        let mut offsets = (0..len.max(data.len())).step_by(FRAGMENT);
        let mut in_flight = VecDeque::new();
        loop {
            for offset in offsets.by_ref().take(WINDOW - in_flight.len()) {
                let (fragment, expected) =
                    (data.window(offset, FRAGMENT), len.saturating_sub(offset));
                let received = (expected > 0).then(|| {
                    self.transport.receive(self.channel, self.members[from], expected.min(FRAGMENT))
                });
                let sent = (!fragment.is_empty()).then(|| {
                    self.transport.send(
                        self.channel,
                        self.members[to],
                        BounceBuffer::copy_of(fragment),
                    )
                });
                in_flight.push_back((offset, received, sent));
            }
            let Some((offset, received, sent)) = in_flight.pop_front() else { return };
            if let Some(received) = received {
                sink(offset, received.await.buffer().part(0, (len - offset).min(FRAGMENT)));
            }
            if let Some(sent) = sent {
                sent.await;
            }
            if !in_flight.is_empty() {
                pause().await;
            }
        }
    }

    /// A [`sendrecv_with`](Self::trade) that fills `target`.
    pub(super) async fn sendrecv(
        self,
        to: (usize, Buffer<'_>),
        (from, target): (usize, Buffer<'_>),
    ) {
        let fill =
            |offset, fragment: Buffer| target.part(offset, fragment.len()).copy_from(fragment);
        self.sendrecv_with(to, (from, target.len()), fill).await;
    }

    pub(super) async fn send(self, to: usize, data: Buffer<'_>) {
        self.sendrecv((to, data), (to, Buffer::EMPTY)).await;
    }

    pub(super) async fn receive(self, from: usize, target: Buffer<'_>) {
        self.sendrecv((from, Buffer::EMPTY), (from, target)).await;
    }
}

/// A local copy that lets other calls have their turn.
pub(super) async fn copy(target: Buffer<'_>, source: Buffer<'_>) {
    for offset in (0..target.len()).step_by(FRAGMENT) {
        if offset > 0 {
            pause().await;
        }
        target.window(offset, FRAGMENT).copy_from(source.window(offset, FRAGMENT));
    }
}
