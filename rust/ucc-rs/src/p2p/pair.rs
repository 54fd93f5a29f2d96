//! The state of the messages between this rank and one peer, and the frames that it writes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use zerocopy::IntoBytes;

use super::channels::{Channels, FrameNumber};
use super::device::DeviceTransfer;
use super::device::pair::DevicePair;
use super::frame::Frame;
use super::transfer::Transfer;
use super::zero_copy::{self, Source};
use crate::base::error::Result;
use crate::fault::verdict::Awaited;
use crate::memory::buffer::{Buffer, Scratch};
use crate::transport::shm::ring_buffer::{self, Next};
use crate::transport::team::TeamState;
use crate::transport::ucx::transfer::receiver::Receiver;

/// The largest message that is sent before its receive is posted.
pub(super) const EAGER_LIMIT: usize = ring_buffer::LONGEST;

/// How many bytes of eager messages may wait for their receives, per peer.
const CREDIT: usize = 256 << 10;

/// Credit is given back in batches of this much, so a sender is allowed that much more.
const CREDIT_BATCH: usize = 64 << 10;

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
    /// Sends that are all written, each with its last frame, which may still need this process.
    pub(super) written: VecDeque<(FrameNumber, Transfer)>,
    /// Sends that the peer has declined.
    declined: VecDeque<Transfer>,
    /// Receives that have accepted a message, in the order in which their data comes.
    pub(super) incoming: VecDeque<Transfer>,
    /// Receives that copy their message out of the sender's shared tensor.
    pub(super) copying: VecDeque<(Source, Transfer)>,
    /// The matched messages of which an end is on a device.
    pub(super) device: DevicePair,
    /// The heads of messages that no receive wanted. No call waits for them.
    pub(super) dropped_heads: VecDeque<Receiver<'static>>,
    /// Answers that are still to be written.
    pub(super) replies: VecDeque<Frame>,
    delivered: FrameNumber,
    pub(super) credit_spent: usize,
    credit_owed: usize,
}

impl Pair {
    pub(super) fn transfers(&self) -> impl Iterator<Item = &Transfer> + Clone {
        let sends = self.unannounced.iter().chain(self.offered.values()).chain(&self.outgoing);
        let written = self.written.iter().map(|(_, send)| send);
        sends
            .chain(written)
            .chain(&self.incoming)
            .chain(self.copying.iter().map(|(_, receive)| receive))
            .chain(&self.declined)
            .chain(self.device.transfers())
    }

    pub(super) fn into_transfers(self) -> impl Iterator<Item = Transfer> {
        let sends = self.unannounced.into_iter().chain(self.offered.into_values());
        let written = self.written.into_iter().map(|(_, send)| send);
        sends
            .chain(self.outgoing)
            .chain(written)
            .chain(self.declined)
            .chain(self.incoming)
            .chain(self.copying.into_iter().map(|(_, receive)| receive))
            .chain(self.device.into_transfers())
    }

    /// Whether a call depends on the peer.
    pub(super) fn has_transfers(&self) -> bool {
        let queues = [&self.unannounced, &self.outgoing, &self.incoming];
        !(queues.iter().all(|queue| queue.is_empty())
            && self.offered.is_empty()
            && self.written.is_empty()
            && self.copying.is_empty()
            && self.device.is_idle())
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.has_transfers() && self.declined.is_empty() && self.replies.is_empty()
    }

    /// Whether a message of `len` bytes may go before its receive is posted.
    pub(super) fn has_credit_for(&self, len: usize) -> bool {
        len <= EAGER_LIMIT && self.credit_spent + cost(len) <= CREDIT + CREDIT_BATCH
    }

    pub(super) fn spend_credit(&mut self, len: usize) {
        self.credit_spent += cost(len);
    }

