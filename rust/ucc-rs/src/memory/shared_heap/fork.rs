//! What a forked child gets of its parent's shared memory. Nothing that it writes reaches the parent.
//!
//! An ordinary block is copied, as a snapshot of the moment of the fork. A transient one is only
//! mapped privately, so the parent's later writes show: a data loader's workers should not each
//! copy DDP's buckets.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;
use std::sync::MutexGuard;

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use super::block::Block;
use super::{Heap, heap};

struct Snapshot {
    original: *mut c_void,
    copy: *mut c_void,
    len: usize,
}

impl Snapshot {
    fn of(block: &Block) -> Option<Self> {
        let (original, len) = (block.start.cast(), block.len);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the new mapping replaces nothing, and both hold `len` bytes.
        unsafe {
            let copy = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE).ok()?;
            ptr::copy_nonoverlapping(block.start, copy.cast(), len);
            Some(Self { original, copy, len })
        }
    }

    fn discard(self) {
        // SAFETY: nothing else knows of this mapping.
        _ = unsafe { mm::munmap(self.copy, self.len) };
    }

    fn install(self) {
        let Self { original, copy, len } = self;
        // SAFETY: the block's mapping is replaced by one with the same bytes.
        _ = unsafe { mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, original) };
    }
}

thread_local! {
    static HELD: RefCell<Option<(MutexGuard<'static, Heap>, Vec<Snapshot>)>> =
        const { RefCell::new(None) };
}

pub(crate) fn register_handlers() {
    // SAFETY: the handlers only take and release the heap's lock, and remap its memory.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

extern "C" fn before_fork() {
    let heap = heap();
    let lasting = heap.live.values().filter(|live| !live.is_transient);
    let snapshots = lasting.filter_map(|live| Snapshot::of(&live.block)).collect();
    HELD.set(Some((heap, snapshots)));
}

extern "C" fn in_parent() {
    HELD.take().into_iter().flat_map(|(_, snapshots)| snapshots).for_each(Snapshot::discard);
}

/// The child starts a heap of its own, and keeps what it inherited until it exits.
extern "C" fn in_child() {
    if let Some((mut heap, snapshots)) = HELD.take() {
        heap.live.values().for_each(|live| live.block.make_private());
        snapshots.into_iter().for_each(Snapshot::install);
        // Dropping a block here could come before the fork is counted, and free the parent's pages.
        std::mem::forget(std::mem::replace(&mut *heap, Heap::EMPTY));
    }
}
