//! [`Rounds`] in shared memory.
//!
//! A rank writes round `k` into its slot `k % 2`. No acknowledgement is needed: a rank publishes
//! round `k + 1` only after it has read round `k`, so once all have, slot `k % 2` is free again.

use std::future::poll_fn;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;

use super::rounds::{Round, Rounds};
use super::team::{HostConfig, MOST_CAPACITY, SLOT_HEADER, ShmTeam};
use crate::call::arrivals::{ARE_COUNTED, Arrivals, Lateness};
use crate::call::signature::Signature;
use crate::memory::buffer::Buffer;
use crate::memory::one_way_copy::OneWayCopy;
use crate::transport::LaneKind;

/// A slot's first line: the flag, the signature, and then a send slot of a few bytes.
const SIGNATURE_AT: usize = 8;
const INLINE_AT: usize = SIGNATURE_AT + size_of::<Signature>();

/// A peer's flag is noticed sooner by looking again than by polling the whole task. This many looks
/// take about as long as such a poll.
const SPINS_PER_POLL: u32 = 128;

/// A wait that ends within so many looks, or a few microseconds, is not timed. Trades the cost of
/// the clock to the shortest calls against knowing who came last to them.
const UNTIMED_SPINS: u32 = 8192;

/// Keeps one poll short, however long the collective. A poll costs as much as copying 4 KiB.
const BYTES_PER_POLL: usize = 256 << 10;

/// What a slot's flag says.
#[derive(Clone, Copy, Default)]
struct SlotHeader {
    round: u8,
    has_more: bool,
    /// Whether the send slot says where the data lies, instead of holding it.
    is_export: bool,
    len: usize,
    lateness: Lateness,
}

const _: () = assert!(MOST_CAPACITY < 1 << 22);

impl SlotHeader {
    fn pack(self) -> u64 {
        let bits = u64::from(self.has_more) << 31 | u64::from(self.is_export) << 30;
        u64::from(self.lateness.0 as u32) << 32
            | bits
            | (self.len as u64) << 8
            | u64::from(self.round)
    }

    fn unpack(word: u64) -> Self {
        Self {
            round: word as u8,
            has_more: word & 1 << 31 != 0,
            is_export: word & 1 << 30 != 0,
            len: (word >> 8 & 0x3f_ffff) as usize,
            lateness: Lateness((word >> 32) as i32),
        }
    }
}

/// What the rounds of one call have found of the ranks' arrivals.
#[derive(Default)]
pub(crate) struct CallTiming {
    /// Whether there is anything to count, or to tell in the next call.
    pub(crate) has_news: bool,
    /// What all have told of the previous call.
    pub(crate) arrivals: Arrivals,
    /// For the first round of each step, in a team on one host.
    pub(crate) waited: Duration,
    waiting_since: Option<Instant>,
}

pub(crate) struct Slots {
    shm: Arc<ShmTeam>,
    /// The last round published. It may wrap, since ranks are never two rounds apart.
    round: u8,
    published: SlotHeader,
    send_len: AtomicUsize,
    /// This step's signature, and whether its first round, which carries that, is still to come.
    signature: Option<Signature>,
    is_first_round: bool,
    has_head_start: bool,
    /// The most bytes that the rounds have moved since one last ended its poll.
    unyielded: usize,
    copier: OneWayCopy,
    /// What this rank's flags tell of its arrival at the previous call.
    pub(crate) lateness: Lateness,
    pub(crate) timing: CallTiming,
}

impl Slots {
    pub(crate) fn new(shm: Arc<ShmTeam>) -> Self {
        let (round, published, send_len, signature, is_first_round, has_head_start, copier) =
            Default::default();
        Self {
            shm,
            round,
            published,
            send_len,
            signature,
            is_first_round,
            has_head_start,
            unyielded: 0,
            copier,
            lateness: Lateness::default(),
            timing: CallTiming::default(),
        }
    }

