//! A borrowed range of memory. The algorithms touch memory only through the methods here.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{copy, intra_op, loan};
use crate::base::caches;
use crate::reduce::Kernel;

/// Results go past the cache if their buffer is this many times the size of L2. That would be
/// faster for smaller ones too, but whoever uses them next would have to fetch them from memory.
const HUGE: usize = 4;

/// A shorter copy does not earn back the fence that ends a streaming one.
const SHORTEST_STREAM: usize = 4096;

/// Where a buffer lives. It may differ between the ranks of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Ordinary memory, which only the CPU may touch.
    Host,
    /// Host memory that a stream may copy to and from as well.
    Pinned,
    /// A device's memory, which only a stream may touch.
    Device,
}

/// A dense run of bytes, borrowed for `'a` from whatever owns them.
///
/// Copies of it may overlap, as a call's input and output do. Any access outside its bounds, and any
/// access by the CPU to a device's memory, panics.
///
/// ```
/// let scratch = ucc_rs::engine::Scratch::new(vec![0; 8]);
/// let buffer = scratch.buffer();
/// assert_eq!(buffer.len(), 8);
/// ```
///
/// It cannot outlive its owner:
///
/// ```compile_fail,E0716
/// let buffer = ucc_rs::engine::Scratch::new(vec![0; 8]).buffer();
/// assert_eq!(buffer.len(), 8);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a> {
    start: *mut u8,
    len: usize,
    kind: MemoryKind,
    /// Whether this is part of a buffer that is too large to stay in cache.
    is_huge: bool,
    /// Whether long results are written past the cache.
    is_streamed: bool,
    /// Whether other cores use the memory too, which changes what a copy costs.
    is_shared: bool,
    /// Whether the memory can outlive a failed call, as [`loan`] describes.
    is_retained: bool,
    owner: PhantomData<&'a ()>,
}

// SAFETY: the contract of `Buffer::new` lets any thread of the engine use the memory.
unsafe impl Send for Buffer<'_> {}
// SAFETY: as above; a `Buffer` has no state of its own that could be raced on.
unsafe impl Sync for Buffer<'_> {}

impl<'a> Buffer<'a> {
    /// The buffer of no bytes.
    pub const EMPTY: Self = Self {
        start: NonNull::dangling().as_ptr(),
        len: 0,
        kind: MemoryKind::Host,
        is_huge: false,
        is_streamed: false,
        is_shared: false,
        is_retained: false,
        owner: PhantomData,
    };

    /// Describes `len` bytes at `start`, which may have any alignment.
    ///
    /// # Safety
    ///
    /// For all of `'a` the memory must be of this kind, readable from any thread, and writable too
    /// if it is an output. Nothing else may write to it. Pinned and device memory must also outlast
    /// the work that is queued on it during `'a`.
    #[inline]
    pub unsafe fn new(kind: MemoryKind, start: *mut u8, len: usize) -> Self {
        if len == 0 {
            Self::EMPTY
        } else {
            let is_huge = len >= HUGE * caches::SMALLEST_LEVEL2 && len >= HUGE * caches::level2();
            Self { start, len, kind, is_huge, is_streamed: is_huge, ..Self::EMPTY }
        }
    }

    /// As [`Buffer::new`], for host memory that other cores use too.
    #[inline]
    pub(super) unsafe fn shared(start: *mut u8, len: usize) -> Self {
        Self { start, len, is_shared: true, ..Self::EMPTY }
    }

    /// The same buffer, which the network may read where it lies.
    ///
    /// # Safety
    ///
    /// The memory must last as long as what its call's `Owner::retain` returns.
    pub unsafe fn retained(self) -> Self {
        Self { is_retained: true, ..self }
    }

    pub(crate) fn is_retained(self) -> bool {
        self.is_retained
    }

