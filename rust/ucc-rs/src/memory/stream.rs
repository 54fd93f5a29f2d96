//! The queue of work on an accelerator, through which alone the engine reaches device memory.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::buffer::{Buffer, Buffers, MemoryKind};
use crate::base::dtype::DType;
use crate::reduce::op::ReduceOp;

/// A device's error is its own text.
pub(crate) type DeviceResult<T = ()> = Result<T, String>;

/// Part or all of some pinned or device memory, which lives as long as any such part does.
#[derive(Clone)]
pub struct Allocation {
    buffer: Buffer<'static>,
    owner: Arc<dyn Any + Send + Sync>,
}

impl Allocation {
    /// Ties `buffer` to what frees it.
    ///
    /// # Safety
    ///
    /// The memory must be fit for [`Buffer::new`] until `owner` is dropped.
    pub unsafe fn new(buffer: Buffer<'static>, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { buffer, owner }
    }

    /// The same memory, which also keeps `guard` until it is freed.
    pub(crate) fn keeping(self, guard: impl Any + Send + Sync) -> Self {
        Self { buffer: self.buffer, owner: Arc::new((self.owner, guard)) }
    }

    /// The same memory, whose owner has gone through `wrap`.
    ///
    /// # Safety
    ///
    /// What `wrap` returns must keep its argument for at least as long as it lives itself.
    pub(crate) unsafe fn map_owner<T: Any + Send + Sync>(
        self,
        wrap: impl FnOnce(Arc<dyn Any + Send + Sync>) -> T,
    ) -> Self {
        Self { buffer: self.buffer, owner: Arc::new(wrap(self.owner)) }
    }

    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        Self { buffer: self.buffer.part(offset, len), owner: self.owner.clone() }
    }

    pub(crate) fn buffer(&self) -> Buffer<'_> {
        self.buffer
    }
}

/// A queue of work on an accelerator, which runs in order and later.
///
/// The methods are called from any thread, and for a collective under an engine lock. None waits for
/// the device by itself, but the driver may hold any of them up until the device is idle.
///
/// # Safety
///
/// The native handle goes to the CUDA driver, so it must be a `CUstream` that is never destroyed.
/// An event must not be complete while earlier work still touches its memory.
pub unsafe trait Stream: Send + Sync {
    /// The same for all handles on one stream.
    fn id(&self) -> usize;

    /// The name of the device, such as `cuda:0`.
    fn device(&self) -> String;

    /// The `CUstream`. Asked only if the CUDA driver knows the device's memory.
    fn native_handle(&self) -> Result<usize, String>;

    /// Allocates `bytes` bytes, which are not zero, of pinned or device memory.
    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Allocation, String>;

    /// Gives the device memory that its allocator keeps for reuse back to the driver.
    fn empty_cache(&self) -> Result<(), String>;

    /// Queues a copy.
    ///
    /// # Safety
    ///
    /// The buffers have one size, and neither is ordinary host memory.
    unsafe fn queue_copy(&self, to: Buffer<'_>, from: Buffer<'_>) -> Result<(), String>;

    /// Queues the reduction of all but the first buffer, in their order, into the first.
    ///
    /// # Safety
    ///
    /// The buffers have one size, and are on the device. The first may be one of the others.
    unsafe fn queue_reduce(
        &self,
        buffers: &[Buffer<'_>],
        dtype: DType,
        op: ReduceOp,
    ) -> DeviceResult;

    /// Records an event behind all that is queued, and gives its number.
    fn record_event(&self) -> Result<u64, String>;

    /// Whether the device has done all that was queued before the event.
    fn is_complete(&self, event: u64) -> Result<bool, String>;
}

/// Queued work runs after the borrows have ended. That is why ordinary host memory is refused: only
/// pinned and device memory is kept until the work on it is done.
impl dyn Stream + '_ {
    /// Queues a copy, unless there is nothing to move.
    pub(crate) fn copy(&self, to: Buffer<'_>, from: Buffer<'_>) -> DeviceResult {
        if to.is_empty() || to.as_ptr() == from.as_ptr() {
            return Ok(());
        }
        assert!(to.kind() != MemoryKind::Host && from.kind() != MemoryKind::Host);
        // SAFETY: the kinds are checked, and `part` checks the size.
        unsafe { self.queue_copy(to, from.part(0, to.len())) }
    }

    /// Blocks until the device has done all that is queued. No engine lock may be held.
    pub(crate) fn synchronize(&self) -> DeviceResult {
        let event = self.record_event()?;
        while !self.is_complete(event)? {
            std::thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    }

    /// Queues the reduction of `inputs`, in their order, into `output`, which may be one of them.
    pub(crate) fn reduce(
        &self,
        output: Buffer<'_>,
        inputs: &[Buffer<'_>],
        dtype: DType,
        op: ReduceOp,
    ) -> DeviceResult {
        let buffers = Buffers::from_iter([output].iter().chain(inputs).copied());
        assert!(buffers.iter().all(|b| b.kind() == MemoryKind::Device && b.len() == output.len()));
        // SAFETY: that checked the kinds and the sizes.
        unsafe { self.queue_reduce(&buffers, dtype, op) }
    }
}

/// A point on a stream.
pub(crate) struct Event(Arc<dyn Stream>, u64);

impl Event {
    pub(crate) fn on(stream: &Arc<dyn Stream>) -> DeviceResult<Self> {
        Ok(Self(stream.clone(), stream.record_event()?))
    }

    pub(crate) fn is_complete(&self) -> DeviceResult<bool> {
        self.0.is_complete(self.1)
    }
}
