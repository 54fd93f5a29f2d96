//! The interface that the algorithms between hosts are written against.

use std::collections::VecDeque;

use futures_lite::future::yield_now;

use super::transfer::{FRAGMENT, WINDOW};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;

/// Messages between two ranks keep their order within a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum TagClass {
    /// What ranks tell each other about a call, with the data of a short one.
    Signatures,
    Data,
}

/// Messages between the ranks of a team. Transfers start when made, not when first polled.
///
/// Nothing here fails. A transfer with a lost peer stays pending, and the team finds the cause.
pub(crate) trait Tagged: Sync {
    /// Ends with the bounce buffer that was sent, or that has been received.
    type Request: Future<Output = BounceBuffer> + Send;

    fn send(&self, class: TagClass, to: usize, bounce: BounceBuffer) -> Self::Request;

    /// Receives a message of at most `len` bytes.
    fn receive(&self, class: TagClass, from: usize, len: usize) -> Self::Request;

    /// Sends `data` to rank `to` while it receives `len` bytes from rank `from`. An empty side sends
    /// or awaits nothing. Unlike a message, it starts when first polled, and only one at a time may
    /// send to a rank, or receive from one.
    ///
    /// `consume` gets each arriving fragment with its offset. By then the bytes of `data` at that
    /// offset have been sent, so it may overwrite them. What arrives is right only once this has
    /// ended, and must not be passed on before.
    fn sendrecv_with(
        &self,
        class: TagClass,
        (to, data): (usize, Buffer<'_>),
        (from, len): (usize, usize),
        mut consume: impl FnMut(usize, Buffer<'_>) + Send,
    ) -> impl Future<Output = ()> + Send {
        async move {
            let mut offsets = (0..len.max(data.len())).step_by(FRAGMENT);
            let mut in_flight = VecDeque::new();
            loop {
                for offset in offsets.by_ref().take(WINDOW - in_flight.len()) {
                    let (fragment, rest) =
                        (data.window(offset, FRAGMENT), len.saturating_sub(offset));
                    let received =
                        (rest > 0).then(|| self.receive(class, from, rest.min(FRAGMENT)));
                    let sent = (!fragment.is_empty())
                        .then(|| self.send(class, to, BounceBuffer::copy_of(fragment)));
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
    }

    /// As [`Self::sendrecv_with`], and fills `target`, which lies apart from `data`.
    fn sendrecv(
        &self,
        class: TagClass,
        to: (usize, Buffer<'_>),
        (from, target): (usize, Buffer<'_>),
    ) -> impl Future<Output = ()> + Send {
        let fill =
            move |at, fragment: Buffer<'_>| target.part(at, fragment.len()).copy_from(fragment);
        self.sendrecv_with(class, to, (from, target.len()), fill)
    }
}