    /// The same buffer, with a lifetime that the compiler no longer checks.
    ///
    /// # Safety
    ///
    /// The result must be used only while its memory lives.
    pub(crate) unsafe fn detach<'b>(self) -> Buffer<'b> {
        // SAFETY: only the lifetime changes, for which the caller vouches.
        unsafe { std::mem::transmute::<Self, Buffer<'b>>(self) }
    }

    /// The size in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the buffer has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Where the bytes live.
    pub fn kind(self) -> MemoryKind {
        self.kind
    }

    /// The address, for a library that moves the bytes.
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The address of the first `len` bytes, after checking that the CPU may touch them.
    #[inline]
    fn accessible(self, len: usize) -> *mut u8 {
        assert!(self.kind != MemoryKind::Device || len == 0, "the CPU cannot touch device memory");
        self.part(0, len).start
    }

    /// The same bytes, which copies write through the cache however large the buffer is.
    pub(crate) fn through_cache(self) -> Self {
        Self { is_streamed: false, ..self }
    }

    /// The same bytes, which long copies write past the cache however small the buffer is.
    pub(crate) fn past_cache(self) -> Self {
        Self { is_streamed: true, ..self }
    }

    /// Starts to fetch the cache lines for writing, away from whoever read them last.
    #[inline]
    pub(crate) fn expect_write(self) {
        #[cfg(target_arch = "x86_64")]
        for line in (0..self.len).step_by(64).map(|at| self.start.wrapping_add(at)) {
            // SAFETY: a prefetch neither faults nor changes memory.
            unsafe {
                std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags));
            }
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
    pub(crate) fn split(self, lens: impl Iterator<Item = usize>) -> Buffers<'a> {
        let mut end = 0;
        lens.map(|len| {
            end += len;
            self.part(end - len, len)
        })
        .collect()
    }

    /// A function that copies each fragment that it is given to its offset in this buffer.
    pub(crate) fn filler(self) -> impl FnMut(usize, Buffer<'_>) + Send {
        move |at, fragment| self.part(at, fragment.len()).copy_from(fragment)
    }

    /// Fills this buffer from the start of `source`.
    #[inline]
    pub(crate) fn copy_from(self, source: Buffer<'_>) {
        let (from, to) = (source.accessible(self.len), self.accessible(self.len));
        let distance = to.addr().abs_diff(from.addr());
        if self.len >= copy::SHORTEST && distance >= self.len {
            self.copy_long(source);
        } else if distance != 0 && self.len != 0 {
            // SAFETY: both hold `len` accessible bytes.
            unsafe { ptr::copy(from, to, self.len) }
        }
    }

    /// The two must be accessible, and lie apart.
    fn copy_long(self, source: Buffer<'_>) {
        let ends = copy::Ends {
            is_source_huge: source.is_huge,
            is_source_shared: source.is_shared,
            is_target_shared: self.is_shared,
        };
        intra_op::in_parts(self.len, |at, len| {
            let (from, to) = (source.part(at, len).start, self.part(at, len).start);
            // SAFETY: both hold `len` accessible bytes, and lie apart.
            unsafe {
                match len {
                    ..copy::SHORTEST => ptr::copy_nonoverlapping(from, to, len),
                    SHORTEST_STREAM.. if self.is_streamed => copy::streaming(from, to, len),
                    _ => copy::cached(from, to, len, ends),
                }
            }
        });
    }

    /// Fills the start of this buffer with the bytes of `value`.
    pub(crate) fn write(self, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let bytes = value.as_bytes();
        // SAFETY: that many bytes are accessible, and `value` is not written while borrowed.
        unsafe { ptr::copy(bytes.as_ptr(), self.accessible(bytes.len()), bytes.len()) }
    }

    /// The value in the first bytes.
    pub(crate) fn read<T: FromBytes>(self) -> T {
        // SAFETY: that many bytes are accessible, and any bytes are a `T`.
        unsafe { self.accessible(size_of::<T>()).cast::<T>().read_unaligned() }
    }

    /// A copy of the bytes.
    pub(crate) fn to_vec(self) -> Vec<u8> {
        // SAFETY: the bytes are accessible, and nobody writes them during the copy.
        unsafe { std::slice::from_raw_parts(self.accessible(self.len), self.len) }.to_vec()
    }

