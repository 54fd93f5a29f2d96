//! A queue of frames from each rank of a host to each other, itself included.
//!
//! A ring lies in its writer's segment. The reader has that mapped, so a frame outlives its writer.
//!
//! A frame starts with its own flag, so a short one crosses between the cores as one cache line.
//! Before the writer sets that flag, it clears the one of the frame that will follow.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::team::ShmTeam;
use crate::base::error::Result;
use crate::memory::buffer::Buffer;
use crate::memory::one_way_copy::OneWayCopy;
use crate::transport::{FRAME_HEADER, FrameHeader, LaneKind};

/// A frame starts on a cache line, with its flag and then the header.
const LINE: usize = 64;
const HEADER_AT: usize = 8;
const INLINE_AT: usize = HEADER_AT + FRAME_HEADER;

/// A flag is one more than its payload's length, or else one of these.
const NO_FRAME: u64 = 0;
const NEXT_LAP: u64 = u64::MAX;

/// Each gets its full space until a process has used this much, and [`SMALL_RING`] after that.
const BUDGET: usize = 32 << 20;

/// The longest payload.
pub(crate) const LONGEST: usize = 64 << 10;

/// Holds two of the largest frames, so that one fits wherever the last ended.
const SMALL_RING: usize = 3 * LONGEST;

/// A reader wakes the writer only once in so many bytes. A writer that waits for room has left it
/// more than that to read.
const WAKE_EVERY: u64 = LONGEST as u64 / 4;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

/// The lap in the high half, and the offset in the low. A later position is greater.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position(u64);

impl Position {
    fn offset(self) -> usize {
        self.0 as u32 as usize
    }

    fn after(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    fn a_lap_later(self) -> Self {
        Self(self.0 + (1 << 32))
    }

    fn start_of_next_lap(self) -> Self {
        Self(self.a_lap_later().0 >> 32 << 32)
    }
}

/// What a writer knows of the frames that will follow.
#[derive(Clone, Copy)]
pub(crate) enum Next {
    /// They may be anything, but probably resemble this one.
    Unknown,
    /// This is a fragment of a message of so many bytes, whose reader is taking them.
    Fragments { message: usize },
}

#[derive(Clone, Copy, Default)]
struct Ends {
    /// The size of the ring to the peer, or 0 before its first use.
    capacity: usize,
    written: Position,
    /// How far the peer had read when last asked.
    freed: Position,
    /// A flag beyond the next frame's, which has been cleared in advance.
    cleared: Position,
    copier: OneWayCopy,
    /// Until the peer's ring exists, even reading it would allocate memory.
    can_read: bool,
    read: Position,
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

    pub(crate) fn shm(&self) -> &ShmTeam {
        &self.shm
    }

    pub(crate) fn allocated(&self) -> usize {
        self.ends.iter().map(|ends| ends.capacity).sum()
    }

    pub(crate) fn notify(&self, peer: usize) {
        self.shm.members[peer].peer.iter().for_each(|peer| peer.notify());
    }

    /// Appends a frame to the ring to `peer`, unless it is full.
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        peer: usize,
        header: FrameHeader,
        payload: Buffer<'_>,
        next: Next,
    ) -> Result<bool> {
        if self.ends[peer].capacity == 0 {
            self.allocate(peer)?;
        }
        let (shm, ends) = (&*self.shm, &mut self.ends[peer]);
        let (rank, layout, (payload_at, len)) = (shm.rank, &shm.layout, frame_shape(payload.len()));
        // A message that fits in L2 stays there at both ends, if the ring takes little of it.
        let lap = match next {
            Next::Fragments { message } if message <= layout.host.level2 => {
                (layout.host.level2 / 4).clamp(SMALL_RING, ends.capacity)
            }
            _ => ends.capacity,
        };
        let needed = len + 2 * LINE;
        let wraps = ends.written.offset() + needed > lap;
        let start = if wraps { ends.written.start_of_next_lap() } else { ends.written };
        let is_full = |freed: Position| start.after(needed) > freed.a_lap_later();
        if is_full(ends.freed) {
            ends.freed = Position(shm.segment(peer).flag(layout.ring_head(rank)).read());
            if is_full(ends.freed) {
                return Ok(false);
            }
        }
        let (mine, ring_at) = (shm.segment(rank), layout.ring(peer));
        let flag = |position: Position| mine.flag(ring_at + position.offset());
        let rest = mine.buffer(ring_at + start.offset(), ends.capacity - start.offset());
        if ends.cleared != start.after(len) {
            flag(start.after(len)).publish(NO_FRAME);
        }
        // The reader polls the first line, so that is written last and at once.
        ends.copier.copy(rest.part(payload_at, payload.len()), payload);
        rest.part(HEADER_AT, FRAME_HEADER).write(&header);
        flag(start).publish(payload.len() as u64 + 1);
        if wraps {
            flag(ends.written).publish(NEXT_LAP);
        }
        ends.written = start.after(len);
        shm.wake(LaneKind::Messages, [peer]);
        // If the next frame is one line, it will not have to wait for a second.
        ends.cleared = start.after(len + LINE);
        flag(ends.cleared).publish(NO_FRAME);
        let expected = if matches!(next, Next::Unknown) { len } else { 0 };
        ends.copier.prepare(rest.window(len + LINE, expected));
        Ok(true)
    }

