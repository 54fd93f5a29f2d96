//! The state of the messages between this rank and one peer, and the frames that it writes.

use std::collections::{BTreeMap, VecDeque};

use super::frame::Frame;
use super::transfer::Transfer;
use crate::shm::Rings;
use crate::team::Health;
use crate::{Buffer, Error};

/// The largest message that is sent before its receive is posted.
const EAGER_LIMIT: usize = 64 << 10;

/// How many bytes of eager messages may wait for their receives, per peer.
const CREDIT: usize = 256 << 10;

/// Credit is given back in batches of this much, so a sender is allowed that much more.
const CREDIT_BATCH: usize = 64 << 10;

/// A large message travels in pieces of this size, so that both ranks copy at the same time.
const PIECE: usize = 64 << 10;

/// The credit that an eager message takes. Empty messages cost the receiver memory too.
fn cost(len: usize) -> usize {
    len + 64
}

#[derive(Default)]
pub(super) struct Pair {
    /// Sends that the peer has not heard of yet, in the order of posting.
    pub(super) unannounced: VecDeque<Transfer>,
    /// Sends that wait for their receives, by id.
    pub(super) offered: BTreeMap<u64, Transfer>,
    /// Accepted sends. They go one after another, in the order of acceptance.
    pub(super) outgoing: VecDeque<Transfer>,
    /// Receives that have accepted a message, in that same order.
    pub(super) incoming: VecDeque<Transfer>,
    /// Answers that are still to be written.
    pub(super) replies: VecDeque<Frame>,
    pub(super) credit_spent: usize,
    credit_owed: usize,
}

impl Pair {
    pub(super) fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        let sends = self.unannounced.iter().chain(self.offered.values()).chain(&self.outgoing);
        sends.chain(&self.incoming)
    }

    pub(super) fn into_transfers(self) -> impl Iterator<Item = Transfer> {
        let sends = self.unannounced.into_iter().chain(self.offered.into_values());
        sends.chain(self.outgoing).chain(self.incoming)
    }

    /// Whether a call depends on the peer.
    pub(super) fn has_transfers(&self) -> bool {
        self.transfers().next().is_some()
    }

    /// Notes that an eager message of `len` bytes takes no more memory here.
    pub(super) fn repay(&mut self, len: usize) {
        self.credit_owed += cost(len);
        if self.credit_owed >= CREDIT_BATCH {
            let bytes = std::mem::take(&mut self.credit_owed) as u64;
            self.replies.push_back(Frame::Credit { bytes });
        }
    }

    /// Writes what the ring to `peer` has room for, and at most one piece. True if it wrote any.
    pub(super) fn write(
        &mut self,
        peer: usize,
        rings: &mut Rings,
        health: &Health,
    ) -> Result<bool, Error> {
        let mut wrote = false;
        let mut write = |frame: Frame, payload| {
            let fits = rings.write(peer, frame.to_bytes(), payload);
            wrote |= fits == Ok(true);
            fits.map_err(|error| error.at(health.roster.label(health.roster.rank)))
        };
        while let Some(&reply) = self.replies.front()
            && write(reply, Buffer::EMPTY)?
        {
            self.replies.pop_front();
        }
        while let Some(send) = self.unannounced.front() {
            let (tag, id, len) = (send.tag(), send.sequence(), send.data.len());
            let is_eager =
                len <= EAGER_LIMIT && self.credit_spent + cost(len) <= CREDIT + CREDIT_BATCH;
            let fits = match is_eager {
                true => write(Frame::Eager { tag }, send.data)?,
                false => write(Frame::Offer { tag, id, len: len as u64 }, Buffer::EMPTY)?,
            };
            let Some(send) = fits.then(|| self.unannounced.pop_front()).flatten() else { break };
            if is_eager {
                self.credit_spent += cost(len);
                send.succeed(health, None);
            } else {
                self.offered.insert(id, send);
            }
        }
        if let Some(send) = self.outgoing.front_mut() {
            let piece = send.data.window(send.moved, PIECE);
            if write(Frame::Data, piece)? && send.advance(piece.len()) {
                self.outgoing.pop_front().into_iter().for_each(|send| send.succeed(health, None));
            }
        }
        Ok(wrote)
    }
}
