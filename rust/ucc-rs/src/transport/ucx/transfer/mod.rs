//! Transfers of any length between two ranks, cut into fragments that are one UCX message each.
//!
//! A [`Sender`] lets UCX read the caller's memory, and a [`Receiver`] over TCP reads UCX's.
//! Dropping either ends the transfer at once: nothing writes the memory afterwards, and bytes that
//! are read from it afterwards never complete a receive.

pub(super) mod flow;
pub(crate) mod receiver;
pub(super) mod revocable;
pub(crate) mod sender;
mod window;

use std::future::poll_fn;
use std::task::Poll;

use self::receiver::Receiver;
use self::sender::Sender;

/// A fragment stays in L2 between the kernel's copy and ours. Each costs a few system calls.
/// `make bench-hosts` sets this.
pub(crate) const FRAGMENT: usize = 256 << 10;

/// Runs both halves of an exchange to their ends. If the receiver `may_overwrite` what is being
/// sent, it takes a fragment only once the same bytes have left.
pub(super) async fn exchange(
    mut sender: Sender<'_>,
    mut receiver: Receiver<'_>,
    may_overwrite: bool,
) {
    poll_fn(|context| {
        let has_sent = sender.advance();
        let has_received =
            receiver.advance_to(if may_overwrite { sender.released() } else { usize::MAX });
        if has_sent || has_received {
            context.waker().wake_by_ref();
        }
        if sender.is_done() && receiver.is_done() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
