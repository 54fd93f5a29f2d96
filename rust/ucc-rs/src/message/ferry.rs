//! Moves matched messages of which one end, or both, is in device memory.
//!
//! If both are, the message goes through the pair's pipe. Otherwise, or if the pair has none, it
//! travels in the usual frames and through pinned slots. A receiver cannot take frames faster than
//! its device empties the slots, so it pulls the message one slot at a time.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::channels::Channels;
use super::frame::Frame;
use super::matching::Landing;
use super::pair::Pair;
use super::transfer::Transfer;
use crate::device::{Done, Mark, Memory, Pipes, Place, Stream, Way};
use crate::shm::{Host, Topic};
use crate::team::Health;
use crate::{Buffer, Error, ErrorKind};

/// Each direction has this much pinned memory, of which one message holds two slots at a time.
const SLOTS: usize = 8;
const SLOT_BYTES: usize = 1 << 20;
const SLOTS_PER_MESSAGE: usize = 2;

/// What a transfer needs if its memory, or its peer's, is on a device.
#[derive(Default)]
pub(super) struct Leg {
    /// `None` for a send from the host.
    stream: Option<Arc<dyn Stream>>,
    /// Whether this end could use a pipe, and once matched, whether both could.
    pub(super) is_pipeable: bool,
    has_started: bool,
    /// For a receive, the id of the offer that it has claimed.
    pub(super) offer: u64,
    /// How many bytes the receiver has asked for.
    pub(super) pulled: usize,
    /// How many bytes have been given a slot to be sent from, or have come in frames.
    staged: usize,
    /// The slots in use, oldest first. A sender's are ready after their marks.
    slots: VecDeque<(Buffer, Option<Mark>)>,
}

impl Leg {
    pub(super) fn on(stream: Arc<dyn Stream>) -> Box<Self> {
        Box::new(Self { stream: Some(stream), ..Self::default() })
    }

    /// Whether a receive has asked for frames that have not come.
    pub(super) fn expects_data(&self) -> bool {
        self.staged < self.pulled
    }

    /// Puts a frame's payload into the slots. `None` if it is more than was asked for.
    pub(super) fn absorb(&mut self, mut payload: Buffer, moved: usize) -> Option<()> {
        while !payload.is_empty() {
            let held = self.staged - moved;
            let room =
                self.slots.get(held / SLOT_BYTES)?.0.window(held % SLOT_BYTES, payload.len());
            (!room.is_empty()).then(|| room.copy_from(payload))?;
            self.staged += room.len();
            payload = payload.window(room.len(), usize::MAX);
        }
        Some(())
    }
}

/// One stream's pinned slots.
struct Pool {
    memory: Memory,
    /// By offset, oldest first, each with the point until which the stream may still use it.
    free: VecDeque<(usize, Option<Mark>)>,
}

impl Pool {
    fn take(&mut self, len: usize) -> Done<Option<Buffer>> {
        let is_free = match self.free.front() {
            Some((_, Some(mark))) => mark.has_passed()?,
            front => front.is_some(),
        };
        let offset = is_free.then(|| self.free.pop_front()).flatten();
        Ok(offset.map(|(offset, _)| self.memory.buffer().part(offset, len.min(SLOT_BYTES))))
    }

    fn give(&mut self, slot: Buffer, mark: Option<Mark>) {
        let offset = slot.as_ptr().addr() - self.memory.buffer().as_ptr().addr();
        self.free.push_back((offset, mark));
    }
}

pub(super) struct Ferry {
    health: Arc<Health>,
    pipes: Pipes,
    /// By stream.
    pools: BTreeMap<usize, Pool>,
}

impl Ferry {
    pub(super) fn new(health: Arc<Health>, host: Arc<Host>) -> Self {
        let pipes = Pipes::new(health.clone(), host, Topic::Messages);
        Self { health, pipes, pools: BTreeMap::new() }
    }

    /// Notes whether a transfer that was just posted could use a pipe.
    pub(super) fn admit(&mut self, leg: &mut Leg) {
        leg.is_pipeable = leg.stream.as_deref().is_some_and(|stream| self.pipes.serves(stream));
    }

