//! [`Rounds`] in shared memory.
//!
//! A rank writes round `k` into its slot `k % 2`. No acknowledgement is needed: a rank publishes
//! round `k + 1` only after it has read round `k`, so once all have, slot `k % 2` is free again.

use std::future::poll_fn;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;

use futures_lite::future::yield_now;

use super::rounds::{Round, Rounds};
use super::team::{SLOT_HEADER, ShmTeam};
use crate::call::signature::Signature;
use crate::memory::adaptive_copy::AdaptiveCopy;
use crate::memory::buffer::Buffer;
use crate::transport::LaneKind;

/// A slot's first line: the flag, the signature, and then a send slot of a few bytes.
const SIGNATURE_AT: usize = 8;
const INLINE_AT: usize = SIGNATURE_AT + size_of::<Signature>();

/// What a slot's flag says.
#[derive(Clone, Copy)]
struct SlotHeader {
    round: u32,
    has_more: bool,
    /// Whether the send slot says where the data lies, instead of holding it.
    is_export: bool,
    len: usize,
}

impl SlotHeader {
    fn pack(self) -> u64 {
        let bits = u64::from(self.has_more) << 31 | u64::from(self.is_export) << 30;
        u64::from(self.round) << 32 | bits | self.len as u64
    }

    fn unpack(word: u64) -> Self {
        Self {
            round: (word >> 32) as u32,
            has_more: word & 1 << 31 != 0,
            is_export: word & 1 << 30 != 0,
            len: (word & 0x3fff_ffff) as usize,
        }
    }
}

pub(crate) struct Slots {
    shm: Arc<ShmTeam>,
    /// The last round published. It may wrap, since ranks are never two rounds apart.
    round: u32,
    send_len: AtomicUsize,
    /// This step's signature, and whether its first round, which carries that, is still to come.
    signature: Option<Signature>,
    is_first_round: bool,
    /// How often the next round looks for its peers before it lets its task pend.
    spins: u32,
    copier: AdaptiveCopy,
}

impl Slots {
    pub(crate) fn new(shm: Arc<ShmTeam>) -> Self {
        let (round, send_len, signature, is_first_round, spins, copier) = Default::default();
        Self { shm, round, send_len, signature, is_first_round, spins, copier }
    }

    /// Starts a step.
    pub(crate) fn set_signature(&mut self, signature: Signature) {
        (self.signature, self.is_first_round) = (Some(signature), true);
    }

    /// Lets the next round spin. It then notices a peer sooner than polling the whole task would.
    pub(crate) fn spin_for(&mut self, spins: u32) {
        self.spins = spins;
    }

    pub(crate) fn shm(&self) -> &Arc<ShmTeam> {
        &self.shm
    }

    /// Whether ranks take turns on the cores, which makes a round expensive.
    pub(crate) fn is_oversubscribed(&self) -> bool {
        self.shm.layout.oversubscribed
    }

    /// As [`Rounds::publish`], for a send slot that says where the data lies.
    pub(crate) fn publish_export(&mut self) {
        self.publish_header(false, true);
    }

    fn publish_header(&mut self, has_more: bool, is_export: bool) {
        self.round = self.round.wrapping_add(1);
        if let (true, Some(signature)) = (self.is_first_round, &self.signature) {
            self.signature_bytes(self.rank()).write(signature);
        }
        let len = take(self.send_len.get_mut());
        let header = SlotHeader { round: self.round, has_more, is_export, len };
        self.shm.segment(self.rank()).flag(self.slot(self.round)).publish(header.pack());
        self.shm.wake(LaneKind::Collectives, 0..self.size());
    }

    fn slot(&self, round: u32) -> usize {
        self.shm.layout.slot(round as usize % 2)
    }

    #[inline]
    fn header(&self, rank: usize) -> SlotHeader {
        SlotHeader::unpack(self.shm.segment(rank).flag(self.slot(self.round)).read())
    }

    #[inline]
    fn payload(&self, rank: usize, round: u32, len: usize) -> Buffer<'_> {
        assert!(len <= self.capacity());
        let (owner, at) = match self.size() {
            _ if INLINE_AT + len <= SLOT_HEADER => (rank, self.slot(round) + INLINE_AT),
            // Two ranks swap send slots: each writes where it has just read. The lines are then already
            // in its cache, and cross between the cores once per round instead of twice.
            2 => ((rank + round as usize) % 2, self.slot(0) + SLOT_HEADER),
            _ => (rank, self.slot(round) + SLOT_HEADER),
        };
        self.shm.segment(owner).buffer(at, len)
    }

    fn signature_bytes(&self, rank: usize) -> Buffer<'_> {
        self.shm.segment(rank).buffer(self.slot(self.round) + SIGNATURE_AT, size_of::<Signature>())
    }
}

impl Rounds for Slots {
    fn rank(&self) -> usize {
        self.shm.rank
    }

    fn size(&self) -> usize {
        self.shm.layout.size
    }

    fn capacity(&self) -> usize {
        self.shm.layout.capacity
    }

    fn send_slot(&self, bytes: usize) -> Buffer<'_> {
        self.send_len.store(bytes, Relaxed);
        self.payload(self.rank(), self.round.wrapping_add(1), bytes)
    }

    fn fill_one_way(&mut self, data: Buffer<'_>) {
        let mut copier = self.copier;
        copier.copy(self.send_slot(data.len()), data);
        self.copier = copier;
    }

    fn publish(&mut self, has_more: bool) {
        self.publish_header(has_more, false);
    }

    async fn wait(&mut self) -> Round {
        let mut round =
            Round { has_signatures: take(&mut self.is_first_round), ..Round::default() };
        if !round.has_signatures {
            // Keeps one poll to one chunk's work, however long the collective.
            yield_now().await;
        }
        let (mut next, slot) = (0, self.slot(self.round));
        let mut spins = take(&mut self.spins);
        poll_fn(|_| {
            while next < self.size() {
                let flag = self.shm.segment(next).flag(slot);
                let mut header = SlotHeader::unpack(flag.read());
                while header.round != self.round {
                    if spins == 0 {
                        return Poll::Pending;
                    }
                    spins -= 1;
                    header = SlotHeader::unpack(flag.read());
                }
                round.has_more |= header.has_more;
                round.has_export |= header.is_export;
                round.has_data |= !header.is_export && header.len > 0;
                next += 1;
            }
            Poll::Ready(())
        })
        .await;
        // Every rank has finished with the other slot, and the next round starts by writing there.
        let next_slot = self.slot(self.round.wrapping_add(1));
        self.shm.segment(self.rank()).buffer(next_slot, 8).expect_write();
        round
    }

    #[inline]
    fn signature(&self, rank: usize) -> Signature {
        // This rank's own slot is left to the peers that are reading it.
        let own = self.signature.filter(|_| rank == self.rank());
        own.unwrap_or_else(|| self.signature_bytes(rank).read())
    }

    fn peer_slot(&self, rank: usize) -> Buffer<'_> {
        self.payload(rank, self.round, self.header(rank).len)
    }
}
