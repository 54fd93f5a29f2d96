//! The interface that the algorithms between hosts are written against.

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

    /// Sends data to one rank while it receives so many bytes from another. An empty side sends
    /// or awaits nothing. Unlike a message, it starts when first polled, and only one at a time may
    /// send to a rank, or receive from one.
    ///
    /// `consume` gets each arriving fragment with its offset. If it `overwrites` the outgoing bytes
    /// at that offset, it runs only once those have been sent. What arrives is right only once this
    /// has ended, and must not be passed on before.
    fn sendrecv(
        &self,
        class: TagClass,
        outgoing: (usize, Buffer<'_>),
        incoming: (usize, usize),
        overwrites: bool,
        consume: impl FnMut(usize, Buffer<'_>) + Send,
    ) -> impl Future<Output = ()> + Send;
}
