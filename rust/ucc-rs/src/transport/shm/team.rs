//! The segments of a team's ranks on this host, and where things lie in them.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::flag::Doorbell;
use crate::memory::segment::Segment;
use crate::transport::LaneKind;
use crate::transport::local::connection::Connection;

/// Words with different writers lie this far apart, because CPUs fetch cache lines in pairs.
const APART: usize = 128;

/// A multiple of the page size on every supported CPU.
const PAGE: usize = 64 << 10;

/// The cache line in front of a slot's data, which holds the flag and the signature.
pub(super) const SLOT_HEADER: usize = 64;

/// The bytes for each rank in a lane's signal pad, through which GPUs synchronise.
pub(crate) const DEVICE_ENTRY: usize = 1024;

/// A segment's offsets: doorbells, ring counters, two slots, a ring to each rank, and signal pads.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(super) size: usize,
    pub(super) capacity: usize,
    pub(super) oversubscribed: bool,
}

impl Layout {
    /// The layout for `size` ranks, which are `oversubscribed` if they outnumber their cores.
    pub(crate) fn new(size: usize, oversubscribed: bool) -> Self {
        // With a core each, a send slot and a peer's should stay in L2 beside the user's chunk.
        // Where ranks take turns, a round costs context switches, so fewer and larger win.
        let base = if oversubscribed { 1 << 20 } else { 256 << 10 };
        Self { size, capacity: (size * (16 << 10)).clamp(base, 2 << 20), oversubscribed }
    }

    #[cfg(all(test, not(loom)))]
    pub(crate) fn with_capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    fn doorbell(self, lane: LaneKind) -> usize {
        lane as usize * APART
    }

    /// Set once the owner has failed a call for which it had exported memory. Peers read the
    /// doorbell beside it in every round, so the line is in their caches.
    fn revocation(self) -> usize {
        self.doorbell(LaneKind::Collectives) + 8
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

    /// The offset and the length of a lane's signal pad.
    pub(crate) fn device_page(self, lane: LaneKind) -> (usize, usize) {
        let len = (self.size * DEVICE_ENTRY).next_multiple_of(PAGE);
        (self.ring(self.size) + lane as usize * len, len)
    }

    pub(crate) fn len(self) -> usize {
        let (at, len) = self.device_page(LaneKind::Messages);
        at + len
    }
}

/// One rank of this host.
pub(crate) struct Member {
    pub(crate) segment: Arc<Segment>,
    /// The connection to wake it by, unless it is this process.
    pub(crate) peer: Option<Arc<Connection>>,
}

/// One rank's view of its team on this host. Ranks here count from 0 within the host.
pub(crate) struct ShmTeam {
    pub(crate) rank: usize,
    pub(crate) layout: Layout,
    pub(crate) members: Vec<Member>,
}

impl ShmTeam {
    pub(super) fn segment(&self, rank: usize) -> &Segment {
        &self.members[rank].segment
    }

    /// Tells the peers that the memory exported for this call is the user's again.
    pub(crate) fn revoke_export(&self) {
        self.segment(self.rank).flag(self.layout.revocation()).publish(1);
        // Pairs with the fence in `is_any_export_revoked`: whoever reads what the user writes next
        // also sees the flag.
        fence(Ordering::SeqCst);
    }

    /// Whether what this rank has just read of exported memory may have changed meanwhile.
    pub(crate) fn is_any_export_revoked(&self) -> bool {
        fence(Ordering::Acquire);
        self.members.iter().any(|other| other.segment.flag(self.layout.revocation()).read() != 0)
    }

    /// Asks to be woken for `lane`, or stops asking.
    pub(crate) fn set_doorbell(&self, lane: LaneKind, wanted: bool) {
        self.segment(self.rank).doorbell(self.layout.doorbell(lane)).set(wanted);
    }

    /// Wakes those of `ranks` that sleep. Follows every change of a flag that they may wait for.
    pub(crate) fn wake(&self, lane: LaneKind, ranks: impl IntoIterator<Item = usize>) {
        Doorbell::after_publishing();
        for rank in ranks {
            let Member { segment, peer } = &self.members[rank];
            if let Some(peer) = peer
                && segment.doorbell(self.layout.doorbell(lane)).claim()
            {
                peer.notify();
            }
        }
    }
}
