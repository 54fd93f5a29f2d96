//! A queue of frames from each rank of a host to each other, itself included.
//!
//! A ring lies in its writer's segment. The reader has that mapped, so a frame outlives its writer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::team::ShmTeam;
use crate::base::error::Result;
use crate::memory::adaptive_copy::AdaptiveCopy;
use crate::memory::buffer::Buffer;
use crate::transport::{FRAME_HEADER, FrameHeader, LaneKind};

/// A frame starts on a cache line, with the payload's length and then the header.
const LINE: usize = 64;
const HEADER_AT: usize = 8;
const INLINE_AT: usize = HEADER_AT + FRAME_HEADER;

/// In place of a length: the next frame is at the start of the ring.
const WRAP: u64 = u64::MAX;

/// Each gets its full space until a process has used this much, and [`SMALL_RING`] after that.
const BUDGET: usize = 32 << 20;

/// Holds two of the largest frames, so that one fits wherever the last ended.
const SMALL_RING: usize = 192 << 10;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

/// Positions count bytes from the ring's first use, and never wrap.
#[derive(Clone, Copy, Default)]
struct Ends {
    /// The size of the ring to the peer, or 0 before its first use.
    capacity: usize,
    written: usize,
    /// How far the peer had read when last asked.
    freed: usize,
    read: usize,
    copier: AdaptiveCopy,
}

pub(crate) struct RingBuffers {
    shm: Arc<ShmTeam>,
    ends: Vec<Ends>,
}

/// Where in its frame a payload starts, and the size of the whole frame.
fn frame_shape(payload: usize) -> (usize, usize) {
    let at = if INLINE_AT + payload <= LINE { INLINE_AT } else { LINE };
    (at, (at + payload).next_multiple_of(LINE))
}

impl RingBuffers {
    pub(crate) fn new(shm: Arc<ShmTeam>) -> Self {
        Self { ends: vec![Ends::default(); shm.layout.size], shm }
    }

    pub(crate) fn allocated(&self) -> usize {
        self.ends.iter().map(|ends| ends.capacity).sum()
    }

    pub(crate) fn set_doorbell(&self, wanted: bool) {
        self.shm.set_doorbell(LaneKind::Messages, wanted);
    }

    pub(crate) fn notify(&self, peer: usize) {
        self.shm.members[peer].peer.iter().for_each(|peer| peer.notify());
    }

    /// Appends a frame to the ring to `peer`, unless it is full.
    pub(crate) fn write(
        &mut self,
        peer: usize,
        header: FrameHeader,
        payload: Buffer<'_>,
    ) -> Result<bool> {
        if self.ends[peer].capacity == 0 {
            self.allocate(peer)?;
        }
        let ShmTeam { rank, layout, .. } = *self.shm;
        let ends = &mut self.ends[peer];
        let (payload_at, len) = frame_shape(payload.len());
        let to_end = ends.capacity - ends.written % ends.capacity;
        let skipped = if len > to_end { to_end } else { 0 };
        let tail = ends.written + skipped + len;
        if tail - ends.freed > ends.capacity {
            ends.freed = self.shm.segment(peer).flag(layout.ring_head(rank)).read() as usize;
            if tail - ends.freed > ends.capacity {
                return Ok(false);
            }
        }
        let mine = self.shm.segment(rank);
        let ring = mine.buffer(layout.ring(peer), ends.capacity);
        if skipped > 0 {
            ring.part(ends.capacity - skipped, LINE).write(&WRAP);
        }
        let frame = ring.part((tail - len) % ends.capacity, len);
        frame.write(&(payload.len() as u64));
        frame.part(HEADER_AT, FRAME_HEADER).write(&header);
        ends.copier.copy(frame.part(payload_at, payload.len()), payload);
        ends.written = tail;
        mine.flag(layout.ring_tail(peer)).publish(tail as u64);
        self.shm.wake(LaneKind::Messages, [peer]);
        ring.part(tail % ends.capacity, 0).expect_write();
        Ok(true)
    }

    /// Hands the next frame from `peer` to `reader`, if there is one, and then frees it.
    pub(crate) fn read<T>(
        &mut self,
        peer: usize,
        reader: impl FnOnce(FrameHeader, Buffer<'_>) -> T,
    ) -> Option<T> {
        self.read_if(peer, |header, payload| Some(reader(header, payload)))
    }

    pub(crate) fn has_frame(&self, peer: usize) -> bool {
        let ShmTeam { rank, layout, .. } = *self.shm;
        self.shm.segment(peer).flag(layout.ring_tail(rank)).read() != self.ends[peer].read as u64
    }

    /// As [`RingBuffers::read`], but the frame stays if `reader` gives `None`.
    pub(crate) fn read_if<T>(
        &mut self,
        peer: usize,
        reader: impl FnOnce(FrameHeader, Buffer<'_>) -> Option<T>,
    ) -> Option<T> {
        if !self.has_frame(peer) {
            return None;
        }
        let ShmTeam { rank, layout, .. } = *self.shm;
        let (theirs, read) = (self.shm.segment(peer), &mut self.ends[peer].read);
        let capacity = theirs.flag(layout.ring_tail(rank) + 8).read() as usize;
        let ring = theirs.buffer(layout.ring(rank), capacity);
        let length_at = |read: usize| ring.part(read % capacity, 8).read::<u64>();
        if length_at(*read) == WRAP {
            *read = read.next_multiple_of(capacity);
        }
        let payload = length_at(*read) as usize;
        let (payload_at, len) = frame_shape(payload);
        let frame = ring.part(*read % capacity, len);
        let value =
            reader(frame.part(HEADER_AT, FRAME_HEADER).read(), frame.part(payload_at, payload))?;
        *read += len;
        self.shm.segment(rank).flag(layout.ring_head(peer)).publish(*read as u64);
        self.shm.wake(LaneKind::Messages, [peer]);
        Some(value)
    }

    fn allocate(&mut self, peer: usize) -> Result<()> {
        let ShmTeam { rank, layout, .. } = *self.shm;
        let (spent, space) = (ALLOCATED.load(Ordering::Relaxed), layout.ring_space());
        let capacity = if spent + space <= BUDGET { space } else { SMALL_RING };
        let mine = self.shm.segment(rank);
        mine.populate(layout.ring(peer), capacity)?;
        mine.flag(layout.ring_tail(peer) + 8).publish(capacity as u64);
        ALLOCATED.fetch_add(capacity, Ordering::Relaxed);
        self.ends[peer].capacity = capacity;
        Ok(())
    }
}

impl Drop for RingBuffers {
    fn drop(&mut self) {
        ALLOCATED.fetch_sub(self.allocated(), Ordering::Relaxed);
    }
}
