//! The interface that the algorithms between hosts are written against.

use super::transfer::FRAGMENT;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;

/// Messages between two ranks keep their order within a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum TagClass {
    /// What ranks tell each other about a call, with the data of a short one.
    Signatures,
    Data,
    /// The two parts of a long point-to-point message.
    MessageHead,
    MessageRest,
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
            // The plainest way, for a transport that has only messages.
            for offset in (0..len.max(data.len())).step_by(FRAGMENT) {
                let (fragment, rest) =
                    (data.window(offset, FRAGMENT), len.saturating_sub(offset).min(FRAGMENT));
                let sent = (!fragment.is_empty())
                    .then(|| self.send(class, to, BounceBuffer::copy_of(fragment)));
                if rest > 0 {
                    consume(offset, self.receive(class, from, rest).await.buffer().part(0, rest));
                }
                if let Some(sent) = sent {
                    sent.await;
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
