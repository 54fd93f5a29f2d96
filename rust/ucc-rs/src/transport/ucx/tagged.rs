//! The interface that the algorithms between hosts are written against.

use crate::memory::bounce::BounceBuffer;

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
}