    /// `None` if no such send was offered.
    pub(super) fn decline(&mut self, id: u64) -> Option<()> {
        let mut send = self.offered.remove(&id)?;
        (send.awaited, send.since) = (Awaited::PeerFailure(send.call.peer()?), Instant::now());
        self.declined.push_back(send);
        Some(())
    }

    /// Ends the declined sends whose reason is certain. An error fails the team.
    pub(super) fn fail_declined(&mut self, peer: usize, state: &TeamState) -> Result<()> {
        while let Some(send) = self.declined.front()
            && let Some(cause) = state.monitor.with(|d, now| d.declined(peer, send.since, now))?
        {
            self.declined.pop_front().into_iter().for_each(|send| send.fail(state, &cause));
        }
        Ok(())
    }

    /// Notes that an eager message of `len` bytes takes no more memory here.
    pub(super) fn return_credit(&mut self, len: usize) {
        self.credit_owed += cost(len);
        if self.credit_owed >= CREDIT_BATCH {
            let bytes = std::mem::take(&mut self.credit_owed) as u64;
            self.replies.push_back(Frame::Credit { bytes });
        }
    }

    /// Writes what the channel to `peer` has room for, up to one fragment. True if it wrote any.
    pub(super) fn write(
        &mut self,
        peer: usize,
        channels: &mut Channels,
        state: &TeamState,
    ) -> Result<bool> {
        let remote = state.monitor.control.ucx_to(peer);
        let (fragment, mut wrote, mut is_out_of_credit) = (channels.fragment(peer), false, false);
        let message = self.outgoing.front().map_or(0, |send| send.data.buffer().len());
        let mut write = |frame: Frame, payload: Buffer| {
            let next =
                if frame == Frame::Data { Next::Fragments { message } } else { Next::Unknown };
            let number = channels.write(peer, frame, payload, next);
            wrote |= matches!(number, Ok(Some(_)));
            number.map_err(|error| state.roster.own_error(error))
        };
        while let Some(&reply) = self.replies.front()
            && write(reply, Buffer::EMPTY)?.is_some()
        {
            self.replies.pop_front();
        }
        while let Some(send) = self.unannounced.front_mut() {
            send.poll_staging().map_err(|reason| state.roster.system_error(reason))?;
            let Some(send) = self.unannounced.front().filter(|send| !send.is_staging()) else {
                break;
            };
            let (tag, id, len) = (send.call.tag(), send.call.sequence(), send.data.buffer().len());
            let is_eager = self.has_credit_for(len) && send.device.is_none();
            let bulk = remote.filter(|_| len > EAGER_LIMIT && send.device.is_none());
            let has_head = bulk.is_some_and(|ucx| {
                self.offered.is_empty()
                    && self.outgoing.is_empty()
                    && self.device.transfers().all(|t| t.bulk.is_none())
                    && ucx.is_tcp(peer)
            });
            let exported = (len > EAGER_LIMIT && remote.is_none() && send.device.is_none())
                .then(|| zero_copy::export(send.data.buffer(), peer, state))
                .flatten();
            let number = match (is_eager, exported) {
                (true, _) => write(Frame::Eager { tag }, send.data.buffer())?,
                (_, Some(descriptor)) => {
                    let payload = Scratch::new(descriptor.as_bytes().to_vec());
                    write(Frame::SharedOffer { tag, id, len: len as u64 }, payload.buffer())?
                }
                _ if bulk.is_some() => {
                    write(Frame::BulkOffer { tag, id, len: len as u64, has_head }, Buffer::EMPTY)?
                }
                _ if send.device.is_some() => {
                    write(Frame::DeviceOffer { tag, id, len: len as u64 }, Buffer::EMPTY)?
                }
                _ => write(Frame::Offer { tag, id, len: len as u64 }, Buffer::EMPTY)?,
            };
            let Some(number) = number else { break };
            let mut send = self.unannounced.pop_front().expect("it was just written");
            send.is_exported = exported.is_some();
            bulk.into_iter().for_each(|ucx| send.start_bulk(ucx, peer, has_head));
            if is_eager {
                self.spend_credit(len);
                self.written.push_back((number, send));
            } else {
                is_out_of_credit |= len <= EAGER_LIMIT;
                if let Some(DeviceTransfer::Send(device)) = send.device.as_deref_mut() {
                    device.announce(id, &mut self.device.outbox);
                }
                self.offered.insert(id, send);
            }
        }
        while let Some((frame, payload)) = self.device.outbox.front()
            && write(*frame, payload.buffer())?.is_some()
        {
            self.device.outbox.pop_front();
        }
        if let Some(send) = self.outgoing.front_mut().filter(|send| send.bulk.is_none()) {
            let fragment = send.data.buffer().window(send.moved, fragment);
            if let Some(number) = write(Frame::Data, fragment)?
                && send.advance(fragment.len())
            {
                self.written.extend(self.outgoing.pop_front().map(|send| (number, send)));
            }
        }
        if is_out_of_credit {
            // A small receive expects an eager message, and may not have set its doorbell.
            channels.notify(peer);
        }
        Ok(wrote)
    }

