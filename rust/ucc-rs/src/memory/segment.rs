//! A mapped `memfd`. It has no name, so it vanishes with the last process that maps it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::buffer::Buffer;
use crate::base::error::{Error, Result};
use crate::base::fork::ForkGuard;

/// The size of a huge page where pages have 4 KiB.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

pub(crate) struct Segment {
    start: *mut u8,
    len: usize,
    fork_guard: ForkGuard,
}

// SAFETY: the mapping belongs to no thread, and flags order all access to it.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// A new segment of zeros, and the descriptor by which others can map it.
    pub(crate) fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let open = || {
            let fd = fs::memfd_create("ucc_rs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&fd, len as u64)?;
            // A segment that cannot shrink cannot raise SIGBUS in those who map it.
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok(fd)
        };
        let fd = open().map_err(|errno| Error::os("create shared memory", errno))?;
        Ok((Self::map(&fd)?, fd))
    }

    pub(crate) fn map(fd: impl AsFd) -> Result<Self> {
        let len = fs::fstat(&fd).map_err(cannot_map)?.st_size as usize;
        Self::map_range(fd, 0, len)
    }

    /// Maps some whole pages of a file.
    pub(crate) fn map_range(fd: impl AsFd, offset: u64, len: usize) -> Result<Self> {
        let start = map_shared(fd.as_fd(), offset, len).map_err(cannot_map)?;
        // Forked workers must not keep the memory alive, and a core dump must not fault it all in.
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: the range is the mapping just made, and neither advice changes its content.
            let _ = unsafe { mm::madvise(start.cast(), len, advice) };
        }
        Ok(Self { start, len, fork_guard: ForkGuard::current() })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Allocates a page-aligned range now, so that a lack of memory is an error and not a signal.
    pub(crate) fn populate(&self, offset: usize, len: usize) -> Result<()> {
        let start = self.at(offset, len).cast();
        // SAFETY: the range is inside the mapping, and populating does not change its content.
        match unsafe { mm::madvise(start, len, Advice::LinuxPopulateWrite) } {
            // Kernels before 5.14 do not know this advice, and allocate on first touch.
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(errno) => Err(Error::os("allocate shared memory", errno)),
        }
    }

    /// Some of the bytes.
    pub(crate) fn buffer(&self, offset: usize, len: usize) -> Buffer<'_> {
        // SAFETY: the range is mapped, and flags give it one writer at a time.
        unsafe { Buffer::shared(self.at(offset, len), len) }
    }

    /// The address of an aligned word.
    pub(crate) fn word(&self, offset: usize) -> *mut u8 {
        assert!(offset.is_multiple_of(8));
        self.at(offset, 8)
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "a range lies outside its segment");
        self.start.wrapping_add(offset)
    }
}

fn cannot_map(errno: Errno) -> Error {
    Error::os("map shared memory", errno)
}

/// Maps whole pages of a file. A long range starts on a huge page, so that it can consist of them.
pub(crate) fn map_shared(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Result<*mut u8, Errno> {
    let slack = if len < HUGE_PAGE { 0 } else { HUGE_PAGE };
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: the kernel picks the range, and all that is replaced or unmapped lies inside it.
    unsafe {
        let (nothing, private) = (ProtFlags::empty(), MapFlags::PRIVATE);
        let range = mm::mmap_anonymous(ptr::null_mut(), len + slack, nothing, private)?;
        let before = range.addr().next_multiple_of(slack.max(1)) - range.addr();
        let start = mm::mmap(range.byte_add(before), len, access, flags, fd, offset)
            .inspect_err(|_| _ = mm::munmap(range, len + slack))?;
        for (unused, len) in [(range, before), (start.byte_add(len), slack - before)] {
            if len > 0 {
                _ = mm::munmap(unused, len);
            }
        }
        Ok(start.cast())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // A forked child never had the mapping, and may have put something else there.
        if self.fork_guard.is_current() {
            // SAFETY: this is the whole mapping, and whoever borrowed from it is done.
            let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
        }
    }
}
