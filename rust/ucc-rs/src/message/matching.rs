//! Pairs arriving messages with posted receives.

use std::collections::{BTreeMap, VecDeque};

use super::frame::Frame;
use super::pair::Pair;
use super::transfer::Transfer;
use crate::buffer::Scratch;
use crate::team::Health;
use crate::{Buffer, Error, ErrorKind};

/// A message that no receive has asked for yet.
struct Arrival {
    sender: usize,
    tag: u32,
    content: Content<Scratch>,
}

enum Content<B> {
    Whole(B),
    Offered { id: u64, len: usize },
}

#[derive(Default)]
pub(super) struct Matching {
    /// Only the peers that messages were exchanged with.
    pub(super) pairs: BTreeMap<usize, Pair>,
    /// Both queues are oldest first, which is what keeps the order within a peer and tag.
    pub(super) receives: VecDeque<Transfer>,
    arrivals: VecDeque<Arrival>,
    is_closing: bool,
}

impl Matching {
    pub(super) fn pair(&mut self, peer: usize) -> &mut Pair {
        self.pairs.entry(peer).or_default()
    }

    pub(super) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    pub(super) fn post_receive(&mut self, receive: Transfer, health: &Health) {
        let found = self.arrivals.iter().position(|a| receive.wants(a.sender, a.tag));
        let Some(Arrival { sender, content, .. }) = found.and_then(|at| self.arrivals.remove(at))
        else {
            return self.receives.push_back(receive);
        };
        let content = match content {
            Content::Whole(ref copy) => Content::Whole(copy.buffer()),
            Content::Offered { id, len } => Content::Offered { id, len },
        };
        self.deliver(receive, sender, content, health);
    }

    /// Acts on a frame from `sender`. `None` means that the frame makes no sense.
    pub(super) fn handle(
        &mut self,
        sender: usize,
        frame: Frame,
        payload: Buffer,
        health: &Health,
    ) -> Option<()> {
        let pair = self.pair(sender);
        match frame {
            Frame::Eager { tag } => self.arrive(sender, tag, Content::Whole(payload), health),
            Frame::Offer { tag, id, len } => {
                self.arrive(sender, tag, Content::Offered { id, len: len as usize }, health);
            }
            Frame::Accept { id } => pair.outgoing.push_back(pair.offered.remove(&id)?),
            Frame::Discard { id } => pair.offered.remove(&id)?.succeed(health, None),
            Frame::Decline { id } => pair.decline(id)?,
            Frame::Data => {
                let receive = pair.incoming.front_mut()?;
                let target = receive.data.window(receive.moved, payload.len());
                (target.len() == payload.len()).then(|| target.copy_from(payload))?;
                if receive.advance(payload.len()) {
                    pair.incoming.pop_front()?.succeed(health, Some(sender));
                }
            }
            Frame::Credit { bytes } => {
                pair.credit_spent = pair.credit_spent.checked_sub(bytes as usize)?;
            }
        }
        Some(())
    }

    fn arrive(&mut self, sender: usize, tag: u32, content: Content<Buffer>, health: &Health) {
        let found = self.receives.iter().position(|receive| receive.wants(sender, tag));
        if let Some(receive) = found.and_then(|at| self.receives.remove(at)) {
            return self.deliver(receive, sender, content, health);
        }
        let content = match content {
            Content::Whole(payload) => Content::Whole(Scratch::new(payload.to_vec())),
            Content::Offered { id, len } => Content::Offered { id, len },
        };
        self.arrivals.push_back(Arrival { sender, tag, content });
        if self.is_closing {
            self.stop_receiving(health);
        }
    }

    fn deliver(
        &mut self,
        receive: Transfer,
        sender: usize,
        content: Content<Buffer>,
        health: &Health,
    ) {
        let (pair, wanted) = (self.pair(sender), receive.data.len());
        let len = match content {
            Content::Whole(payload) => {
                pair.repay(payload.len());
                if payload.len() == wanted {
                    receive.data.copy_from(payload);
                    return receive.succeed(health, Some(sender));
                }
                payload.len()
            }
            Content::Offered { id, len } if len == wanted => {
                pair.replies.push_back(Frame::Accept { id });
                return pair.incoming.push_back(receive);
            }
            Content::Offered { id, len } => {
                pair.replies.push_back(Frame::Discard { id });
                len
            }
        };
        let message = format!(
            "{} sent {len} bytes, but the receiving tensor has {wanted}. The message was dropped. \
             Receive into a tensor of the sender's size and dtype.",
            health.roster.label(sender)
        );
        receive.fail(health, &Error::new(ErrorKind::Mismatch, message));
    }

    /// Cancels unmatched receives and turns offers down, so that closing ranks never wait for
    /// each other.
    pub(super) fn stop_receiving(&mut self, health: &Health) {
        self.is_closing = true;
        let cause = Error::new(ErrorKind::Closed, "the group was destroyed before a message came.");
        self.receives.drain(..).for_each(|receive| receive.fail(health, &cause));
        for Arrival { sender, content, .. } in std::mem::take(&mut self.arrivals) {
            if let Content::Offered { id, .. } = content {
                self.pair(sender).replies.push_back(Frame::Decline { id });
            }
        }
    }

    pub(super) fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.receives.iter().chain(self.pairs.values().flat_map(Pair::transfers))
    }

    pub(super) fn into_transfers(self) -> impl Iterator<Item = Transfer> {
        self.receives.into_iter().chain(self.pairs.into_values().flat_map(Pair::into_transfers))
    }
}
