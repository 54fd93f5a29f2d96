//! Pairs arriving messages with posted receives.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::bulk;
use super::device::DeviceTransfer;
use super::frame::Frame;
use super::pair::Pair;
use super::transfer::Transfer;
use super::unmatched::{Arrivals, Receives};
use super::zero_copy::Source;
use crate::base::error::{Error, ErrorKind};
use crate::fault::verdict::Awaited;
use crate::memory::buffer::{Buffer, Scratch};
use crate::memory::shared_heap::Descriptor;
use crate::transport::team::TeamState;

enum Content<B> {
    Whole(B),
    Offered { id: u64, len: usize, route: Route },
}

/// How the sender of an offer would move its data.
#[derive(Clone, Copy)]
enum Route {
    Frames,
    /// Or in frames, if the receiver prefers.
    Shared(Descriptor),
    Chunks,
    Bulk {
        has_head: bool,
    },
}

impl<B> Content<B> {
    fn map<'a, T>(&'a self, convert: impl FnOnce(&'a B) -> T) -> Content<T> {
        match *self {
            Self::Whole(ref payload) => Content::Whole(convert(payload)),
            Self::Offered { id, len, route } => Content::Offered { id, len, route },
        }
    }
}

#[derive(Default)]
pub(super) struct Matching {
    /// Only the peers that messages were exchanged with.
    pub(super) pairs: BTreeMap<usize, Pair>,
    pub(super) receives: Receives,
    arrivals: Arrivals<Content<Scratch>>,
    is_closing: bool,
}

impl Matching {
    pub(super) fn pair(&mut self, peer: usize) -> &mut Pair {
        self.pairs.entry(peer).or_default()
    }

    pub(super) fn has_arrivals(&self) -> bool {
        !self.arrivals.is_empty()
    }

    pub(super) fn post_receive(&mut self, receive: Transfer, state: &Arc<TeamState>) {
        let Some((sender, content)) = self.arrivals.take(receive.call.peer(), receive.call.tag())
        else {
            return self.receives.push(receive);
        };
        self.deliver(receive, sender, content.map(Scratch::buffer), state);
    }

    /// Acts on a frame from `sender`. `None` means that the frame makes no sense.
    pub(super) fn handle(
        &mut self,
        sender: usize,
        frame: Frame,
        payload: Buffer<'_>,
        state: &Arc<TeamState>,
    ) -> Option<()> {
        let pair = self.pair(sender);
        match frame {
            Frame::Eager { tag } => self.arrive(sender, tag, Content::Whole(payload), state),
            Frame::Offer { tag, id, len }
            | Frame::SharedOffer { tag, id, len }
            | Frame::DeviceOffer { tag, id, len }
            | Frame::BulkOffer { tag, id, len, .. } => {
                let route = match frame {
                    Frame::DeviceOffer { .. } => {
                        pair.device.expect(id);
                        Route::Chunks
                    }
                    Frame::BulkOffer { has_head, .. } => {
                        state.monitor.control.ucx_to(sender).map(|_| Route::Bulk { has_head })?
                    }
                    Frame::SharedOffer { .. } => (payload.len() == size_of::<Descriptor>())
                        .then(|| Route::Shared(payload.read()))?,
                    _ => Route::Frames,
                };
                self.arrive(sender, tag, Content::Offered { id, len: len as usize, route }, state);
            }
            Frame::Accept { id } => {
                pair.offered.get(&id).filter(|send| send.device.is_none())?;
                pair.outgoing.extend(pair.offered.remove(&id));
            }
            Frame::Copied { id } => {
                pair.offered.get(&id).filter(|send| send.is_exported)?;
                let send = pair.offered.remove(&id)?;
                state.stats.zero_copy.count(send.data.buffer().len());
                send.succeed(state, None);
            }
            Frame::Claim { id, is_on_home } => {
                let mut send = pair.offered.remove(&id)?;
                send.bulk.iter_mut().for_each(|bulk| bulk.cancel_rest());
                pair.device.start(sender, send, is_on_home);
            }
            Frame::Ready { .. }
            | Frame::Pull { .. }
            | Frame::Chunk { .. }
            | Frame::Taken { .. }
            | Frame::Verdict { .. } => pair.device.handle(sender, frame, payload)?,
            Frame::Discard { id } => {
                let mut send = pair.offered.remove(&id)?;
                if let Some(DeviceTransfer::Send(device)) = send.device.as_deref_mut() {
                    device.discard();
                }
                let Some(bulk) = &mut send.bulk else {
                    send.succeed(state, None);
                    return Some(());
                };
                bulk.cancel_rest();
                pair.outgoing.push_back(send);
            }
            Frame::Decline { id } => pair.decline(id)?,
            Frame::Data => {
                let at = pair.incoming.iter().position(|receive| receive.bulk.is_none())?;
                let receive = &mut pair.incoming[at];
                let target = receive.data.buffer().window(receive.moved, payload.len());
                (target.len() == payload.len()).then(|| target.copy_from(payload))?;
                if receive.advance(payload.len()) {
                    pair.incoming.remove(at)?.succeed(state, Some(sender));
                }
            }
            Frame::Credit { bytes } => {
                pair.credit_spent = pair.credit_spent.checked_sub(bytes as usize)?;
            }
        }
        Some(())
    }

