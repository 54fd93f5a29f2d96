//! The segments of a team's ranks on this host, and where things lie in them.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::flag::Doorbell;
use crate::call::arrivals::Arrivals;
use crate::memory::buffer::Buffer;
use crate::memory::segment::Segment;
use crate::progress::sleep_word::SleepWord;
use crate::transport::LaneKind;
use crate::transport::local::connection::Connection;

/// Words with different writers lie this far apart, because CPUs fetch cache lines in pairs.
const APART: usize = 128;

/// A multiple of the page size on every supported CPU.
const PAGE: usize = 64 << 10;

/// The cache line in front of a slot's data, which holds the flag and the signature.
pub(super) const SLOT_HEADER: usize = 64;

/// The most bytes that a slot holds.
pub(super) const MOST_CAPACITY: usize = 2 << 20;

/// The bytes for each rank in a lane's signal pad, through which GPUs synchronise.
pub(crate) const DEVICE_ENTRY: usize = 1024;

/// What a team's ranks on one host have agreed about it. Every size that they share follows from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostConfig {
    /// Whether they take turns on the cores, which makes a round expensive.
    pub(crate) is_oversubscribed: bool,
    /// The bytes of the smallest L2 cache among them.
    pub(crate) level2: usize,
    /// How many threads each can spread a long call over.
    pub(crate) threads: usize,
    /// Whether their rounds share a thread with the network's progress.
    pub(crate) uses_network: bool,
}

impl HostConfig {
    /// The bytes that a core should work on between two flags. Two such chunks in slots, and the
    /// user's part of them, leave most of L2 to the user. Fewer would not earn back the flags.
    pub(crate) fn chunk(self) -> usize {
        (self.level2 / 16).max(64 << 10)
    }

    #[cfg(all(test, not(loom)))]
    pub(crate) fn for_tests(is_oversubscribed: bool) -> Self {
        Self { is_oversubscribed, level2: 1 << 20, threads: 1, uses_network: false }
    }
}

/// A segment's offsets: doorbells, ring counters, two slots, a ring to each rank, and signal pads.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(super) size: usize,
    pub(super) capacity: usize,
    pub(crate) host: HostConfig,
}

impl Layout {
    pub(crate) fn new(size: usize, host: HostConfig) -> Self {
        // A round costs more with each rank, and far more if it takes context switches.
        let chunks = match size {
            _ if host.is_oversubscribed => 16,
            _ if host.uses_network => 4,
            ..=2 => 1,
            _ => 2,
        };
        let capacity = (host.chunk() * chunks).max(size * (16 << 10));
        Self { size, capacity: (capacity * host.threads).min(MOST_CAPACITY), host }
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

    fn sleep_word(self, lane: LaneKind) -> usize {
        self.doorbell(lane) + 16
    }

    /// One more than the CPU on which the owner last drove `lane`.
    fn last_cpu(self, lane: LaneKind) -> usize {
        self.doorbell(lane) + 24
    }

    /// Where a host's leader leaves the whole team's [`Arrivals`], in a line of their own.
    fn arrivals(self) -> usize {
        self.doorbell(LaneKind::Collectives) + APART / 2
    }

    /// Set once the owner has allocated its ring to `peer`.
    pub(super) fn ring_exists(self, peer: usize) -> usize {
        (2 + 2 * peer) * APART
    }

    /// How far the owner has read in `peer`'s ring.
    pub(super) fn ring_head(self, peer: usize) -> usize {
        self.ring_exists(peer) + APART
    }

    pub(super) fn slot(self, index: usize) -> usize {
        self.ring_exists(self.size) + index * (SLOT_HEADER + self.capacity).next_multiple_of(APART)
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
        (4 * self.host.level2 / self.size.next_power_of_two().max(2)).clamp(512 << 10, 4 << 20)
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
    #[inline]
    pub(super) fn segment(&self, rank: usize) -> &Segment {
        &self.members[rank].segment
    }

    /// The team's [`Arrivals`] as `rank` has heard them. It writes them between two rounds of a
    /// call, and the others read them between the last and their next call.
    pub(crate) fn team_arrivals(&self, rank: usize) -> Buffer<'_> {
        self.segment(rank).buffer(self.layout.arrivals(), size_of::<Arrivals>())
    }

    /// Tells the peers that the memory exported for this call is the user's again.
    pub(crate) fn revoke_export(&self) {
        self.segment(self.rank).flag(self.layout.revocation()).publish(1);
        // Pairs with the fence in `is_export_revoked`: whoever reads what the user writes next
        // also sees the flag.
        fence(Ordering::SeqCst);
    }

    /// Whether what this rank has just read of exported memory may have changed meanwhile.
    pub(crate) fn is_any_export_revoked(&self) -> bool {
        (0..self.layout.size).any(|rank| self.is_export_revoked(rank))
    }

    /// The same for what `rank` has exported.
    pub(crate) fn is_export_revoked(&self, rank: usize) -> bool {
        fence(Ordering::Acquire);
        self.segment(rank).flag(self.layout.revocation()).read() != 0
    }

    pub(crate) fn sleep_word(&self, lane: LaneKind) -> SleepWord {
        let segment = self.members[self.rank].segment.clone();
        SleepWord { segment, offset: self.layout.sleep_word(lane) }
    }

    /// Tells the peers on which CPU this thread drives `lane`, and returns what they read.
    #[inline]
    fn publish_cpu(&self, lane: LaneKind) -> u64 {
        // SAFETY: it only reads the thread's state.
        let cpu = (unsafe { libc::sched_getcpu() } + 1) as u64;
        let flag = self.segment(self.rank).flag(self.layout.last_cpu(lane));
        if flag.read() != cpu {
            flag.publish(cpu);
        }
        cpu
    }

    /// Whether another rank last ran on this thread's CPU, and so may be waiting for it.
    pub(crate) fn is_cpu_shared(&self, lane: LaneKind) -> bool {
        let (cpu, at) = (self.publish_cpu(lane), self.layout.last_cpu(lane));
        let is_here = |rank| rank != self.rank && self.segment(rank).flag(at).read() == cpu;
        cpu != 0 && (0..self.layout.size).any(is_here)
    }

    /// Asks to be woken for `lane`, or stops asking.
    pub(crate) fn set_doorbell(&self, lane: LaneKind, wanted: bool) {
        self.segment(self.rank).doorbell(self.layout.doorbell(lane)).set(wanted);
    }

    /// Wakes those of `ranks` that sleep. Follows every change of a flag that they may wait for.
    #[inline]
    pub(crate) fn wake(&self, lane: LaneKind, ranks: impl IntoIterator<Item = usize>) {
        self.publish_cpu(lane);
        Doorbell::after_publishing();
        for rank in ranks {
            let Member { segment, peer } = &self.members[rank];
            if let Some(peer) = peer
                && !SleepWord::wake_at(segment, self.layout.sleep_word(lane))
                && segment.doorbell(self.layout.doorbell(lane)).claim()
            {
                peer.notify();
            }
        }
    }
}
