//! [`Rounds`] in shared memory.
//!
//! A rank writes round `k` into its slot `k % 2`. No acknowledgement is needed: a rank publishes
//! round `k + 1` only after it has read round `k`, so once all have, slot `k % 2` is free again.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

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
    len: usize,
}

impl Stamp {
    fn pack(self) -> u64 {
        u64::from(self.round) << 32 | u64::from(self.has_more) << 31 | self.len as u64
    }

    fn unpack(word: u64) -> Self {
        Self {
            round: (word >> 32) as u32,
            has_more: word & 1 << 31 != 0,
            len: (word & 0x7fff_ffff) as usize,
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
}

impl Board {
    pub(crate) fn new(host: Arc<Host>) -> Self {
        Self { host, round: 0, outbox_len: 0, signature: None }
    }

    /// Starts a step.
    pub(crate) fn sign(&mut self, signature: Signature) {
        self.signature = Some(signature);
    }

    fn slot(&self, round: u32) -> usize {
        self.host.layout.slot(round as usize % 2)
    }

    fn stamp(&self, rank: usize) -> Stamp {
        Stamp::unpack(self.host.segment(rank).flag(self.slot(self.round)).read())
    }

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
            balance = balance.wrapping_add(signature.balance);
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

    fn publish(&mut self, has_more: bool) {
        self.round = self.round.wrapping_add(1);
        if let Some(signature) = self.signature {
            self.signature_bytes(self.rank()).write(&signature.to_bytes());
        }
        let stamp =
            Stamp { round: self.round, has_more, len: std::mem::take(&mut self.outbox_len) };
        self.host.segment(self.rank()).flag(self.slot(self.round)).publish(stamp.pack());
        self.host.wake(Topic::Collectives, 0..self.size());
    }

    async fn collect(&mut self) -> Agreed<bool> {
        let signature = self.signature.take();
        if signature.is_none() {
            // Keeps one poll to one chunk's work, however long the collective.
            pause().await;
        }
        let (mut next, mut has_more) = (0, false);
        poll_fn(|_| {
            while next < self.size() {
                let stamp = self.stamp(next);
                if stamp.round != self.round {
                    return Poll::Pending;
                }
                has_more |= stamp.has_more;
                next += 1;
            }
            Poll::Ready(())
        })
        .await;
        signature.map_or(Ok(()), |mine| self.compare(mine))?;
        Ok(has_more)
    }

    fn inbox(&self, rank: usize) -> Buffer {
        self.payload(rank, self.round, self.stamp(rank).len)
    }
}
