//! The segments of a team's ranks on this host, and where things lie in them.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::Segment;
use super::flag::Bell;
use crate::context::Peer;

/// Words with different writers lie this far apart, because CPUs fetch cache lines in pairs.
const APART: usize = 128;

/// A multiple of the page size on every supported CPU.
const PAGE: usize = 64 << 10;

/// The cache line in front of a slot's outbox, which holds the flag and the signature.
pub(super) const SLOT_HEADER: usize = 64;

/// The bytes that a lane keeps for each rank, to steer their GPUs by.
pub(crate) const DEVICE_ENTRY: usize = 1024;

/// What a sleeping rank wants to be woken for.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Collectives,
    Messages,
}

/// The offsets in a segment: bells, ring counters, two slots, a ring to each rank, and GPUs' pages.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(super) size: usize,
    pub(super) capacity: usize,
    pub(super) crowded: bool,
}

impl Layout {
    /// The layout for `size` ranks, which are `crowded` if they outnumber their cores.
    pub(crate) fn new(size: usize, crowded: bool) -> Self {
        // With a core each, an outbox and a peer's should stay in L2 beside the user's chunk.
        // Where ranks take turns, a round costs context switches, so fewer and larger win.
        let base = if crowded { 1 << 20 } else { 256 << 10 };
        Self { size, capacity: (size * (16 << 10)).clamp(base, 2 << 20), crowded }
    }

    #[cfg(all(test, not(loom)))]
    pub(crate) fn with_capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    fn bell(self, topic: Topic) -> usize {
        topic as usize * APART
    }

    /// Set once the owner has failed a call for which it had lent memory. Peers look at the bell
    /// beside it in every round, so the line is in their caches.
    fn revocation(self) -> usize {
        self.bell(Topic::Collectives) + 8
    }

    /// How far the owner has written in its ring to `peer`.
    pub(super) fn ring_tail(self, peer: usize) -> usize {
        (2 + 2 * peer) * APART
    }

    /// How far the owner has read in `peer`'s ring.
    pub(super) fn ring_head(self, peer: usize) -> usize {
        self.ring_tail(peer) + APART
    }

    pub(super) fn slot(self, index: usize) -> usize {
        self.ring_tail(self.size) + index * (SLOT_HEADER + self.capacity).next_multiple_of(APART)
    }

    /// The bytes that are allocated from the start, which is all that collectives ever use.
    pub(crate) fn fixed_bytes(self) -> usize {
        self.slot(2).next_multiple_of(PAGE)
    }

    /// The address space kept for each ring. Only what is used is ever allocated.
    ///
    /// A long message is fastest if its reader has evicted a line before the writer returns to it,
    /// which takes a ring larger than L2. Many ranks make do with less, to save memory.
    pub(super) fn ring_space(self) -> usize {
        ((4 << 20) / self.size.next_power_of_two()).clamp(512 << 10, 2 << 20)
    }

    pub(super) fn ring(self, peer: usize) -> usize {
        self.fixed_bytes() + peer * self.ring_space()
    }

    /// The offset and the length of a lane's entries for devices.
    pub(crate) fn device_page(self, topic: Topic) -> (usize, usize) {
        let len = (self.size * DEVICE_ENTRY).next_multiple_of(PAGE);
        (self.ring(self.size) + topic as usize * len, len)
    }

    pub(crate) fn len(self) -> usize {
        let (at, len) = self.device_page(Topic::Messages);
        at + len
    }
}

/// One rank of this host.
pub(crate) struct Neighbour {
    pub(crate) segment: Arc<Segment>,
    /// The connection to wake it by, unless it is this process.
    pub(crate) peer: Option<Arc<Peer>>,
}

/// One rank's view of its team on this host. Ranks here count from 0 within the host.
pub(crate) struct Host {
    pub(crate) rank: usize,
    pub(crate) layout: Layout,
    pub(crate) neighbours: Vec<Neighbour>,
}

impl Host {
    pub(super) fn segment(&self, rank: usize) -> &Segment {
        &self.neighbours[rank].segment
    }

    /// Tells the peers that the memory lent for this call is the user's again.
    pub(crate) fn revoke_loan(&self) {
        self.segment(self.rank).flag(self.layout.revocation()).publish(1);
        // Pairs with the fence in `is_any_loan_revoked`: whoever reads what the user writes next
        // also sees the flag.
        fence(Ordering::SeqCst);
    }

    /// Whether what this rank has just read of lent memory may have changed meanwhile.
    pub(crate) fn is_any_loan_revoked(&self) -> bool {
        fence(Ordering::Acquire);
        self.neighbours.iter().any(|other| other.segment.flag(self.layout.revocation()).read() != 0)
    }

    /// Asks to be woken for `topic`, or stops asking.
    pub(crate) fn set_bell(&self, topic: Topic, wanted: bool) {
        self.segment(self.rank).bell(self.layout.bell(topic)).set(wanted);
    }

    /// Wakes those of `ranks` that sleep. Follows every change of a flag that they may wait for.
    pub(crate) fn wake(&self, topic: Topic, ranks: impl IntoIterator<Item = usize>) {
        Bell::after_publishing();
        for rank in ranks {
            let Neighbour { segment, peer } = &self.neighbours[rank];
            if let Some(peer) = peer
                && segment.bell(self.layout.bell(topic)).claim()
            {
                peer.ring();
            }
        }
    }
}
