//! The words through which the ranks of a host, and their GPUs, signal each other.
//!
//! They lie in the team's shared memory, where each rank has a page per lane, with an entry for
//! each peer. A rank waits only on its own page. Ranks here count from 0 within the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::memory::buffer::Buffer;
use crate::transport::LaneKind;
use crate::transport::shm::team::{DEVICE_ENTRY, ShmTeam};

/// A word of an entry, by its offset. "The peer" is the rank that the entry is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Word {
    /// Written by the peer's GPU: how many chunks it has filled for the owner.
    Filled = 0,
    /// Written by the peer's GPU: how many of the owner's chunks it is done with.
    Freed = 64,
    /// Written by the peer: the last values that it has queued for the two above.
    FilledQueued = 128,
    FreedQueued = 132,
    /// Written by the peer: it uses CUDA IPC, and for collectives [`Text::Handle`] is there.
    Hello = 136,
    /// Written by the peer: [`PASSED`], or [`FAILED`] with a [`Text::Reason`].
    SelfTest = 140,
    /// Written by the peer: it may have memory of the owner open.
    Importing = 144,
    /// Written by the peer: its memory must not be opened any more.
    Withdrawn = 148,
    /// Written by the owner: the highest values that its streams wait for.
    FilledAwaited = 192,
    FreedAwaited = 196,
    /// In a rank's entry for itself, written by its GPU: a stream has run its last work.
    FirstDrained = 200,
    SecondDrained = 204,
}

impl Word {
    /// The word that has the last value that was queued for this counter.
    pub(super) fn queued(self) -> Self {
        if matches!(self, Self::Filled) { Self::FilledQueued } else { Self::FreedQueued }
    }

    /// The word that has the highest value that a stream waits for in this counter.
    fn awaited(self) -> Self {
        if matches!(self, Self::Filled) { Self::FilledAwaited } else { Self::FreedAwaited }
    }
}

pub(super) const PASSED: u32 = 1;
pub(super) const FAILED: u32 = 2;

/// 256 bytes of an entry, by their offset.
#[derive(Clone, Copy)]
pub(super) enum Text {
    Handle = 256,
    Reason = 512,
}

pub(crate) struct SignalPad {
    pub(super) shm: Arc<ShmTeam>,
    lane: LaneKind,
}

/// Whether a counter that wraps has reached `value`.
pub(super) fn has_reached(counter: u32, value: u32) -> bool {
    counter.wrapping_sub(value) as i32 >= 0
}

impl SignalPad {
    pub(crate) fn new(shm: Arc<ShmTeam>, lane: LaneKind) -> Self {
        Self { shm, lane }
    }

    pub(super) fn me(&self) -> usize {
        self.shm.rank
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.me();
        (0..self.shm.members.len()).filter(move |&rank| rank != me)
    }

    pub(super) fn page(&self, owner: usize) -> Buffer<'_> {
        let (at, len) = self.shm.layout.device_page(self.lane);
        self.shm.members[owner].segment.buffer(at, len)
    }

    /// Where in a page the entry for `rank` has this offset.
    pub(super) fn offset(rank: usize, offset: usize) -> usize {
        rank * DEVICE_ENTRY + offset
    }

    pub(super) fn text(&self, owner: usize, rank: usize, text: Text) -> Buffer<'_> {
        self.page(owner).part(Self::offset(rank, text as usize), 256)
    }

    fn word(&self, owner: usize, rank: usize, word: Word) -> &AtomicU32 {
        let word = self.page(owner).part(Self::offset(rank, word as usize), 4);
        // SAFETY: the word is aligned, `shm` keeps it mapped, and all access to it is atomic.
        unsafe { AtomicU32::from_ptr(word.as_ptr().cast()) }
    }

    /// Reads this rank's entry for `peer`. Every access is sequentially consistent.
    pub(super) fn read_local(&self, peer: usize, word: Word) -> u32 {
        self.word(self.me(), peer, word).load(SeqCst)
    }

    pub(super) fn write_local(&self, peer: usize, word: Word, value: u32) {
        self.word(self.me(), peer, word).store(value, SeqCst);
    }

    /// Reads `peer`'s entry for this rank.
    pub(super) fn read_remote(&self, peer: usize, word: Word) -> u32 {
        self.word(peer, self.me(), word).load(SeqCst)
    }

    pub(super) fn write_remote(&self, peer: usize, word: Word, value: u32) {
        self.word(peer, self.me(), word).store(value, SeqCst);
        self.shm.wake(self.lane, [peer]);
    }

    /// Whether this rank's GPU has made every store that was queued for a peer.
    pub(crate) fn is_flushed(&self) -> bool {
        let is_made = |peer| {
            [Word::Filled, Word::Freed].map(|made| {
                has_reached(self.read_remote(peer, made), self.read_remote(peer, made.queued()))
            })
        };
        self.peers().flat_map(is_made).all(|is_made| is_made)
    }

    /// Notes, for the watchdog, that a stream is about to wait for `value`.
    pub(super) fn note_wait(&self, peer: usize, counter: Word, value: u32) {
        if self
            .pending_waits(peer)
            .all(|(other, awaited)| other != counter || has_reached(value, awaited))
        {
            self.write_local(peer, counter.awaited(), value);
        }
    }

    /// The counters of `peer` that a stream of this rank still waits for, with the values it needs.
    pub(super) fn pending_waits(&self, peer: usize) -> impl Iterator<Item = (Word, u32)> {
        [Word::Filled, Word::Freed]
            .map(|counter| (counter, self.read_local(peer, counter.awaited())))
            .into_iter()
            .filter(move |&(counter, value)| !has_reached(self.read_local(peer, counter), value))
    }
}

#[cfg(test)]
mod tests {
    use super::has_reached;

    #[test]
    fn counters_compare_across_their_wrap() {
        assert!(has_reached(5, 5) && has_reached(6, 5) && !has_reached(4, 5));
        assert!(has_reached(1, u32::MAX) && !has_reached(u32::MAX, 1));
    }
}