    /// Copies one chunk out of the peer's shared tensor, and ends the receive if that was all and
    /// the peer has been told. True if it got anywhere.
    pub(super) fn advance_copy(
        &mut self,
        peer: usize,
        channels: &mut Channels,
        state: &Arc<TeamState>,
    ) -> Result<bool> {
        let Some((source, receive)) = self.copying.front_mut() else { return Ok(false) };
        // Once the sender's call has failed, its tensor may hold anything. That failure reaches this
        // rank and ends the call.
        if channels.is_export_revoked(peer) {
            return Ok(false);
        }
        let copied = source.copy_chunk(receive.data.buffer(), receive.moved);
        if copied > 0 && !receive.advance(copied) {
            return Ok(true);
        }
        // It may also have failed during the copy.
        let is_told = !channels.is_export_revoked(peer) && {
            let reply =
                channels.write(peer, Frame::Copied { id: source.id }, Buffer::EMPTY, Next::Unknown);
            reply.map_err(|error| state.roster.own_error(error))?.is_some()
        };
        for (_, receive) in self.copying.drain(..usize::from(is_told)) {
            state.stats.zero_copy.count(receive.data.buffer().len());
            receive.succeed(state, Some(peer));
        }
        Ok(copied > 0 || is_told)
    }

    /// Advances the messages that bypass the frames, and ends those that are done. True if any moved.
    pub(super) fn advance_bulk(&mut self, peer: usize, state: &Arc<TeamState>) -> bool {
        // Only the oldest offer can have a head.
        let mut moved =
            self.offered.values_mut().next().is_some_and(|send| send.advance_bulk(false));
        if let Some(send) = self.outgoing.front_mut() {
            moved |= send.advance_bulk(true);
            let has_ended = send.end_bulk();
            if has_ended {
                self.outgoing.drain(..1).for_each(|send| send.succeed(state, None));
            }
            moved |= has_ended;
        }
        if let Some(head) = self.dropped_heads.front_mut() {
            moved |= head.advance();
            self.dropped_heads.drain(..usize::from(self.dropped_heads[0].is_done()));
        }
        if let Some(receive) = self.incoming.front_mut() {
            moved |= receive.advance_bulk(true);
            if receive.end_bulk() {
                self.incoming.drain(..1).for_each(|receive| receive.succeed(state, Some(peer)));
            }
        }
        moved
    }

    /// Ends the sends whose frames are all delivered. True if the channel has moved on.
    pub(super) fn end_delivered(&mut self, delivered: FrameNumber, state: &Arc<TeamState>) -> bool {
        while self.written.front().is_some_and(|&(number, _)| number <= delivered) {
            self.written.pop_front().into_iter().for_each(|(_, send)| send.succeed(state, None));
        }
        std::mem::replace(&mut self.delivered, delivered) != delivered
    }
}