    fn blame(&self, reason: String) -> Error {
        let roster = &self.health.roster;
        Error::new(ErrorKind::System, reason).at(roster.label(roster.rank))
    }

    fn pool(&mut self, stream: &dyn Stream) -> Done<&mut Pool> {
        Ok(match self.pools.entry(stream.id()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Pool {
                memory: Memory::new(
                    stream,
                    Place::Pinned,
                    SLOTS * SLOT_BYTES,
                    &self.health.devices,
                )?,
                free: (0..SLOTS).map(|index| (index * SLOT_BYTES, None)).collect(),
            }),
        })
    }

    /// Moves the first message in each direction on, if it is the ferry's. True if either moved.
    pub(super) fn serve(
        &mut self,
        peer: usize,
        pair: &mut Pair,
        channels: &mut Channels,
    ) -> Result<bool, Error> {
        let sent = self.send(peer, pair, channels);
        let served = sent.and_then(|sent| Ok(self.receive(peer, pair)? || sent));
        served.map_err(|reason| self.blame(reason))
    }

    /// Chooses the route, and has the stream wait for the tensor. False while a self-test runs.
    fn start(&mut self, peer: usize, transfer: &mut Transfer) -> Done<bool> {
        let Transfer { leg: Some(leg), owner, data, .. } = transfer else { return Ok(false) };
        let Some(stream) = leg.stream.as_ref().filter(|_| !leg.has_started) else {
            return Ok(true);
        };
        let devices = &self.health.devices;
        if !leg.is_pipeable {
            let reason = "one end of a message was on the CPU, or on a second device of its rank";
            devices.note_peer(peer, Way::Staged, reason, false);
        } else if !self.pipes.test(peer, stream)? {
            return Ok(false);
        }
        let pipe = self.pipes.to(peer).filter(|_| leg.is_pipeable);
        devices.count(pipe.as_ref().map_or(Way::Staged, |pipe| pipe.way()), data.len());
        (leg.is_pipeable, leg.has_started) = (pipe.is_some(), true);
        owner.start().map(|()| true)
    }

    fn send(&mut self, peer: usize, pair: &mut Pair, channels: &mut Channels) -> Done<bool> {
        let Some(send) = pair.outgoing.front_mut() else { return Ok(false) };
        if !self.start(peer, send)? {
            return Ok(false);
        }
        let (data, moved) = (send.data, send.moved);
        let leg = send.leg.as_deref_mut().expect("it has started");
        if let (true, Some(stream), Some(pipe)) =
            (leg.is_pipeable, &leg.stream, self.pipes.to(peer))
        {
            let chunk = data.on_device().window(moved, pipe.capacity());
            let has_sent = !chunk.is_empty() && pipe.try_send(stream, chunk)?;
            if has_sent {
                send.advance(chunk.len());
            }
            if pipe.flush()? && send.moved == data.len() {
                pair.outgoing
                    .pop_front()
                    .into_iter()
                    .for_each(|send| send.succeed(&self.health, None));
                return Ok(true);
            }
            return Ok(has_sent);
        }

        let wanted = data.window(0, leg.pulled);
        let (source, has_fetched) = match leg.stream.clone() {
            Some(stream) => self.fetch(leg, &stream, wanted, moved)?,
            None => (wanted.window(moved, usize::MAX), false),
        };
        let piece = source.window(0, channels.piece(peer));
        if piece.is_empty() {
            return Ok(has_fetched);
        }
        let written =
            channels.write(peer, Frame::Data, piece).map_err(|error| error.to_string())?;
        let Some(mark) = written else { return Ok(has_fetched) };
        if let Some(stream) = &leg.stream
            && piece.len() == source.len()
            && let Some((slot, _)) = leg.slots.pop_front()
        {
            self.pool(&**stream)?.give(slot, None);
        }
        if send.advance(piece.len()) {
            pair.written.extend(pair.outgoing.pop_front().map(|send| (mark, send)));
        }
        Ok(true)
    }

    /// Starts to fetch the next slot of what is `wanted`, and tells whether it could. It also gives
    /// the unsent rest of the first slot, if that is ready.
    ///
    /// A slot is taken only for bytes that were asked for, so a sender's slots always come free.
    fn fetch(
        &mut self,
        leg: &mut Leg,
        stream: &Arc<dyn Stream>,
        wanted: Buffer,
        moved: usize,
    ) -> Done<(Buffer, bool)> {
        let (rest, before) = (wanted.on_device().window(leg.staged, SLOT_BYTES), leg.staged);
        if leg.slots.len() < SLOTS_PER_MESSAGE
            && !rest.is_empty()
            && let Some(slot) = self.pool(&**stream)?.take(rest.len())?
        {
            stream.copy(slot, rest)?;
            leg.slots.push_back((slot, Some(Mark::on(stream)?)));
            leg.staged += slot.len();
        }
        let mut ready = Buffer::EMPTY;
        if let Some((slot, mark)) = leg.slots.front_mut()
            && mark.as_ref().map_or(Ok(true), Mark::has_passed)?
        {
            (*mark, ready) = (None, slot.window(moved % SLOT_BYTES, usize::MAX));
        }
        Ok((ready, leg.staged > before))
    }

    fn receive(&mut self, peer: usize, pair: &mut Pair) -> Done<bool> {
        let Some(receive) = pair.incoming.front_mut() else { return Ok(false) };
        if !self.start(peer, receive)? {
            return Ok(false);
        }
        let (data, moved) = (receive.data.on_device(), receive.moved);
        let leg = receive.leg.as_deref_mut().expect("it has started");
        let stream = leg.stream.clone().expect("a receive on the host has no leg");
        let (mut stored, mut has_pulled) = (0, false);
        if let Some(pipe) = self.pipes.to(peer).filter(|_| leg.is_pipeable) {
            let target = data.window(moved, pipe.capacity());
            if pipe.try_receive(&stream, target)? {
                stored = target.len();
            }
        } else {
            let pool = self.pool(&*stream)?;
            if let Some(&(slot, _)) =
                leg.slots.front().filter(|(s, _)| leg.staged - moved >= s.len())
            {
                stream.copy(data.part(moved, slot.len()), slot)?;
                pool.give(slot, Some(Mark::on(&stream)?));
                leg.slots.pop_front();
                stored = slot.len();
            }
            if leg.slots.len() < SLOTS_PER_MESSAGE
                && leg.pulled < data.len()
                && let Some(slot) = pool.take(data.len() - leg.pulled)?
            {
                pair.replies.push_back(Frame::Pull { id: leg.offer, len: slot.len() as u64 });
                leg.slots.push_back((slot, None));
                leg.pulled += slot.len();
                has_pulled = true;
            }
        }
        if stored > 0 && receive.advance(stored) {
            pair.incoming.pop_front().into_iter().for_each(|r| r.succeed(&self.health, Some(peer)));
        }
        Ok(stored > 0 || has_pulled)
    }

    /// Stores the first of the small messages that came whole from a CPU. True if it could.
    pub(super) fn land(&mut self, landings: &mut VecDeque<Landing>) -> Result<bool, Error> {
        let Some(landing) = landings.front_mut() else { return Ok(false) };
        if !self.store(landing).map_err(|reason| self.blame(reason))? {
            return Ok(false);
        }
        let succeed =
            |landing: Landing| landing.receive.succeed(&self.health, Some(landing.sender));
        landings.pop_front().into_iter().for_each(succeed);
        Ok(true)
    }

    fn store(&mut self, Landing { receive, sender, message }: &mut Landing) -> Done<bool> {
        self.start(*sender, receive)?;
        let stream = receive.leg.as_ref().and_then(|leg| leg.stream.as_ref());
        let stream = stream.expect("only a receive on a device lands");
        let pool = self.pool(&**stream)?;
        let Some(slot) = pool.take(receive.data.len())? else { return Ok(false) };
        slot.copy_from(message.buffer());
        stream.copy(receive.data.on_device(), slot)?;
        pool.give(slot, Some(Mark::on(stream)?));
        Ok(true)
    }
}
