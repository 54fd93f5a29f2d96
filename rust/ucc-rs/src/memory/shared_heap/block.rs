//! One allocation: a range of the heap's file, and its mapping in this process.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::base::fork::ForkGuard;
use crate::memory::buffer::Buffer;
use crate::memory::segment::{HUGE_PAGE, map_shared};

pub(crate) struct Block {
    file: Arc<OwnedFd>,
    /// No other block ever has this offset, so a late peer cannot touch a later allocation.
    pub(crate) offset: u64,
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) fork_guard: ForkGuard,
    /// Whether the mapping has become private. From then on it is ordinary memory.
    is_private: AtomicBool,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Block {}
// SAFETY: as above; the one field that changes is atomic.
unsafe impl Sync for Block {}

impl Block {
    /// Maps whole pages of `file`, and allocates them now, on the calling thread's NUMA node.
    pub(crate) fn new(file: Arc<OwnedFd>, offset: u64, len: usize) -> Result<Self> {
        let start = map_shared(file.as_fd(), offset, len)?;
        let (fork_guard, is_private) = (ForkGuard::current(), AtomicBool::new(false));
        let block = Self { file, offset, start, len, fork_guard, is_private };
        for at in (0..len / HUGE_PAGE).map(|nth| nth * HUGE_PAGE) {
            block.populate(at, page_size())?;
            // Most systems give shared memory no huge pages unless asked in this way. It needs
            // Linux 6.1, and one page that is there already.
            // SAFETY: the range is inside the mapping, and its content does not change.
            if unsafe { libc::madvise(start.add(at).cast(), HUGE_PAGE, MADV_COLLAPSE) } != 0 {
                break;
            }
        }
        block.populate(0, len)?;
        Ok(block)
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Where `buffer` starts in this block, if all of it lies inside.
    pub(crate) fn offset_of(&self, buffer: Buffer<'_>) -> Option<usize> {
        let at = buffer.as_ptr().addr().checked_sub(self.start.addr())?;
        (at + buffer.len() <= self.len).then_some(at)
    }

    pub(crate) fn is_private(&self) -> bool {
        // Pairs with the swap in `make_private`.
        self.is_private.load(Ordering::SeqCst)
    }

    /// Makes this process's later writes private. The content stays, whoever is using it.
    pub(crate) fn make_private(&self) {
        if !self.is_private.swap(true, Ordering::SeqCst) {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: this replaces the block's own mapping, in one step, by one of the same bytes.
            _ = unsafe {
                mm::mmap(self.start.cast(), self.len, access, flags, &*self.file, self.offset)
            };
        }
    }

    /// Takes private copies of the pages of a private block that hold these bytes, so that what
    /// peers write there no longer shows.
    pub(crate) fn shield(&self, at: usize, len: usize) {
        let first = at - at % page_size();
        _ = self.populate(first, at + len - first);
    }

    /// Takes the page faults that writing would take. `at` is the start of a page.
    fn populate(&self, at: usize, len: usize) -> Result<()> {
        assert!(at + len <= self.len);
        let start = self.start.wrapping_add(at);
        // SAFETY: the range is inside the mapping, and its content does not change.
        match unsafe { mm::madvise(start.cast(), len, Advice::LinuxPopulateWrite) } {
            // Kernels before 5.14 do not know this advice.
            Err(Errno::INVAL) => (0..len).step_by(page_size()).for_each(|page| {
                // SAFETY: the byte is mapped, and keeps its value even if another thread sets it.
                let byte = unsafe { AtomicU8::from_ptr(start.add(page)) };
                // Hidden, because adding a known zero is compiled to a load.
                byte.fetch_add(std::hint::black_box(0), Ordering::Relaxed);
            }),
            result => result?,
        }
        Ok(())
    }
}

/// From `linux/mman.h`. The `libc` crate has it only for glibc.
const MADV_COLLAPSE: libc::c_int = 25;

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its owner has let go of it.
        _ = unsafe { mm::munmap(self.start.cast(), self.len) };
        // The file of a forked child's block is still its parent's.
        if self.fork_guard.is_current() {
            // A hole gives the pages back even though peers still map them.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            _ = fallocate(&*self.file, flags, self.offset, self.len as u64);
        }
    }
}
