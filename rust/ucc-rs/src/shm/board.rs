//! [`Rounds`] in shared memory.
//!
//! A rank writes round `k` into its slot `k % 2`. No acknowledgement is needed: a rank publishes
//! round `k + 1` only after it has read round `k`, so once all have, slot `k % 2` is free again.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use super::courier::Courier;
use super::host::SLOT_HEADER;
use super::{Host, Topic};
use crate::Buffer;
use crate::algorithm::{Agreed, Rounds};
use crate::progress::pause;
use crate::signature::{Disagreement, Signature};

/// A slot's first line: the flag, the signature, and then an outbox of a few bytes.
const SIGNATURE_AT: usize = 8;
const INLINE_AT: usize = SIGNATURE_AT + Signature::BYTES;

/// What a slot's flag says.
#[derive(Clone, Copy)]
struct Stamp {
    round: u32,
    has_more: bool,
    /// Whether the outbox says where the data lies, instead of holding it.
    is_loan: bool,
    len: usize,
}

impl Stamp {
    fn pack(self) -> u64 {
        let marks = u64::from(self.has_more) << 31 | u64::from(self.is_loan) << 30;
        u64::from(self.round) << 32 | marks | self.len as u64
    }

    fn unpack(word: u64) -> Self {
        Self {
            round: (word >> 32) as u32,
            has_more: word & 1 << 31 != 0,
            is_loan: word & 1 << 30 != 0,
            len: (word & 0x3fff_ffff) as usize,
        }
    }
}

pub(crate) struct Board {
    host: Arc<Host>,
    /// The last round published. It may wrap, since ranks are never two rounds apart.
    round: u32,
    outbox_len: usize,
    /// The signature that the next round carries and checks.
    signature: Option<Signature>,
    /// How often the next round looks for its peers before it lets its task pend.
    looks: u32,
    courier: Courier,
}

impl Board {
    pub(crate) fn new(host: Arc<Host>) -> Self {
        Self {
            host,
            round: 0,
            outbox_len: 0,
            signature: None,
            looks: 0,
            courier: Courier::default(),
        }
    }

    /// Starts a step.
    pub(crate) fn sign(&mut self, signature: Signature) {
        self.signature = Some(signature);
    }

    /// Lets the next round spin. It then notices a peer sooner than polling the whole task would.
    pub(crate) fn spin_for(&mut self, looks: u32) {
        self.looks = looks;
    }

    pub(crate) fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// As [`Rounds::publish`], for an outbox that says where the data lies. Every rank's
    /// [`Rounds::collect`] then gives [`Disagreement::Lending`], unless the calls differ.
    pub(crate) fn publish_loan(&mut self) {
        self.stamp_round(false, true);
    }

    /// Whether, in the round last collected, each rank lent its data or had none to send.
    pub(crate) fn is_everything_lent(&self) -> bool {
        (0..self.size()).map(|rank| self.stamp(rank)).all(|stamp| stamp.is_loan || stamp.len == 0)
    }

    fn stamp_round(&mut self, has_more: bool, is_loan: bool) {
        self.round = self.round.wrapping_add(1);
        if let Some(signature) = self.signature {
            self.signature_bytes(self.rank()).write(&signature.to_bytes());
        }
        let len = std::mem::take(&mut self.outbox_len);
        let stamp = Stamp { round: self.round, has_more, is_loan, len };
        self.host.segment(self.rank()).flag(self.slot(self.round)).publish(stamp.pack());
        self.host.wake(Topic::Collectives, 0..self.size());
    }

    fn slot(&self, round: u32) -> usize {
        self.host.layout.slot(round as usize % 2)
    }

    #[inline]
    fn stamp(&self, rank: usize) -> Stamp {
        Stamp::unpack(self.host.segment(rank).flag(self.slot(self.round)).read())
    }

    #[inline]
    fn payload(&self, rank: usize, round: u32, len: usize) -> Buffer {
        assert!(len <= self.capacity());
        let (owner, at) = match self.size() {
            _ if INLINE_AT + len <= SLOT_HEADER => (rank, self.slot(round) + INLINE_AT),
            // Two ranks swap outboxes: each writes where it has just read. The lines are then already
            // in its cache, and cross between the cores once per round instead of twice.
            2 => ((rank + round as usize) % 2, self.slot(0) + SLOT_HEADER),
            _ => (rank, self.slot(round) + SLOT_HEADER),
        };
        self.host.segment(owner).buffer(at, len)
    }

    fn signature_bytes(&self, rank: usize) -> Buffer {
        self.host.segment(rank).buffer(self.slot(self.round) + SIGNATURE_AT, Signature::BYTES)
    }

    fn compare(&self, mine: Signature) -> Agreed {
        let signatures = (0..self.size()).map(|rank| match rank == self.rank() {
            true => mine,
            false => Signature::from_bytes(self.signature_bytes(rank).read()),
        });
        let (mut balance, mut has_device) = (0u64, false);
        for signature in signatures.clone() {
            if !mine.matches(signature) {
                return Err(Disagreement::Signatures(signatures.enumerate().collect()));
            }
            balance = balance.wrapping_add(signature.balance());
            has_device |= signature.is_on_device();
        }
        match (balance, has_device) {
            (0, false) => Ok(()),
            (0, true) => Err(Disagreement::Devices),
            _ => Err(Disagreement::Counts),
        }
    }
}

impl Rounds for Board {
    fn rank(&self) -> usize {
        self.host.rank
    }

    fn size(&self) -> usize {
        self.host.layout.size
    }

    fn capacity(&self) -> usize {
        self.host.layout.capacity
    }

    fn is_crowded(&self) -> bool {
        self.host.layout.crowded
    }

    fn outbox(&mut self, bytes: usize) -> Buffer {
        self.outbox_len = bytes;
        self.payload(self.rank(), self.round.wrapping_add(1), bytes)
    }

    fn fill_one_way(&mut self, data: Buffer) {
        let outbox = self.outbox(data.len());
        self.courier.copy(outbox, data);
    }

    fn publish(&mut self, has_more: bool) {
        self.stamp_round(has_more, false);
    }

    async fn collect(&mut self) -> Agreed<bool> {
        let signature = self.signature.take();
        if signature.is_none() {
            // Keeps one poll to one chunk's work, however long the collective.
            pause().await;
        }
        let (mut next, mut has_more, mut has_loan) = (0, false, false);
        let (mut looks, slot) = (std::mem::take(&mut self.looks), self.slot(self.round));
        poll_fn(|_| {
            while next < self.size() {
                let flag = self.host.segment(next).flag(slot);
                let mut stamp = Stamp::unpack(flag.read());
                while stamp.round != self.round {
                    if looks == 0 {
                        return Poll::Pending;
                    }
                    looks -= 1;
                    stamp = Stamp::unpack(flag.read());
                }
                has_more |= stamp.has_more;
                has_loan |= stamp.is_loan;
                next += 1;
            }
            Poll::Ready(())
        })
        .await;
        // Every rank has finished with the other slot, and the next round starts by writing there.
        let next_slot = self.slot(self.round.wrapping_add(1));
        self.host.segment(self.rank()).buffer(next_slot, 8).expect_write();
        signature.map_or(Ok(()), |mine| self.compare(mine))?;
        if has_loan { Err(Disagreement::Lending) } else { Ok(has_more) }
    }

    fn inbox(&self, rank: usize) -> Buffer {
        self.payload(rank, self.round, self.stamp(rank).len)
    }
}
