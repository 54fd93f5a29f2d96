//! Credits, which bound what a rank must hold of transfers that it is not ready for.
//!
//! Over TCP, UCX empties every socket into memory of its own, whether or not a receive is posted.
//! So the transfers of one class between two ranks are counted as one stream of bytes, and the
//! receiver says how far the sender may go.

use std::collections::HashMap;

use super::FRAGMENT;
use super::window::Window;
use crate::transport::ucx::tagged::TagClass;

/// What all peers together may send unasked. It spares a transfer the wait for its first credit.
const UNASKED: usize = 32 << 20;

/// The most that one peer may send unasked. Half of it is Linux's largest default send buffer, and
/// so as much as can leave within the first round trip.
const UNASKED_EACH: usize = 8 << 20;

/// How far a sender may run ahead within a transfer that its receiver has begun. It fills
/// 10 Gbit/s up to a round trip of 20 ms.
const AHEAD: u64 = 32 << 20;

/// What each peer in a team of `size` may send unasked. At least half of it is always open.
pub(crate) fn allowance(size: usize) -> usize {
    (UNASKED / size).clamp(2 * FRAGMENT, UNASKED_EACH) / FRAGMENT * FRAGMENT
}

/// The streams of one team, by class and peer.
#[derive(Default)]
pub(crate) struct Flows {
    pub(crate) outgoing: HashMap<(TagClass, usize), Outflow>,
    pub(super) incoming: HashMap<(TagClass, usize), Inflow>,
}

#[derive(Default)]
pub(crate) struct Outflow {
    pub(super) sent: u64,
    /// The receiver's last credit.
    pub(crate) limit: u64,
    pub(super) window: Window,
}

impl Outflow {
    pub(super) fn has_credit(&self, len: usize, allowance: usize) -> bool {
        self.sent + len as u64 <= self.limit.max(allowance as u64)
    }
}

#[derive(Default)]
pub(super) struct Inflow {
    /// Where the next transfer begins.
    pub(super) reserved: u64,
    /// How far receives have been posted.
    pub(super) posted: u64,
    pub(super) received: u64,
    limit: u64,
    pub(super) window: Window,
}

impl Inflow {
    /// The new limit to tell the sender, if one is due.
    pub(super) fn credit(&mut self, allowance: usize) -> Option<u64> {
        let (allowance, reserved, received) = (allowance as u64, self.reserved, self.received);
        let (old, begun) = (self.limit.max(allowance), reserved.min(received + AHEAD));
        // A credit is a message, so each must be worth one.
        let holds_up = old < begun && (begun == reserved || begun - old >= AHEAD / 4);
        let is_due = holds_up || old < received + allowance / 2;
        is_due.then(|| {
            self.limit = begun.max(received + allowance);
            self.limit
        })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn a_sender_is_never_stuck_and_never_far_ahead(
            size in 2..5000usize,
            lens in prop::collection::vec(prop_oneof![1..300_000u64, 1..100_000_000u64], 1..12),
        ) {
            let (allowance, mut inflow, mut outflow) = (allowance(size), Inflow::default(), Outflow::default());
            let mut credits = 0;
            for &len in &lens {
                prop_assert!(outflow.has_credit(allowance / 2, allowance));
                prop_assert!(!outflow.has_credit(allowance + 1, allowance));
                inflow.reserved += len;
                loop {
                    if let Some(limit) = inflow.credit(allowance) {
                        prop_assert!(limit > outflow.limit && limit <= inflow.received + AHEAD);
                        (outflow.limit, credits) = (limit, credits + 1);
                    }
                    let fragment = (inflow.reserved - inflow.received).min(FRAGMENT as u64);
                    if fragment == 0 {
                        break;
                    }
                    prop_assert!(outflow.has_credit(fragment as usize, allowance));
                    outflow.sent += fragment;
                    inflow.received += fragment;
                }
            }
            prop_assert!(credits <= 3 * lens.len() as u64 + inflow.received / (4 << 20));
        }
    }
}