    fn arrive(
        &mut self,
        sender: usize,
        tag: u32,
        content: Content<Buffer>,
        state: &Arc<TeamState>,
    ) {
        if let Some(receive) = self.receives.take(sender, tag) {
            return self.deliver(receive, sender, content, state);
        }
        self.arrivals.push(sender, tag, content.map(|payload| Scratch::new(payload.to_vec())));
        if self.is_closing {
            self.stop_receiving(state);
        }
    }

    fn deliver(
        &mut self,
        mut receive: Transfer,
        sender: usize,
        content: Content<Buffer>,
        state: &Arc<TeamState>,
    ) {
        let len = match content {
            Content::Whole(payload) => payload.len(),
            Content::Offered { len, .. } => len,
        };
        receive.fit(len);
        let (pair, wanted) = (self.pair(sender), receive.data.buffer().len());
        if let (&Content::Offered { route: Route::Bulk { has_head }, .. }, Some(ucx)) =
            (&content, &state.monitor.control.ucx)
        {
            if len == wanted && receive.device.is_none() {
                receive.start_bulk(ucx, sender, has_head);
            } else if has_head {
                pair.dropped_heads.push_back(bulk::drop_head(ucx, sender, len));
            }
        }
        match content {
            Content::Whole(payload) => {
                pair.return_credit(len);
                if len == wanted {
                    if receive.device.is_some() {
                        return pair.device.upload(payload, receive);
                    }
                    receive.data.buffer().copy_from(payload);
                    return receive.succeed(state, Some(sender));
                }
            }
            Content::Offered { id, route, .. } if len == wanted => {
                receive.awaited = Awaited::Peer(Some(sender));
                if matches!(route, Route::Chunks) || receive.device.is_some() {
                    return pair.device.claim(id, receive);
                }
                if let Route::Shared(descriptor) = route
                    && let Some(source) = Source::map(id, descriptor, sender, state)
                {
                    return pair.copying.push_back((source, receive));
                }
                pair.replies.push_back(Frame::Accept { id });
                return pair.incoming.push_back(receive);
            }
            Content::Offered { id, .. } => {
                pair.device.forget(id);
                pair.replies.push_back(Frame::Discard { id });
            }
        }
        let message = format!(
            "{} sent {len} bytes, but the receiving tensor has {wanted}. The message was dropped. \
             Receive into a tensor of the sender's size and dtype.",
            state.roster.label(sender)
        );
        receive.fail(state, &Error::new(ErrorKind::Mismatch, message));
    }

    /// Cancels unmatched receives and declines offers, so that closing ranks never wait for
    /// each other.
    pub(super) fn stop_receiving(&mut self, state: &Arc<TeamState>) {
        self.is_closing = true;
        let cause = Error::new(ErrorKind::Closed, "the group was destroyed before a message came.");
        self.receives.drain().for_each(|receive| receive.fail(state, &cause));
        for (sender, content) in self.arrivals.drain() {
            if let Content::Offered { id, .. } = content {
                self.pair(sender).device.forget(id);
                self.pair(sender).replies.push_back(Frame::Decline { id });
            }
        }
    }

    pub(super) fn transfers(&self) -> impl Iterator<Item = &Transfer> + Clone {
        self.receives.0.values().chain(self.pairs.values().flat_map(Pair::transfers))
    }

    pub(super) fn into_transfers(mut self) -> impl Iterator<Item = Transfer> {
        let matched = self.pairs.into_values().flat_map(Pair::into_transfers);
        self.receives.drain().chain(matched)
    }
}