    /// Fills this buffer, and `copy` if given, with the reduction of `inputs` in their order.
    /// Either may be exactly one of the inputs.
    #[inline]
    pub(crate) fn reduce<'b>(
        self,
        kernel: Kernel,
        copy: Option<Buffer<'_>>,
        inputs: impl Iterator<Item = Buffer<'b>>,
    ) {
        if self.len >= SHORTEST_STREAM {
            return self.reduce_long(kernel, copy, &Buffers::from_iter(inputs));
        }
        self.reduce_here(kernel, copy, inputs);
    }

    fn reduce_long(self, kernel: Kernel, copy: Option<Buffer<'_>>, inputs: &[Buffer<'_>]) {
        // A line that has just been read is in the cache already.
        let is_streamed = self.is_streamed && inputs.iter().all(|input| input.start != self.start);
        let is_interleaved = inputs.iter().any(|input| input.is_huge)
            && (!is_streamed || caches::may_interleave_streaming());
        let kernel = kernel.with_access(is_streamed, is_interleaved);
        intra_op::in_parts(self.len, |at, len| {
            let inputs = inputs.iter().map(|input| input.part(at, len));
            let copy = copy.map(|copy| copy.part(at, len));
            self.part(at, len).reduce_here(kernel, copy, inputs);
        });
    }

    #[inline]
    fn reduce_here<'b>(
        self,
        kernel: Kernel,
        copy: Option<Buffer<'_>>,
        inputs: impl Iterator<Item = Buffer<'b>>,
    ) {
        if self.is_empty() {
            return;
        }
        let mut starts = SmallVec::<[*const u8; 16]>::new();
        inputs.for_each(|input| starts.push(input.accessible(self.len)));
        assert!(!starts.is_empty() && self.len.is_multiple_of(kernel.element_size()));
        let copy = copy.map(|copy| copy.accessible(self.len));
        // SAFETY: every pointer has `len` accessible bytes, which is a whole number of elements.
        unsafe { kernel.run(self.accessible(self.len), copy, &starts, self.len) }
    }
}

/// One buffer for each rank of a team. A bare `SmallVec` would not let `'a` be shortened.
#[derive(Clone, Debug, Default)]
pub struct Buffers<'a>(SmallVec<[Buffer<'static>; 8]>, PhantomData<Buffer<'a>>);

impl<'a> FromIterator<Buffer<'a>> for Buffers<'a> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Buffer<'a>>>(buffers: I) -> Self {
        // SAFETY: they are only ever handed out for `'a`.
        Self(buffers.into_iter().map(|buffer| unsafe { buffer.detach() }).collect(), PhantomData)
    }
}

impl<'a> Deref for Buffers<'a> {
    type Target = [Buffer<'a>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Buffers<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: this is the same slice, and what is stored in it lives as long as `deref` says.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.0.len()) }
    }
}

/// Heap memory of the engine's own.
pub struct Scratch(Buffer<'static>);

impl Scratch {
    /// Takes over `bytes`.
    pub fn new(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        let start = Box::into_raw(bytes.into_boxed_slice()).cast();
        Self(Buffer { start, len, is_retained: true, ..Buffer::EMPTY })
    }

    pub(crate) fn zeroed(len: usize) -> Self {
        Self::new(vec![0; len])
    }

    /// All of the bytes.
    pub fn buffer(&self) -> Buffer<'_> {
        self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: this is the boxed slice that `new` took apart.
        let bytes =
            unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.0.start, self.0.len)) };
        loan::retain_memory(self.0, || Some(Arc::new(bytes)));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::base::dtype::DType;
    use crate::reduce::op::ReduceOp;

    #[test]
    fn every_access_of_the_cpu_to_device_memory_is_refused() {
        let (memory, scratch) = (Scratch::new(vec![7; 8]), Scratch::zeroed(8));
        // SAFETY: `memory` outlives the buffer, and no stream sees it.
        let device = unsafe { Buffer::new(MemoryKind::Device, memory.buffer().as_ptr(), 8) };
        let (host, sum) = (scratch.buffer(), Kernel::new(DType::U8, ReduceOp::Sum, 1).unwrap());
        let accesses: [&dyn Fn(); 8] = [
            &|| host.copy_from(device),
            &|| device.window(4, 4).copy_from(host),
            &|| device.write(&1u8),
            &|| _ = device.read::<u8>(),
            &|| drop(device.to_vec()),
            &|| host.reduce(sum, None, [host, device].into_iter()),
            &|| host.reduce(sum, Some(device), [host].into_iter()),
            &|| device.reduce(sum, None, [host].into_iter()),
        ];
        for access in accesses {
            let panic = catch_unwind(AssertUnwindSafe(access)).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&"the CPU cannot touch device memory"));
        }
        assert_eq!((memory.buffer().read(), host.read()), ([7u8; 8], 0u64));
    }
}
