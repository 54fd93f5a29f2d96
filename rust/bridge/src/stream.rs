//! The shim's streams, as the engine's trait.

use std::sync::Arc;

use ucc_rs::ReduceOp;
use ucc_rs::engine::{Allocation, Buffer, DType, MemoryKind, Stream};

use crate::ffi::{DeviceStream, Span, StreamMemory};

// SAFETY: its only mutable state is behind its mutex.
unsafe impl Sync for DeviceStream {}
// SAFETY: it never changes, and any thread may free it.
unsafe impl Sync for StreamMemory {}

/// Holds a counted reference.
pub struct ShimStream(&'static DeviceStream);

impl ShimStream {
    pub fn new(stream: &'static DeviceStream) -> Self {
        _ = stream.retain();
        Self(stream)
    }
}

impl Drop for ShimStream {
    fn drop(&mut self) {
        // SAFETY: this gives up the reference that `new` took.
        _ = unsafe { self.0.release() };
    }
}

struct OwnedMemory(&'static StreamMemory);

impl Drop for OwnedMemory {
    fn drop(&mut self) {
        // SAFETY: `allocate` made the memory, and this is its only owner.
        _ = unsafe { self.0.free() };
    }
}

fn span(buffer: Buffer) -> Span {
    Span { data: buffer.as_ptr(), bytes: buffer.len() }
}

// SAFETY: neither the shim nor PyTorch ever destroys a stream, and the events are PyTorch's own.
unsafe impl Stream for ShimStream {
    fn id(&self) -> usize {
        std::ptr::from_ref(self.0).addr()
    }

    fn device(&self) -> String {
        self.0.device_name().unwrap_or_default()
    }

    fn native_handle(&self) -> Result<usize, String> {
        self.0.native_handle()
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Allocation, String> {
        // SAFETY: the new object lives until it is freed.
        let memory = OwnedMemory(unsafe { &*self.0.allocate(bytes, kind == MemoryKind::Pinned)? });
        let data = memory.0.data()?;
        // SAFETY: `memory` keeps the bytes, and PyTorch's allocators reuse them only in stream order.
        Ok(unsafe { Allocation::new(Buffer::new(kind, data, bytes), Arc::new(memory)) })
    }

    fn empty_cache(&self) -> Result<(), String> {
        self.0.empty_cache()
    }

    unsafe fn queue_copy(&self, to: Buffer, from: Buffer) -> Result<(), String> {
        let is_on_device = |buffer: Buffer| buffer.kind() == MemoryKind::Device;
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.0.copy(span(to), is_on_device(to), span(from), is_on_device(from)) }
    }

    unsafe fn queue_reduce(
        &self,
        buffers: &[Buffer],
        dtype: DType,
        op: ReduceOp,
    ) -> Result<(), String> {
        let spans = Vec::from_iter(buffers.iter().copied().map(span));
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.0.reduce(spans.as_ptr(), spans.len(), dtype.into(), op.into()) }
    }

    fn record_event(&self) -> Result<u64, String> {
        self.0.record_event()
    }

    fn is_complete(&self, event: u64) -> Result<bool, String> {
        self.0.is_complete(event)
    }
}
