//! Pinned and device memory for the chunks of messages, up to a limit.
//!
//! A pool grows by segments, and hands out blocks of them. Taking and dropping a block never calls
//! the driver.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::driver::IpcHandle;
use super::fence::Fence;
use super::release::free_when;
use super::report::PoolReport;
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult};

/// Each allocation waits for the device, and each peer opens a segment once. Smaller ones do so more
/// often, and larger ones waste more.
pub(crate) const SEGMENT_BYTES: usize = 16 << 20;

/// Of every block, as of what `cuMemAlloc` gives.
const ALIGNMENT: usize = 512;

pub(crate) struct Pool {
    limit: usize,
    /// How much of the limit may be device memory.
    device_limit: usize,
    segments: Mutex<Vec<Arc<Segment>>>,
    /// Held while the driver allocates, which the lock above never is.
    growing: Mutex<()>,
}

pub(crate) struct Segment {
    pub(super) memory: Allocation,
    /// Set for device memory that peers can open.
    pub(super) handle: Option<IpcHandle>,
    ranges: Mutex<Ranges>,
}

#[derive(Default)]
struct Ranges {
    /// The end of each free range, by its start. No two touch.
    free: BTreeMap<usize, usize>,
    /// Those that were given back while a stream still had work for them.
    busy: Vec<(Range<usize>, Fence)>,
}

/// A part of a segment, which goes back when its last clone is dropped.
#[derive(Clone)]
pub(crate) struct Block(Arc<Lease>);

struct Lease {
    segment: Arc<Segment>,
    offset: usize,
    len: usize,
    fence: OnceLock<Fence>,
}

impl Pool {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, device_limit: limit, segments: Mutex::default(), growing: Mutex::default() }
    }

    /// Device memory cannot be freed while a peer has it open, and any sender that runs ahead fills
    /// its share. So a quarter is left to staged sends, which the first ones to every peer are.
    fn for_both_kinds(limit: usize) -> Self {
        Self { device_limit: limit - limit / 4, ..Self::new(limit) }
    }

    /// This process's pool for sends from a device. It lives while any team uses it.
    pub(crate) fn for_sends(device: &str, limit: usize) -> Arc<Self> {
        static POOLS: Mutex<BTreeMap<String, Weak<Pool>>> = Mutex::new(BTreeMap::new());
        let mut pools = POOLS.lock();
        let listed = pools.entry(device.to_owned()).or_default();
        let pool = listed.upgrade().unwrap_or_else(|| Arc::new(Self::for_both_kinds(limit)));
        *listed = Arc::downgrade(&pool);
        pool
    }

    /// A block of `len` bytes, or else of at least `least`.
    pub(crate) fn take(&self, kind: MemoryKind, len: usize, least: usize) -> Option<Block> {
        let segments = self.segments.lock();
        segments.iter().filter(|segment| segment.kind() == kind).find_map(|segment| {
            let (offset, len) = segment.ranges.lock().take(len, least.min(len))?;
            let (segment, fence) = (segment.clone(), OnceLock::new());
            Some(Block(Arc::new(Lease { segment, offset, len, fence })))
        })
    }

    /// Adds a segment of this kind, unless the limit forbids it. Unused ones of the other kind make
    /// room, if no peer has them open. `allocate` gets the size.
    pub(crate) fn grow(
        &self,
        kind: MemoryKind,
        allocate: impl FnOnce(usize) -> DeviceResult<Segment>,
    ) -> DeviceResult<bool> {
        let _growing = self.growing.lock();
        let mut segments = self.segments.lock();
        let len = self.headroom(&segments, kind).min(SEGMENT_BYTES);
        let mut room = self.limit - segments.iter().map(|segment| segment.len()).sum::<usize>();
        segments.retain(|segment| {
            let goes = room < len && segment.is_spare_for(kind);
            room += if goes { segment.len() } else { 0 };
            !goes
        });
        drop(segments);
        if len > 0 {
            let segment = Arc::new(allocate(len)?);
            self.segments.lock().push(segment);
        }
        Ok(len > 0)
    }

    /// How many bytes of this kind the pool could hand out, if it grew as far as it may.
    pub(crate) fn room(&self, kind: MemoryKind) -> usize {
        let segments = self.segments.lock();
        let of_kind = segments.iter().filter(|segment| segment.kind() == kind);
        let free: usize = of_kind.map(|segment| segment.ranges.lock().free_bytes()).sum();
        free + self.headroom(&segments, kind)
    }

    /// By how many bytes of this kind the pool may grow.
    fn headroom(&self, segments: &[Arc<Segment>], kind: MemoryKind) -> usize {
        let kept = || segments.iter().filter(|segment| !segment.is_spare_for(kind));
        let of_kind: usize = kept().filter(|s| s.kind() == kind).map(|s| s.len()).sum();
        let share = if kind == MemoryKind::Device { self.device_limit } else { self.limit };
        (share - of_kind).min(self.limit - kept().map(|segment| segment.len()).sum::<usize>())
    }

    pub(crate) fn report(&self) -> PoolReport {
        let mut report = PoolReport { limit: self.limit, ..PoolReport::default() };
        for segment in self.segments.lock().iter() {
            match segment.kind() {
                MemoryKind::Device => report.device_memory += segment.len(),
                _ => report.pinned_memory += segment.len(),
            }
            report.in_use += segment.len() - segment.ranges.lock().free_bytes();
        }
        report
    }
}

