//! The memory that algorithms work on. They touch it only through the methods here.

use std::ptr::{self, NonNull};

use smallvec::SmallVec;

use super::copy;
use crate::reduce::Kernel;

/// Copies into a buffer of this size or more go past the cache. They would be faster for smaller
/// ones too, but whoever uses the result next would then have to fetch it from memory.
const HUGE: usize = 4 << 20;

/// A shorter copy does not earn back the fence that ends a streaming one.
const SHORTEST_STREAM: usize = 4096;

/// One buffer for each rank of a team.
pub type Buffers = SmallVec<[Buffer; 8]>;

/// Where a buffer lives. It may differ between the ranks of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Host,
    Device,
}

/// A dense run of bytes that something else keeps alive.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    start: *mut u8,
    len: usize,
    kind: MemoryKind,
    /// Whether this is part of a buffer that is too large to stay in cache.
    is_huge: bool,
}

// SAFETY: the contract of `Buffer::host` lets any thread of the engine use the memory.
unsafe impl Send for Buffer {}
// SAFETY: as above; a `Buffer` has no state of its own that could be raced on.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The buffer of no bytes.
    pub const EMPTY: Self = Self {
        start: NonNull::dangling().as_ptr(),
        len: 0,
        kind: MemoryKind::Host,
        is_huge: false,
    };

    /// Describes `bytes` bytes of ordinary memory at `ptr`, which may have any alignment.
    ///
    /// # Safety
    ///
    /// Until the call that is given this buffer has ended, the memory must stay readable from any
    /// thread, writable too if it is an output, and nothing else may write to it. If the call's
    /// owner has a [`Stream`](crate::Stream), the memory is that device's and only it needs access.
    pub unsafe fn host(ptr: *mut u8, bytes: usize) -> Self {
        let start = if bytes == 0 { Self::EMPTY.start } else { ptr };
        Self { start, len: bytes, is_huge: bytes >= HUGE, ..Self::EMPTY }
    }

    /// The size in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the buffer has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether the address is a device's, which the CPU must not touch.
    pub fn is_on_device(self) -> bool {
        self.kind() == MemoryKind::Device
    }

    pub(crate) fn on_device(self) -> Self {
        Self { kind: MemoryKind::Device, ..self }
    }

    /// The address, for a library that moves the bytes.
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    pub(crate) fn kind(self) -> MemoryKind {
        self.kind
    }

    /// The same bytes, which copies write through the cache however large the buffer is.
    pub(crate) fn through_cache(self) -> Self {
        Self { is_huge: false, ..self }
    }

    /// The same bytes, which long copies write past the cache however small the buffer is.
    pub(crate) fn past_cache(self) -> Self {
        Self { is_huge: true, ..self }
    }

    /// Starts to fetch the first cache line for writing, away from whoever read it last.
    pub(crate) fn expect_write(self) {
        // SAFETY: a prefetch neither faults nor changes memory.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) self.start, options(nostack, preserves_flags));
        }
    }

    /// The `len` bytes from `offset`, all of which must exist.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a part lies outside its buffer");
        Self { start: self.start.wrapping_add(offset), len, ..self }
    }

    /// What the buffer has of the `len` bytes from `offset`: all, some or none.
    pub(crate) fn window(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        self.part(offset, len.min(self.len - offset))
    }

    /// Consecutive parts of these lengths, from the start.
    pub(crate) fn split(self, lens: impl Iterator<Item = usize>) -> Buffers {
        let mut end = 0;
        lens.map(|len| {
            end += len;
            self.part(end - len, len)
        })
        .collect()
    }

    /// Fills this buffer from the start of `source`.
    #[inline]
    pub(crate) fn copy_from(self, source: Self) {
        let source = source.part(0, self.len);
        let distance = self.start.addr().abs_diff(source.start.addr());
        if self.len >= copy::SHORTEST && distance >= self.len {
            let is_streamed = self.is_huge && self.len >= SHORTEST_STREAM;
            let copy = if is_streamed { copy::streaming } else { copy::cached };
            // SAFETY: both hold `len` valid bytes by the contract of `host`, and lie apart.
            unsafe { copy(source.start, self.start, self.len) }
        } else if distance != 0 && self.len != 0 {
            // SAFETY: both hold `len` valid bytes by the contract of `host`.
            unsafe { ptr::copy(source.start, self.start, self.len) }
        }
    }

    /// Fills the start of this buffer from `bytes`.
    pub(crate) fn write(self, bytes: &[u8]) {
        let target = self.part(0, bytes.len());
        // SAFETY: `target` holds that many valid bytes, and `bytes` is not written while borrowed.
        unsafe { ptr::copy(bytes.as_ptr(), target.start, bytes.len()) }
    }

    /// The first `N` bytes.
    pub(crate) fn read<const N: usize>(self) -> [u8; N] {
        // SAFETY: `part` has checked that `N` valid bytes are there.
        unsafe { self.part(0, N).start.cast::<[u8; N]>().read() }
    }

    /// A copy of the bytes.
    pub(crate) fn to_vec(self) -> Vec<u8> {
        // SAFETY: the bytes are valid, and nobody writes them during the copy.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }.to_vec()
    }

    /// Fills this buffer, and `copy` if given, with the reduction of `inputs` in their order.
    /// Either may be exactly one of the inputs.
    #[inline]
    pub(crate) fn reduce(
        self,
        kernel: Kernel,
        copy: Option<Self>,
        inputs: impl Iterator<Item = Self>,
    ) {
        if self.is_empty() {
            return;
        }
        let mut starts = SmallVec::<[*const u8; 16]>::new();
        inputs.for_each(|input| starts.push(input.part(0, self.len).start));
        assert!(!starts.is_empty() && self.len.is_multiple_of(kernel.element_size()));
        let copy = copy.map(|copy| copy.part(0, self.len).start);
        // SAFETY: every pointer has `len` valid bytes, which is a whole number of elements.
        unsafe { kernel.run(self.start, copy, &starts, self.len) }
    }
}

/// Memory of the engine's own, which lends itself out as a [`Buffer`].
///
/// Whoever takes the buffer keeps the `Scratch` for as long as the buffer is in use.
pub(crate) struct Scratch(Buffer);

impl Scratch {
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        let start = Box::into_raw(bytes.into_boxed_slice()).cast();
        Self(Buffer { start, len, ..Buffer::EMPTY })
    }

    pub(crate) fn zeroed(len: usize) -> Self {
        Self::new(vec![0; len])
    }

    pub(crate) fn buffer(&self) -> Buffer {
        self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: this is the boxed slice that `new` took apart.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.0.start, self.0.len)) });
    }
}