    /// Starts a step.
    pub(crate) fn set_signature(&mut self, signature: Signature) {
        (self.signature, self.is_first_round) = (Some(signature), true);
    }

    /// The first round has been published before the step's algorithm began.
    pub(crate) fn give_head_start(&mut self) {
        self.has_head_start = true;
    }

    /// What the flags say, if every rank has published by the last of `spins` more looks.
    #[inline(always)]
    pub(crate) fn spin(&mut self, spins: u32) -> Option<Round> {
        let mut round = Round { has_signatures: self.is_first_round, ..Round::default() };
        let (mut next, mut now) = (0, spins.min(UNTIMED_SPINS));
        let mut later = spins - now;
        while !self.read_flags(&mut next, &mut round, now) {
            self.start_waiting();
            if later == 0 {
                return None;
            }
            now = take(&mut later);
        }
        Some(round)
    }

    #[cold]
    fn start_waiting(&mut self) {
        if ARE_COUNTED && self.is_first_round && !self.host().uses_network {
            self.timing.has_news = true;
            self.timing.waiting_since.get_or_insert_with(Instant::now);
        }
    }

    #[cold]
    fn time_round(&mut self) {
        let told = |rank| if rank == self.rank() { self.published } else { self.header(rank) };
        let mut arrivals = Arrivals::default();
        (0..self.size()).for_each(|rank| arrivals.merge(Arrivals::of(rank, told(rank).lateness)));
        let timing = &mut self.timing;
        timing.waited +=
            timing.waiting_since.take().map_or(Duration::ZERO, |since| since.elapsed());
        (timing.has_news, timing.arrivals) = (true, arrivals);
    }

    /// Adds to `round` the flags from rank `next` on, as far as they are published.
    #[inline(always)]
    fn read_flags(&self, next: &mut usize, round: &mut Round, mut spins: u32) -> bool {
        let slot = self.slot(self.round);
        while *next < self.size() {
            // This rank's own line is left to the peers that are reading it.
            let mut header = self.published;
            if *next != self.rank() {
                let flag = self.shm.segment(*next).flag(slot);
                header = SlotHeader::unpack(flag.read());
                while header.round != self.round {
                    let Some(left) = spins.checked_sub(1) else { return false };
                    (spins, header) = (left, SlotHeader::unpack(flag.read()));
                }
            }
            round.has_more |= header.has_more;
            round.has_export |= header.is_export;
            round.has_data |= !header.is_export && header.len > 0;
            round.has_lateness |= header.lateness.0 != 0;
            *next += 1;
        }
        true
    }

    /// Every rank has published the round.
    #[inline(always)]
    pub(crate) fn end_round(&mut self, round: Round) {
        if ARE_COUNTED && (round.has_lateness || self.timing.has_news) && self.is_first_round {
            self.time_round();
        }
        (self.is_first_round, self.has_head_start) = (false, false);
        // So all have finished with the other slot, and the next round starts by writing there.
        let next_slot = self.slot(self.round.wrapping_add(1));
        self.shm.segment(self.rank()).buffer(next_slot, 8).expect_write();
    }

    pub(crate) fn shm(&self) -> &Arc<ShmTeam> {
        &self.shm
    }

    pub(crate) fn host(&self) -> HostConfig {
        self.shm.layout.host
    }

    /// As [`Rounds::publish`], for a send slot that says where the data lies.
    pub(crate) fn publish_export(&mut self) {
        self.publish_header(false, true);
    }

    #[inline(always)]
    fn publish_header(&mut self, has_more: bool, is_export: bool) {
        self.round = self.round.wrapping_add(1);
        if let (true, Some(signature)) = (self.is_first_round, &self.signature) {
            self.signature_bytes(self.rank()).write(signature);
        }
        let len = take(self.send_len.get_mut());
        let header =
            SlotHeader { round: self.round, has_more, is_export, len, lateness: self.lateness };
        self.shm.segment(self.rank()).flag(self.slot(self.round)).publish(header.pack());
        self.published = header;
        self.shm.wake(LaneKind::Collectives, 0..self.size());
    }

