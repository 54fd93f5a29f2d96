//! The transport of the algorithms between hosts, and the one way in which they use it.

use std::collections::VecDeque;

use crate::Buffer;
use crate::parcel::Parcel;
use crate::progress::pause;

/// Long transfers go in pieces that stay in L2 between being staged and being sent.
pub(super) const PIECE: usize = 128 << 10;

/// The pieces in flight each way, which hide the round trip that each begins with on RDMA.
const WINDOW: usize = 2;

/// Messages between two ranks keep their order within a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Channel {
    /// What ranks tell each other about a call, with the data of a short one.
    Signatures,
    Data,
}

/// Messages between the ranks of a team. Transfers start when made, not when first polled.
///
/// Nothing here fails. A transfer with a lost peer stays pending, and the team finds the cause.
pub(crate) trait Wire: Sync {
    /// Ends with the parcel that was sent, or that has been received.
    type Transfer: Future<Output = Parcel> + Send;

    fn send(&self, channel: Channel, to: usize, parcel: Parcel) -> Self::Transfer;

    /// Receives a message of at most `len` bytes.
    fn receive(&self, channel: Channel, from: usize, len: usize) -> Self::Transfer;
}

/// Some ranks of a team, numbered from 0, on one channel.
pub(crate) struct Circle<'a, W> {
    pub(crate) wire: &'a W,
    pub(crate) channel: Channel,
    pub(crate) members: &'a [usize],
    /// This rank's place in `members`.
    pub(crate) rank: usize,
}

impl<W> Clone for Circle<'_, W> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<W> Copy for Circle<'_, W> {}

impl<W: Wire> Circle<'_, W> {
    pub(crate) fn size(self) -> usize {
        self.members.len()
    }

    /// The rank `steps` places on, round the circle.
    pub(super) fn after(self, steps: usize) -> usize {
        (self.rank + steps) % self.size()
    }

    pub(super) fn before(self, steps: usize) -> usize {
        (self.rank + self.size() - steps % self.size()) % self.size()
    }

    /// Sends `data` to rank `to` while it receives `len` bytes from rank `from`.
    ///
    /// `sink` gets each arriving piece with its offset. By then the bytes of `data` at that offset
    /// have been sent, so it may overwrite them. An empty side sends or awaits nothing.
    pub(super) async fn trade(
        self,
        (to, data): (usize, Buffer),
        (from, len): (usize, usize),
        mut sink: impl FnMut(usize, Buffer),
    ) {
        let mut offsets = (0..len.max(data.len())).step_by(PIECE);
        let mut in_flight = VecDeque::new();
        loop {
            for offset in offsets.by_ref().take(WINDOW - in_flight.len()) {
                let (piece, expected) = (data.window(offset, PIECE), len.saturating_sub(offset));
                let received = (expected > 0).then(|| {
                    self.wire.receive(self.channel, self.members[from], expected.min(PIECE))
                });
                let sent = (!piece.is_empty()).then(|| {
                    self.wire.send(self.channel, self.members[to], Parcel::copy_of(piece))
                });
                in_flight.push_back((offset, received, sent));
            }
            let Some((offset, received, sent)) = in_flight.pop_front() else { return };
            if let Some(received) = received {
                sink(offset, received.await.buffer().part(0, (len - offset).min(PIECE)));
            }
            if let Some(sent) = sent {
                sent.await;
            }
            if !in_flight.is_empty() {
                pause().await;
            }
        }
    }

    /// A [`trade`](Self::trade) that fills `target`.
    pub(super) async fn swap(self, to: (usize, Buffer), (from, target): (usize, Buffer)) {
        let fill = |offset, piece: Buffer| target.part(offset, piece.len()).copy_from(piece);
        self.trade(to, (from, target.len()), fill).await;
    }

    pub(super) async fn send(self, to: usize, data: Buffer) {
        self.swap((to, data), (to, Buffer::EMPTY)).await;
    }

    pub(super) async fn receive(self, from: usize, target: Buffer) {
        self.swap((from, Buffer::EMPTY), (from, target)).await;
    }
}

/// A local copy that lets other calls have their turn.
pub(super) async fn copy(target: Buffer, source: Buffer) {
    for offset in (0..target.len()).step_by(PIECE) {
        if offset > 0 {
            pause().await;
        }
        target.window(offset, PIECE).copy_from(source.window(offset, PIECE));
    }
}
