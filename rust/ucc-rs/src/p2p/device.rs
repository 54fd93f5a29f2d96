//! Moves matched messages of which one end, or both, is in device memory.
//!
//! If both are, the message goes through the pair's device channel. Otherwise, or if the pair has
//! none, it travels in the usual frames and through pinned slots. A receiver cannot take frames
//! faster than its device empties the slots, so it pulls the message one slot at a time.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::channels::Channels;
use super::frame::Frame;
use super::matching::PendingUpload;
use super::pair::Pair;
use super::transfer::Transfer;
use crate::base::error::Result;
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Event, Stream};
use crate::transport::LaneKind;
use crate::transport::cuda::channel::DeviceChannels;
use crate::transport::cuda::report::DeviceRoute;
use crate::transport::shm::team::ShmTeam;
use crate::transport::team::TeamState;

/// Each direction has this much pinned memory, of which one message holds two slots at a time.
const SLOTS: usize = 8;
const SLOT_BYTES: usize = 1 << 20;
const SLOTS_PER_MESSAGE: usize = 2;

/// What a transfer needs if its memory, or its peer's, is on a device.
#[derive(Default)]
pub(super) struct DeviceTransfer {
    /// `None` for a send from the host.
    stream: Option<Arc<dyn Stream>>,
    /// Whether this end could use a device channel, and once matched, whether both could.
    pub(super) can_use_channel: bool,
    has_started: bool,
    /// For a receive, the id of the offer that it has claimed.
    pub(super) offer: u64,
    /// How many bytes the receiver has asked for.
    pub(super) pulled: usize,
    /// How many bytes have been given a slot to be sent from, or have come in frames.
    staged: usize,
    /// The slots in use, oldest first.
    slots: VecDeque<PinnedSlot>,
}

/// A pinned slot, of which `len` bytes are in use.
struct PinnedSlot {
    memory: Allocation,
    len: usize,
    /// The stream is using it until then.
    event: Option<Event>,
}

impl PinnedSlot {
    fn buffer(&self) -> Buffer<'_> {
        self.memory.buffer().part(0, self.len)
    }

    fn is_idle(&mut self) -> DeviceResult<bool> {
        if self.event.as_ref().map_or(Ok(false), Event::is_complete)? {
            self.event = None;
        }
        Ok(self.event.is_none())
    }
}

impl DeviceTransfer {
    pub(super) fn on(stream: Arc<dyn Stream>) -> Box<Self> {
        Box::new(Self { stream: Some(stream), ..Self::default() })
    }

    /// Whether a receive has asked for frames that have not come.
    pub(super) fn expects_data(&self) -> bool {
        self.staged < self.pulled
    }

    /// Puts a frame's payload into the slots. `None` if it is more than was asked for.
    pub(super) fn absorb(&mut self, mut payload: Buffer<'_>, moved: usize) -> Option<()> {
        while !payload.is_empty() {
            let held = self.staged - moved;
            let slot = self.slots.get(held / SLOT_BYTES)?.buffer();
            let room = slot.window(held % SLOT_BYTES, payload.len());
            (!room.is_empty()).then(|| room.copy_from(payload))?;
            self.staged += room.len();
            payload = payload.window(room.len(), usize::MAX);
        }
        Some(())
    }
}

/// One stream's free slots, oldest first.
struct Pool(VecDeque<PinnedSlot>);

impl Pool {
    /// A slot for up to `len` bytes, if the stream is done with one.
    fn take(&mut self, len: usize) -> DeviceResult<Option<PinnedSlot>> {
        let is_free = self.0.front_mut().map_or(Ok(false), PinnedSlot::is_idle)?;
        let slot = is_free.then(|| self.0.pop_front()).flatten();
        Ok(slot.map(|slot| PinnedSlot { len: len.min(SLOT_BYTES), ..slot }))
    }

    fn give(&mut self, slot: PinnedSlot, event: Option<Event>) {
        self.0.push_back(PinnedSlot { event, ..slot });
    }
}

pub(super) struct DeviceMessages {
    state: Arc<TeamState>,
    device_channels: DeviceChannels,
    /// By stream.
    pools: BTreeMap<usize, Pool>,
}

impl DeviceMessages {
    pub(super) fn new(state: Arc<TeamState>, shm: Arc<ShmTeam>) -> Self {
        let device_channels = DeviceChannels::new(state.cuda.clone(), shm, LaneKind::Messages);
        Self { state, device_channels, pools: BTreeMap::new() }
    }

