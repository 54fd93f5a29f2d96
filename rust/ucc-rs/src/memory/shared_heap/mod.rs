//! This process's shared memory: one `memfd` that only grows, with holes where blocks were freed.

pub(crate) mod block;
mod fork;

use std::collections::{BTreeMap, VecDeque};
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io;
use rustix::param::page_size;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::block::Block;
use crate::memory::buffer::Buffer;
use crate::memory::segment::HUGE_PAGE;

/// No call on fewer bytes gains from sharing, and a block takes a whole page.
pub(crate) const SMALLEST: usize = 4 << 10;

/// One poll works through this much of a peer's block on each thread, so that an abort never waits
/// long.
pub(crate) const CHUNK: usize = 512 << 10;

/// Each block is a mapping, of which Linux allows a process 65,530.
const MOST_BLOCKS: usize = 16 << 10;

/// FSDP2 frees its buffers after every call, and new pages cost more than the call does. So such
/// blocks are kept for this long, up to this many bytes.
const SPARE_TIME: Duration = Duration::from_secs(1);
const SPARE_BYTES: usize = 512 << 20;

pub(crate) struct LiveBlock {
    pub(crate) block: Arc<Block>,
    pub(crate) is_transient: bool,
}

pub(crate) struct Heap {
    file: Option<Arc<OwnedFd>>,
    end: u64,
    /// The blocks in use, by address.
    pub(crate) live: BTreeMap<usize, LiveBlock>,
    /// Freed blocks that wait to be used again, the oldest first.
    spare: VecDeque<(Instant, Arc<Block>)>,
    sweepers: usize,
}

/// The standard library's lock, which unlike `parking_lot`'s can be released in a forked child.
static HEAP: Mutex<Heap> = Mutex::new(Heap::EMPTY);

pub(crate) fn heap() -> MutexGuard<'static, Heap> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(fork::register_handlers);
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Heap {
    pub(crate) const EMPTY: Self =
        Self { file: None, end: 0, live: BTreeMap::new(), spare: VecDeque::new(), sweepers: 0 };

    /// Makes room for a block at the end of the file.
    fn extend(&mut self, len: usize) -> io::Result<(Arc<OwnedFd>, u64)> {
        let file = match &self.file {
            Some(file) => file.clone(),
            None => {
                let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
                let file = fs::memfd_create("ucc_rs tensors", flags)?;
                // A file that cannot shrink cannot raise SIGBUS in those who map it.
                fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
                self.file.insert(Arc::new(file)).clone()
            }
        };
        let offset = self.end.next_multiple_of(if len < HUGE_PAGE { 1 } else { HUGE_PAGE as u64 });
        fs::ftruncate(&*file, offset + len as u64)?;
        self.end = offset + len as u64;
        Ok((file, offset))
    }

    /// Takes out the spare blocks that are too old or too many. Freeing them needs no lock.
    fn surplus(&mut self) -> Vec<Arc<Block>> {
        let mut room = if self.sweepers == 0 { 0 } else { SPARE_BYTES };
        let kept = self.spare.iter().rev().take_while(|(since, block)| {
            let fits = block.len <= room && since.elapsed() < SPARE_TIME;
            room = room.saturating_sub(block.len);
            fits
        });
        let surplus = self.spare.len() - kept.count();
        self.spare.drain(..surplus).map(|(_, block)| block).collect()
    }
}

/// Where in its owner's heap a buffer starts. One fits in the cache line of a flag.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Descriptor {
    pub(crate) block: u64,
    /// Zero for an empty buffer.
    pub(crate) block_len: usize,
    pub(crate) at: usize,
}

impl Descriptor {
    pub(crate) fn new(block: &Block, at: usize) -> Self {
        Self { block: block.offset, block_len: block.len, at }
    }
}

/// The block that holds all of `buffer`, if peers can reach it, and the buffer's offset there.
pub(crate) fn find(buffer: Buffer<'_>) -> Option<(Arc<Block>, usize)> {
    let heap = heap();
    let (_, LiveBlock { block, .. }) = heap.live.range(..=buffer.as_ptr().addr()).next_back()?;
    let at = block.offset_of(buffer).filter(|_| !block.is_private())?;
    Some((block.clone(), at))
}

/// Returns only when the block is private, even if another thread began that.
pub(crate) fn make_private(block: &Block) {
    let _one_at_a_time = heap();
    block.make_private();
}

/// Memory that the other ranks of this host can reach, so that a collective needs no staging copy.
///
/// Allocating is a local act, and the memory belongs to no team. Its content starts undefined.
#[derive(Debug)]
pub struct SharedMemory(NonNull<u8>);

// SAFETY: the memory belongs to no thread, and this type never touches its content.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// At least `bytes` bytes, aligned to a page. `None` means that ordinary memory should be used:
    /// the size is too small to gain, or one of the system's limits is near.
    ///
    /// Memory that `is_transient` is kept for a second after it is dropped, for reuse at that size.
    pub fn allocate(bytes: usize, is_transient: bool) -> Option<Self> {
        let system = rustix::system::sysinfo();
        // The kernel would accept any size, and then kill a process to find the pages.
        let memory = (system.totalram as usize).saturating_mul(system.mem_unit as usize);
        if !(SMALLEST..memory).contains(&bytes) {
            return None;
        }
        let block = Self::block(bytes.next_multiple_of(page_size()))
            .inspect_err(|errno| log::info!("{bytes} bytes cannot be shared: {errno}"))
            .ok()?;
        let start = NonNull::new(block.start)?;
        heap().live.insert(block.start.addr(), LiveBlock { block, is_transient });
        Some(Self(start))
    }

    fn block(len: usize) -> io::Result<Arc<Block>> {
        let mut heap = heap();
        let spare = heap.spare.iter().rposition(|(_, block)| block.len == len);
        if let Some((_, block)) = spare.and_then(|nth| heap.spare.remove(nth)) {
            return Ok(block);
        }
        if heap.live.len() + heap.spare.len() >= MOST_BLOCKS {
            return Err(io::Errno::NOSPC);
        }
        let (file, offset) = heap.extend(len)?;
        drop(heap);
        Block::new(file, offset, len).map(Arc::new)
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    /// The first byte, which stays allocated until it is given to [`SharedMemory::from_raw`].
    pub fn into_raw(self) -> NonNull<u8> {
        ManuallyDrop::new(self).0
    }

    /// Takes back what [`SharedMemory::into_raw`] gave.
    ///
    /// # Safety
    ///
    /// `start` must come from that function, and be taken back only once.
    pub unsafe fn from_raw(start: NonNull<u8>) -> Self {
        Self(start)
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        let mut heap = heap();
        // A forked child's heap does not list what it inherited.
        let Some(LiveBlock { block, is_transient }) = heap.live.remove(&self.as_ptr().addr())
        else {
            return;
        };
        if is_transient && !block.is_private() && block.len <= SPARE_BYTES {
            heap.spare.push_back((Instant::now(), block.clone()));
        }
        let _surplus = heap.surplus();
        drop(heap);
    }
}

/// Held by a thread that calls [`Sweeper::sweep`] now and then. With none, no block is kept spare.
pub(crate) struct Sweeper(());

impl Sweeper {
    pub(crate) fn new() -> Self {
        heap().sweepers += 1;
        Self(())
    }

    pub(crate) fn sweep(&self) {
        let _surplus = heap().surplus();
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        heap().sweepers -= 1;
        self.sweep();
    }
}