    /// Hands the next frame from `peer` to `reader`, if there is one, and then frees it.
    pub(crate) fn read<T>(
        &mut self,
        peer: usize,
        reader: impl FnOnce(FrameHeader, Buffer<'_>) -> T,
    ) -> Option<T> {
        self.read_if(peer, 0, |header, payload| Some(reader(header, payload)))
    }

    /// As [`RingBuffers::read`], but it looks `spins` times more for a frame, which stays if
    /// `reader` gives `None`.
    #[inline(always)]
    pub(crate) fn read_if<T>(
        &mut self,
        peer: usize,
        spins: u32,
        reader: impl FnOnce(FrameHeader, Buffer<'_>) -> Option<T>,
    ) -> Option<T> {
        let (shm, ends) = (&*self.shm, &mut self.ends[peer]);
        let (rank, layout, theirs) = (shm.rank, &shm.layout, shm.segment(peer));
        ends.can_read = ends.can_read || theirs.flag(layout.ring_exists(rank)).read() != 0;
        let ring_at = ends.can_read.then(|| layout.ring(rank))?;
        let flag = theirs.flag(ring_at + ends.read.offset());
        let mut value = (0..=spins).map(|_| flag.read()).find(|&value| value != NO_FRAME)?;
        let mut start = ends.read;
        if value == NEXT_LAP {
            (start, value) = (start.start_of_next_lap(), theirs.flag(ring_at).read());
        }
        let payload = value as usize - 1;
        let (payload_at, len) = frame_shape(payload);
        let frame = theirs.buffer(ring_at + start.offset(), len);
        let result =
            reader(frame.part(HEADER_AT, FRAME_HEADER).read(), frame.part(payload_at, payload))?;
        let before = std::mem::replace(&mut ends.read, start.after(len));
        shm.segment(rank).flag(layout.ring_head(peer)).publish(ends.read.0);
        if before.0 / WAKE_EVERY != ends.read.0 / WAKE_EVERY {
            shm.wake(LaneKind::Messages, [peer]);
        }
        Some(result)
    }

    #[cold]
    fn allocate(&mut self, peer: usize) -> Result<()> {
        let ShmTeam { rank, layout, .. } = *self.shm;
        let (spent, space) = (ALLOCATED.load(Ordering::Relaxed), layout.ring_space());
        let capacity = if spent + space <= BUDGET { space } else { SMALL_RING };
        let mine = self.shm.segment(rank);
        mine.populate(layout.ring(peer), capacity)?;
        mine.flag(layout.ring_exists(peer)).publish(1);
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

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::memory::buffer::Scratch;
    use crate::testing::{host_views, seeded};
    use crate::transport::shm::team::{HostConfig, Layout};

    proptest! {
        #![proptest_config(seeded(20))]

        /// Payloads are not zero, so that a flag which was not cleared would read as a frame.
        #[test]
        fn frames_arrive_whole_and_in_order_and_an_empty_ring_always_has_room(
            seed: u64,
            eagerness in 1..8u8,
        ) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let hosts = host_views(Layout::new(2, HostConfig::for_tests(false)), 2);
            let [mut writer, mut reader] = [0, 1].map(|rank| RingBuffers::new(hosts[rank].clone()));
            let mut unread = VecDeque::new();
            for _ in 0..3000 {
                if rng.u8(..8) < eagerness {
                    let longest = [40, 200, LONGEST][rng.usize(..3)];
                    let (header, bytes) = ([rng.u8(..); _], vec![rng.u8(1..); rng.usize(..=longest)]);
                    let next = if rng.u8(..9) == 0 { Next::Fragments { message: 1 } } else { Next::Unknown };
                    match writer.write(1, header, Scratch::new(bytes.clone()).buffer(), next) {
                        Ok(true) => unread.push_back((header, bytes)),
                        full => prop_assert!(full == Ok(false) && !unread.is_empty()),
                    }
                } else {
                    prop_assert!(reader.read_if(0, 1, |_, _| None::<()>).is_none());
                    let frame = reader.read(0, |header, payload| (header, payload.to_vec()));
                    prop_assert!(frame == unread.pop_front());
                }
            }
        }
    }
}
