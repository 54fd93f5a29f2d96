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

/// The last fragment is a copy. Where that would take longer than one more message, it is cut down
/// to between one and two of these.
const TAIL: usize = 8 << 10;

/// The length of the next fragment, with `rest` bytes to go. Each begins at a multiple of [`TAIL`],
/// so none cuts an element.
fn fragment_len(rest: usize) -> usize {
    match rest {
        _ if rest > FRAGMENT => FRAGMENT,
        _ if rest >= FRAGMENT / 2 => (rest / TAIL - 1) * TAIL,
        _ => rest,
    }
}

/// Runs both halves of an exchange to their ends. If the receiver `overwrites` what is being
/// sent, it takes a fragment only once the same bytes have left.
pub(super) async fn exchange(mut sender: Sender<'_>, mut receiver: Receiver<'_>, overwrites: bool) {
    poll_fn(|context| {
        let has_sent = sender.advance();
        let has_received =
            receiver.advance_to(if overwrites { sender.released() } else { usize::MAX });
        if has_sent || has_received {
            context.waker().wake_by_ref();
        }
        if sender.is_done() && receiver.is_done() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(500))]

        #[test]
        fn fragments_are_aligned_and_the_copied_one_is_short(len in 1..5 * FRAGMENT) {
            let (mut at, mut last) = (0, 0);
            while at < len {
                last = fragment_len(len - at);
                prop_assert!(at % TAIL == 0 && (1..=FRAGMENT).contains(&last));
                at += last;
            }
            prop_assert_eq!(at, len);
            prop_assert!(last < FRAGMENT / 2);
        }
    }
}