impl Segment {
    /// The size of `memory` must be a multiple of the alignment.
    pub(super) fn new(memory: Allocation, handle: Option<IpcHandle>) -> Self {
        let mut ranges = Ranges::default();
        ranges.give(0..memory.buffer().len());
        Self { memory, handle, ranges: Mutex::new(ranges) }
    }

    fn kind(&self) -> MemoryKind {
        self.memory.buffer().kind()
    }

    fn len(&self) -> usize {
        self.memory.buffer().len()
    }

    /// Whether it may be freed to make room for `kind`: no block and no peer has it.
    fn is_spare_for(self: &Arc<Self>, kind: MemoryKind) -> bool {
        self.kind() != kind && Arc::strong_count(self) == 1
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let busy = std::mem::take(&mut self.ranges.get_mut().busy);
        free_when(move || busy.iter().all(|(_, fence)| fence.is_passed()), self.memory.clone());
    }
}

impl Ranges {
    /// The offset and the length of the first that is long enough.
    fn take(&mut self, len: usize, least: usize) -> Option<(usize, usize)> {
        self.collect();
        let (&start, &end) = self.free.iter().find(|&(start, end)| end - start >= least)?;
        let len = len.min(end - start);
        self.free.remove(&start);
        let rest = start + len.next_multiple_of(ALIGNMENT);
        self.free.extend((rest < end).then_some((rest, end)));
        Some((start, len))
    }

    fn give(&mut self, Range { start, end }: Range<usize>) {
        let before = self.free.range(..start).next_back().filter(|&(_, &end)| end == start);
        let start = before.map_or(start, |(&start, _)| start);
        let end = self.free.remove(&end).unwrap_or(end);
        self.free.insert(start, end);
    }

    fn collect(&mut self) {
        let done = Vec::from_iter(self.busy.extract_if(.., |(_, fence)| fence.is_passed()));
        done.into_iter().for_each(|(range, _)| self.give(range));
    }

    fn free_bytes(&mut self) -> usize {
        self.collect();
        self.free.iter().map(|(start, end)| end - start).sum()
    }
}