    fn slot(&self, round: u8) -> usize {
        self.shm.layout.slot(round as usize % 2)
    }

    #[inline]
    fn header(&self, rank: usize) -> SlotHeader {
        SlotHeader::unpack(self.shm.segment(rank).flag(self.slot(self.round)).read())
    }

    #[inline(always)]
    fn payload(&self, rank: usize, round: u8, len: usize) -> Buffer<'_> {
        assert!(len <= self.capacity());
        let (owner, at) = match self.size() {
            _ if INLINE_AT + len <= SLOT_HEADER => (rank, self.slot(round) + INLINE_AT),
            // Two ranks swap send slots: each writes where it has just read. The lines are then already
            // in its cache, and cross between the cores once per round instead of twice.
            2 => ((rank + round as usize) % 2, self.slot(0) + SLOT_HEADER),
            _ => (rank, self.slot(round) + SLOT_HEADER),
        };
        self.shm.segment(owner).buffer(at, len)
    }

    fn signature_bytes(&self, rank: usize) -> Buffer<'_> {
        self.shm.segment(rank).buffer(self.slot(self.round) + SIGNATURE_AT, size_of::<Signature>())
    }
}

impl Rounds for Slots {
    fn rank(&self) -> usize {
        self.shm.rank
    }

    fn size(&self) -> usize {
        self.shm.layout.size
    }

    fn capacity(&self) -> usize {
        self.shm.layout.capacity
    }

    #[inline(always)]
    fn send_slot(&self, bytes: usize) -> Buffer<'_> {
        self.send_len.store(bytes, Relaxed);
        self.payload(self.rank(), self.round.wrapping_add(1), bytes)
    }

    #[inline(always)]
    fn fill_one_way(&mut self, data: Buffer<'_>) {
        if INLINE_AT + data.len() <= SLOT_HEADER {
            return self.send_slot(data.len()).copy_from(data);
        }
        let mut copier = self.copier;
        copier.copy(self.send_slot(data.len()), data);
        self.copier = copier;
    }

    #[inline(always)]
    fn expect_one_way(&mut self, bytes: usize) {
        if INLINE_AT + self.published.len > SLOT_HEADER {
            let mut copier = self.copier;
            copier.prepare(self.payload(self.rank(), self.round.wrapping_add(1), bytes));
            self.copier = copier;
        }
    }

    #[inline(always)]
    fn publish(&mut self, has_more: bool) {
        self.publish_header(has_more, false);
    }

    fn is_oversubscribed(&self) -> bool {
        self.host().is_oversubscribed
    }

    fn has_head_start(&self) -> bool {
        self.has_head_start
    }

    async fn wait(&mut self) -> Round {
        let mut round = Round { has_signatures: self.is_first_round, ..Round::default() };
        self.unyielded = if round.has_signatures { 0 } else { self.unyielded + self.capacity() };
        if self.unyielded >= BYTES_PER_POLL {
            self.unyielded = 0;
            yield_now().await;
        }
        let (mut next, mut has_advanced) = (0, !round.has_signatures);
        poll_fn(|context| {
            if take(&mut has_advanced) {
                context.waker().wake_by_ref();
            }
            if self.read_flags(&mut next, &mut round, SPINS_PER_POLL) {
                return Poll::Ready(());
            }
            self.start_waiting();
            Poll::Pending
        })
        .await;
        self.end_round(round);
        round
    }

    #[inline]
    fn signature(&self, rank: usize) -> Signature {
        // This rank's own slot is left to the peers that are reading it.
        let own = self.signature.filter(|_| rank == self.rank());
        own.unwrap_or_else(|| self.signature_bytes(rank).read())
    }

    #[inline(always)]
    fn peer_slot(&self, rank: usize) -> Buffer<'_> {
        self.payload(rank, self.round, self.header(rank).len)
    }
}
