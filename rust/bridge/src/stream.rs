//! The shim's streams, wrapped in the engine's trait.

use std::sync::Arc;

use ucc_rs::ReduceOp;
use ucc_rs::engine::{Allocation, Buffer, DType, MemoryKind, Stream};
pub use ucc_rs::engine::{is_capturing, is_cuda_memory};

use crate::callbacks::attempt;
use crate::convert::{shim_dtype, shim_op};
use crate::ffi::Span;

/// Mirrors `StreamTable` in cpp/src/bridge/device_callbacks.h, field for field. The first argument is the
/// address of a C++ `Queue`, or for `free`, of what `allocate` made.
#[repr(C)]
pub struct StreamTable {
    release: unsafe extern "C" fn(usize),
    device: unsafe extern "C" fn(usize, *mut String),
    native_handle: unsafe extern "C" fn(usize, *mut usize, *mut String) -> bool,
    allocate: unsafe extern "C" fn(usize, bool, usize, *mut usize, *mut usize, *mut String) -> bool,
    free: unsafe extern "C" fn(usize),
    copy: unsafe extern "C" fn(usize, *const Span, bool, *const Span, bool, *mut String) -> bool,
    reduce: unsafe extern "C" fn(usize, *const Span, usize, u8, u8, *mut String) -> bool,
    event: unsafe extern "C" fn(usize, *mut u64, *mut String) -> bool,
    has_passed: unsafe extern "C" fn(usize, u64, *mut bool, *mut String) -> bool,
}

pub struct ShimStream {
    table: &'static StreamTable,
    queue: usize,
}

impl ShimStream {
    /// # Safety
    ///
    /// `queue` must be a counted reference to a C++ `Queue`, which this takes over.
    pub unsafe fn new(table: &'static StreamTable, queue: usize) -> Self {
        Self { table, queue }
    }
}

impl Drop for ShimStream {
    fn drop(&mut self) {
        // SAFETY: this gives up the reference that `new` took over.
        unsafe { (self.table.release)(self.queue) }
    }
}

struct Block(&'static StreamTable, usize);

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `allocate` made the block, and this is its only owner.
        unsafe { (self.0.free)(self.1) }
    }
}

fn span(buffer: Buffer) -> Span {
    Span { data: buffer.as_ptr(), bytes: buffer.len() }
}

// SAFETY: PyTorch never destroys the streams of its pool, and the events are its own.
unsafe impl Stream for ShimStream {
    fn id(&self) -> usize {
        self.queue
    }

    fn device(&self) -> String {
        let mut name = String::new();
        // SAFETY: the queue is alive, and the string outlives the call.
        unsafe { (self.table.device)(self.queue, &mut name) };
        name
    }

    fn native_handle(&self) -> Result<usize, String> {
        let mut handle = 0;
        // SAFETY: the queue is alive, and the arguments outlive the call.
        attempt(|error| unsafe { (self.table.native_handle)(self.queue, &mut handle, error) })?;
        Ok(handle)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Allocation, String> {
        let (is_pinned, mut address, mut block) = (kind == MemoryKind::Pinned, 0, 0);
        // SAFETY: the queue is alive, and the arguments outlive the call.
        attempt(|error| unsafe {
            (self.table.allocate)(self.queue, is_pinned, bytes, &mut address, &mut block, error)
        })?;
        let owner = Arc::new(Block(self.table, block));
        // SAFETY: the block keeps the memory, and PyTorch's allocators reuse it only in stream order.
        Ok(unsafe { Allocation::new(Buffer::new(kind, address as *mut u8, bytes), owner) })
    }

    unsafe fn queue_copy(&self, to: Buffer, from: Buffer) -> Result<(), String> {
        let (to_device, from_device) =
            (to.kind() == MemoryKind::Device, from.kind() == MemoryKind::Device);
        // SAFETY: the queue is alive, and the caller vouches for the buffers.
        attempt(|error| unsafe {
            (self.table.copy)(self.queue, &span(to), to_device, &span(from), from_device, error)
        })
    }

    unsafe fn queue_reduce(
        &self,
        buffers: &[Buffer],
        dtype: DType,
        op: ReduceOp,
    ) -> Result<(), String> {
        let spans = Vec::from_iter(buffers.iter().copied().map(span));
        let (dtype, op) = (shim_dtype(dtype).repr, shim_op(op).repr);
        // SAFETY: the queue is alive, and the caller vouches for the buffers.
        attempt(|error| unsafe {
            (self.table.reduce)(self.queue, spans.as_ptr(), spans.len(), dtype, op, error)
        })
    }

    fn record_event(&self) -> Result<u64, String> {
        let mut event = 0;
        // SAFETY: the queue is alive, and the arguments outlive the call.
        attempt(|error| unsafe { (self.table.event)(self.queue, &mut event, error) })?;
        Ok(event)
    }

    fn is_complete(&self, event: u64) -> Result<bool, String> {
        let mut has_passed = false;
        // SAFETY: the queue is alive, and the arguments outlive the call.
        attempt(|error| unsafe {
            (self.table.has_passed)(self.queue, event, &mut has_passed, error)
        })?;
        Ok(has_passed)
    }
}
