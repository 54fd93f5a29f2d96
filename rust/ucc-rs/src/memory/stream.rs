//! The queue of work on an accelerator, through which alone the engine reaches device memory.

use std::any::Any;
use std::sync::Arc;

use super::buffer::Buffer;
use crate::base::dtype::DType;
use crate::reduce::op::ReduceOp;

/// A device's error is its own text.
pub(crate) type DeviceResult<T = ()> = Result<T, String>;

/// Where a [`Stream`] allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the stream's device.
    Device,
    /// In host memory that the device copies to and from without the CPU.
    Pinned,
}

/// Memory from a [`Stream`]. It may be dropped while that stream still has work for it.
pub struct Allocation {
    /// The address of the first byte.
    pub address: usize,
    /// Frees the memory when dropped.
    pub owner: Box<dyn Any + Send + Sync>,
}

/// A queue of work on an accelerator, which runs in order and later.
///
/// The methods are called under an engine lock, from any thread. None may wait for the device.
pub trait Stream: Send + Sync {
    /// The same for all handles on one stream.
    fn id(&self) -> usize;

    /// The name of the device, such as `cuda:0`.
    fn device(&self) -> String;

    /// The `CUstream`. Asked only if the CUDA driver knows the device's memory.
    fn native_handle(&self) -> Result<usize, String>;

    /// Allocates `bytes` bytes, which are not zero.
    fn allocate(&self, kind: Place, bytes: usize) -> Result<Allocation, String>;

    /// Queues a copy between buffers of one size. One that is not on the device is pinned.
    fn copy(&self, to: Buffer, from: Buffer) -> Result<(), String>;

    /// Queues the reduction of `inputs`, in their order, into `output`, which may be one of them.
    fn reduce(
        &self,
        output: Buffer,
        inputs: &[Buffer],
        dtype: DType,
        op: ReduceOp,
    ) -> Result<(), String>;

    /// Numbers the point behind all that is queued.
    fn record_event(&self) -> Result<u64, String>;

    /// Whether the device has got to that point.
    fn is_complete(&self, event: u64) -> Result<bool, String>;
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

/// Queues a copy, unless there is nothing to move.
pub(crate) fn copy(stream: &dyn Stream, to: Buffer, from: Buffer) -> DeviceResult {
    if to.is_empty() || to.as_ptr() == from.as_ptr() { Ok(()) } else { stream.copy(to, from) }
}