impl Block {
    pub(crate) fn buffer(&self) -> Buffer<'_> {
        self.0.segment.memory.buffer().part(self.0.offset, self.0.len)
    }

    /// The same bytes, which keep the block.
    pub(crate) fn allocation(&self) -> Allocation {
        self.0.segment.memory.part(self.0.offset, self.0.len).keeping(self.clone())
    }

    /// Its segment, and its offset there.
    pub(super) fn place(&self) -> (&Arc<Segment>, usize) {
        (&self.0.segment, self.0.offset)
    }

    /// Keeps the memory from being reused before the stream has passed `fence`. A block has one.
    pub(crate) fn set_fence(&self, fence: Fence) {
        assert!(self.0.fence.set(fence).is_ok(), "a stream uses a block once");
    }

    pub(crate) fn fence(&self) -> Option<&Fence> {
        self.0.fence.get()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let range = self.offset..self.offset + self.len.next_multiple_of(ALIGNMENT);
        let mut ranges = self.segment.ranges.lock();
        match self.fence.take().filter(|fence| !fence.is_passed()) {
            Some(fence) => ranges.busy.push((range, fence)),
            None => ranges.give(range),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::memory::buffer::Scratch;

    const KINDS: [MemoryKind; 2] = [MemoryKind::Pinned, MemoryKind::Device];

    fn segment(kind: MemoryKind, len: usize) -> DeviceResult<Segment> {
        let memory = Arc::new(Scratch::zeroed(len));
        // SAFETY: the owner keeps the bytes, and no stream sees them.
        let memory =
            unsafe { Allocation::new(Buffer::new(kind, memory.buffer().as_ptr(), len), memory) };
        Ok(Segment::new(memory, None))
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(60))]

        #[test]
        fn blocks_never_overlap_and_all_memory_comes_back(
            limit in 0..40usize,
            is_exporting: bool,
            steps in prop::collection::vec((0..2usize, 1..9_000_000usize, prop::option::of(0..50usize)), 0..60),
        ) {
            let (limit, mut held) = (limit << 20, Vec::<Block>::new());
            // As CUDA IPC keeps every segment that it has exported.
            let (pool, mut exported) = (Pool::for_both_kinds(limit), Vec::new());
            for (kind, len, dropped) in steps {
                let (kind, least) = (KINDS[kind], len / 2 + 1);
                let mut block = pool.take(kind, len, least);
                while block.is_none() && pool.grow(kind, |len| segment(kind, len)).unwrap() {
                    block = pool.take(kind, len, least);
                }
                if let Some(block) = block {
                    let span = |b: &Block| (b.buffer().as_ptr().addr(), b.buffer().len());
                    let (start, got) = span(&block);
                    prop_assert!((least..=len).contains(&got) && block.buffer().kind() == kind);
                    prop_assert!(held.iter().map(span).all(|(at, n)| at + n <= start || start + got <= at));
                    if is_exporting && kind == MemoryKind::Device {
                        exported.push(block.place().0.clone());
                    }
                    held.push(block);
                }
                if let Some(index) = dropped.filter(|&index| index < held.len()) {
                    held.swap_remove(index);
                }
                let report = pool.report();
                prop_assert!(report.device_memory + report.pinned_memory <= limit);
                let lens = held.iter().map(|block| block.buffer().len().next_multiple_of(512));
                prop_assert_eq!(report.in_use, lens.sum::<usize>());
            }
            held.clear();
            prop_assert_eq!(pool.room(MemoryKind::Device), limit / 4 * 3);
            let least = if is_exporting { limit / 4 } else { limit };
            prop_assert!(pool.room(MemoryKind::Pinned) >= least);
            let segments = pool.segments.lock();
            prop_assert!(segments.iter().all(|segment| segment.ranges.lock().free.len() == 1));
        }
    }

    #[test]
    fn unused_memory_of_one_kind_makes_room_for_the_other() {
        let ([pinned, device], pool) = (KINDS, Pool::new(SEGMENT_BYTES));
        assert_eq!(pool.grow(pinned, |len| segment(pinned, len)), Ok(true));
        let block = pool.take(pinned, 1, 1);
        assert_eq!(pool.grow(device, |len| segment(device, len)), Ok(false));
        drop(block);
        assert_eq!(pool.grow(device, |len| segment(device, len)), Ok(true));
        assert_eq!((pool.report().pinned_memory, pool.report().device_memory), (0, SEGMENT_BYTES));
    }
}
