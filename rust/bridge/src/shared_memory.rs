//! Shared memory, as an allocator's two functions.

use std::ptr::{self, NonNull};

use ucc_rs::engine::SharedMemory;

use crate::panic::{catch_panic, log_panic};

/// Null if ordinary memory should be used.
pub fn allocate_shared(bytes: usize, is_transient: bool) -> *mut u8 {
    let memory = catch_panic(|| SharedMemory::allocate(bytes, is_transient)).ok().flatten();
    memory.map_or(ptr::null_mut(), |memory| memory.into_raw().as_ptr())
}

/// # Safety
///
/// `data` must come from [`allocate_shared`], and not be used again.
pub unsafe fn free_shared(data: *mut u8) {
    // SAFETY: the caller's promise.
    let memory = NonNull::new(data).map(|data| unsafe { SharedMemory::from_raw(data) });
    log_panic(|| drop(memory));
}
