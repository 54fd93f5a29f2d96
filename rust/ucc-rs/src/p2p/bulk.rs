//! Long messages from host memory to another host, which bypass the frames.
//!
//! Such a message is two transfers. Its *head* follows its offer at once, so that the link is busy
//! while the answer travels. The *rest* follows when a receive has accepted the message. A head is
//! sent only while the pair has no other long send, and only over TCP.

use std::sync::Arc;

use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::TagClass::{MessageHead, MessageRest};
use crate::transport::ucx::team::UcxTeam;
use crate::transport::ucx::transfer::receiver::Receiver;
use crate::transport::ucx::transfer::sender::Sender;

/// One end of such a message: its head, and its rest.
pub(super) enum Bulk<'a> {
    /// A send has no rest once its receiver has turned it down.
    Send(Sender<'a>, Option<Sender<'a>>),
    Receive(Receiver<'a>, Receiver<'a>),
}

fn split<'a>(ucx: &UcxTeam, data: Buffer<'a>, has_head: bool) -> (Buffer<'a>, Buffer<'a>) {
    let len = if has_head { ucx.longest_head() } else { 0 };
    (data.window(0, len), data.window(len, usize::MAX))
}

/// Receives and drops the head of a message of `len` bytes whose receive has no use for it.
pub(super) fn drop_head(ucx: &Arc<UcxTeam>, peer: usize, len: usize) -> Receiver<'static> {
    Receiver::new(ucx, MessageHead, (peer, len.min(ucx.longest_head())), |_, _| ())
}

impl<'a> Bulk<'a> {
    pub(super) fn send(ucx: &Arc<UcxTeam>, peer: usize, data: Buffer<'a>, has_head: bool) -> Self {
        let (head, rest) = split(ucx, data, has_head);
        Self::Send(
            Sender::new(ucx, MessageHead, peer, head),
            Some(Sender::new(ucx, MessageRest, peer, rest)),
        )
    }

    pub(super) fn receive(
        ucx: &Arc<UcxTeam>,
        peer: usize,
        data: Buffer<'a>,
        has_head: bool,
    ) -> Self {
        let (head, rest) = split(ucx, data, has_head);
        Self::Receive(
            Receiver::filling(ucx, MessageHead, peer, head),
            Receiver::filling(ucx, MessageRest, peer, rest),
        )
    }

    pub(super) fn cancel_rest(&mut self) {
        if let Self::Send(_, rest) = self {
            *rest = None;
        }
    }

    /// Moves about one fragment, of a send's rest only if `is_accepted`. True if anything moved.
    pub(super) fn advance(&mut self, is_accepted: bool) -> bool {
        match self {
            Self::Send(head, Some(rest)) if head.is_done() && is_accepted => rest.advance(),
            Self::Send(head, _) => head.advance(),
            Self::Receive(head, rest) => head.advance() | rest.advance(),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        match self {
            Self::Send(head, rest) => head.is_done() && rest.as_ref().is_none_or(Sender::is_done),
            Self::Receive(head, rest) => head.is_done() && rest.is_done(),
        }
    }
}