    /// Notes whether a transfer that was just posted could use a device channel.
    pub(super) fn offer_channel(&mut self, device: &mut DeviceTransfer) {
        device.can_use_channel =
            device.stream.as_deref().is_some_and(|stream| self.device_channels.serves(stream));
    }

    fn pool(&mut self, stream: &dyn Stream) -> DeviceResult<&mut Pool> {
        Ok(match self.pools.entry(stream.id()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let all =
                    self.state.cuda.allocate(stream, MemoryKind::Pinned, SLOTS * SLOT_BYTES)?;
                let parts = (0..SLOTS).map(|index| all.part(index * SLOT_BYTES, SLOT_BYTES));
                let slots = parts.map(|memory| PinnedSlot { memory, len: 0, event: None });
                entry.insert(Pool(slots.collect()))
            }
        })
    }

    /// Advances the next send and receive, where they use device memory. True if either moved.
    pub(super) fn serve(
        &mut self,
        peer: usize,
        pair: &mut Pair,
        channels: &mut Channels,
    ) -> Result<bool> {
        let sent = self.send(peer, pair, channels);
        let served = sent.and_then(|sent| Ok(self.receive(peer, pair)? || sent));
        served.map_err(|reason| self.state.roster.system_error(reason))
    }

    /// Chooses the route, and has the stream wait for the tensor. False while a self-test runs.
    fn start(&mut self, peer: usize, transfer: &mut Transfer) -> DeviceResult<bool> {
        let Transfer { device: Some(device), data, .. } = transfer else { return Ok(false) };
        let Some(stream) = device.stream.as_ref().filter(|_| !device.has_started) else {
            return Ok(true);
        };
        let cuda = &self.state.cuda;
        if !device.can_use_channel {
            let reason = "one end of a message was on the CPU, or on a second device of its rank";
            cuda.record_peer(peer, DeviceRoute::Staged, reason, false);
        } else if !self.device_channels.test(peer, stream)? {
            return Ok(false);
        }
        let channel = self.device_channels.to(peer).filter(|_| device.can_use_channel);
        let route = channel.as_ref().map_or(DeviceRoute::Staged, |channel| channel.route());
        cuda.count(route, data.buffer().len());
        (device.can_use_channel, device.has_started) = (channel.is_some(), true);
        transfer.start().map(|()| true)
    }

    fn send(
        &mut self,
        peer: usize,
        pair: &mut Pair,
        channels: &mut Channels,
    ) -> DeviceResult<bool> {
        let Some(send) = pair.outgoing.front_mut().filter(|send| send.bulk.is_none()) else {
            return Ok(false);
        };
        if !self.start(peer, send)? {
            return Ok(false);
        }
        let (data, moved) = (send.data.buffer(), send.moved);
        let device = send.device.as_deref_mut().expect("it has started");
        if let (true, Some(stream), Some(channel)) =
            (device.can_use_channel, &device.stream, self.device_channels.to(peer))
        {
            let chunk = data.window(moved, channel.capacity());
            let has_sent = !chunk.is_empty() && channel.try_send(stream, chunk)?;
            let is_all_sent = if has_sent { send.advance(chunk.len()) } else { chunk.is_empty() };
            if channel.flush()? && is_all_sent {
                pair.outgoing.drain(..1).for_each(|send| send.succeed(&self.state, None));
                return Ok(true);
            }
            return Ok(has_sent);
        }

        let wanted = data.window(0, device.pulled);
        let (source, has_fetched) = match device.stream.clone() {
            Some(stream) => self.fetch(device, &stream, wanted, moved)?,
            None => (wanted.window(moved, usize::MAX), false),
        };
        let fragment = source.window(0, channels.fragment(peer));
        if fragment.is_empty() {
            return Ok(has_fetched);
        }
        let written =
            channels.write(peer, Frame::Data, fragment).map_err(|error| error.to_string())?;
        let Some(number) = written else { return Ok(has_fetched) };
        let (len, is_slot_sent) = (fragment.len(), fragment.len() == source.len());
        if let Some(stream) = &device.stream
            && is_slot_sent
            && let Some(slot) = device.slots.pop_front()
        {
            self.pool(&**stream)?.give(slot, None);
        }
        if send.advance(len) {
            pair.written.extend(pair.outgoing.pop_front().map(|send| (number, send)));
        }
        Ok(true)
    }

    /// Starts to fetch the next slot of what is `wanted`, and tells whether it could. It also gives
    /// the unsent rest of the first slot, if that is ready.
    ///
    /// A slot is taken only for bytes that were asked for, so a sender's slots always come free.
    fn fetch<'a>(
        &mut self,
        device: &'a mut DeviceTransfer,
        stream: &Arc<dyn Stream>,
        wanted: Buffer<'_>,
        moved: usize,
    ) -> DeviceResult<(Buffer<'a>, bool)> {
        let (rest, before) = (wanted.window(device.staged, SLOT_BYTES), device.staged);
        if device.slots.len() < SLOTS_PER_MESSAGE
            && !rest.is_empty()
            && let Some(slot) = self.pool(&**stream)?.take(rest.len())?
        {
            stream.copy(slot.buffer(), rest)?;
            device.staged += slot.len;
            device.slots.push_back(PinnedSlot { event: Some(Event::on(stream)?), ..slot });
        }
        let mut ready = Buffer::EMPTY;
        if let Some(slot) = device.slots.front_mut()
            && slot.is_idle()?
        {
            ready = slot.buffer().window(moved % SLOT_BYTES, usize::MAX);
        }
        Ok((ready, device.staged > before))
    }

    fn receive(&mut self, peer: usize, pair: &mut Pair) -> DeviceResult<bool> {
        let Some(receive) = pair.incoming.front_mut() else { return Ok(false) };
        if !self.start(peer, receive)? {
            return Ok(false);
        }
        let (data, moved) = (receive.data.buffer(), receive.moved);
        let device = receive.device.as_deref_mut().expect("it has started");
        let stream = device.stream.clone().expect("a receive on the host has no device part");
        let (mut stored, mut has_pulled) = (0, false);
        if let Some(channel) = self.device_channels.to(peer).filter(|_| device.can_use_channel) {
            let target = data.window(moved, channel.capacity());
            if channel.try_receive(&stream, target)? {
                stored = target.len();
            }
        } else {
            let pool = self.pool(&*stream)?;
            if device.slots.front().is_some_and(|slot| device.staged - moved >= slot.len)
                && let Some(slot) = device.slots.pop_front()
            {
                stored = slot.len;
                stream.copy(data.part(moved, stored), slot.buffer())?;
                pool.give(slot, Some(Event::on(&stream)?));
            }
            if device.slots.len() < SLOTS_PER_MESSAGE
                && device.pulled < data.len()
                && let Some(slot) = pool.take(data.len() - device.pulled)?
            {
                pair.replies.push_back(Frame::Pull { id: device.offer, len: slot.len as u64 });
                device.pulled += slot.len;
                device.slots.push_back(slot);
                has_pulled = true;
            }
        }
        if stored > 0 && receive.advance(stored) {
            pair.incoming.pop_front().into_iter().for_each(|r| r.succeed(&self.state, Some(peer)));
        }
        Ok(stored > 0 || has_pulled)
    }

    /// Stores the first of the small messages that came whole from a CPU. True if it could.
    pub(super) fn upload_next(&mut self, uploads: &mut VecDeque<PendingUpload>) -> Result<bool> {
        let Some(upload) = uploads.front_mut() else { return Ok(false) };
        if !self.store(upload).map_err(|reason| self.state.roster.system_error(reason))? {
            return Ok(false);
        }
        uploads.drain(..1).for_each(|done| done.receive.succeed(&self.state, Some(done.sender)));
        Ok(true)
    }

    fn store(&mut self, upload: &mut PendingUpload) -> DeviceResult<bool> {
        let PendingUpload { receive, sender, message } = upload;
        self.start(*sender, receive)?;
        let stream = receive.device.as_ref().and_then(|device| device.stream.as_ref());
        let stream = stream.expect("only a receive on a device is uploaded");
        let pool = self.pool(&**stream)?;
        let Some(slot) = pool.take(receive.data.buffer().len())? else { return Ok(false) };
        slot.buffer().copy_from(message.buffer());
        stream.copy(receive.data.buffer(), slot.buffer())?;
        pool.give(slot, Some(Event::on(stream)?));
        Ok(true)
    }
}
