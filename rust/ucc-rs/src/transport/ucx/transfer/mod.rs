//! Transfers of any length between two ranks, cut into fragments that are one UCX message each.
//!
//! A [`Sender`] lets UCX read the caller's memory, and a [`Receiver`] over TCP lets it write there.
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
use crate::memory::buffer::Buffer;

/// A fragment stays in L2 between the kernel's copy and ours. Each costs a few system calls.
/// `make bench-hosts` sets this.
pub(crate) const FRAGMENT: usize = 256 << 10;

/// Runs both halves of an exchange to their ends. With `consume`, which may overwrite what is being
/// sent, a fragment is received only once the same bytes have left.
pub(super) async fn exchange(
    mut sender: Sender<'_>,
    mut receiver: Receiver<'_>,
    mut consume: Option<impl FnMut(usize, Buffer<'_>)>,
) {
    poll_fn(|context| {
        let has_sent = sender.advance();
        let has_received = match &mut consume {
            Some(consume) => receiver.advance_with(sender.released(), consume),
            None => receiver.advance(),
        };
        if has_sent || has_received {
            context.waker().wake_by_ref();
        }
        if sender.is_done() && receiver.is_done() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
