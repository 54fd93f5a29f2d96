//! Calls on the memory of an accelerator.
//!
//! The engine never touches that memory. It queues copies and reductions on a [`Stream`], and a
//! call ends once all of its work is queued.
//!
//! A pair of ranks moves chunks through a [`Pipe`] if one passes its self-test: CUDA IPC on one
//! host, or UCX between hosts. Anything else is staged through pinned memory and the CPU's routes.

mod collective;
mod cuda;
mod direct;
mod ipc;
mod piped;
mod pipes;
mod report;
mod staged;

use std::any::Any;
use std::sync::Arc;

pub(crate) use collective::{DeviceCollectives, HostRoute, is_long, run_beside_devices};
pub use cuda::{is_capturing, is_cuda_memory};
pub(crate) use pipes::{Pipe, Pipes};
pub(crate) use report::{DeviceReport, Devices, Way};

use crate::{Buffer, DType, ReduceOp};

/// A device's error is its own text.
pub(crate) type Done<T = ()> = Result<T, String>;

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
    fn allocate(&self, place: Place, bytes: usize) -> Result<Allocation, String>;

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
    fn mark(&self) -> Result<u64, String>;

    /// Whether the device has got to that point.
    fn has_passed(&self, mark: u64) -> Result<bool, String>;
}

/// A point on a stream.
pub(crate) struct Mark(Arc<dyn Stream>, u64);

impl Mark {
    pub(crate) fn on(stream: &Arc<dyn Stream>) -> Done<Self> {
        Ok(Self(stream.clone(), stream.mark()?))
    }

    pub(crate) fn has_passed(&self) -> Done<bool> {
        self.0.has_passed(self.1)
    }
}

/// An allocation that counts in its team's report for as long as it lives.
pub(crate) struct Memory {
    buffer: Buffer,
    _owner: Box<dyn Any + Send + Sync>,
    _share: report::Share,
}

impl Memory {
    pub(crate) fn new(
        stream: &dyn Stream,
        place: Place,
        bytes: usize,
        devices: &Devices,
    ) -> Done<Self> {
        let Allocation { address, owner } = stream.allocate(place, bytes)?;
        // SAFETY: `owner` keeps the memory, and a buffer on the device is never dereferenced.
        let buffer = unsafe { Buffer::host(address as *mut u8, bytes) };
        let buffer = if place == Place::Device { buffer.on_device() } else { buffer };
        Ok(Self { buffer, _owner: owner, _share: devices.share(place, bytes) })
    }

    /// The caller keeps the `Memory` for as long as it uses this.
    pub(crate) fn buffer(&self) -> Buffer {
        self.buffer
    }
}

/// Queues a copy, unless there is nothing to move.
fn copy(stream: &dyn Stream, to: Buffer, from: Buffer) -> Done {
    if to.is_empty() || to.as_ptr() == from.as_ptr() { Ok(()) } else { stream.copy(to, from) }
}

/// What a self-test sends from `rank`. No byte is zero, and neighbouring ranks differ in all.
fn pattern(rank: usize) -> [u8; 256] {
    std::array::from_fn(|index| ((index * 7 + rank) % 255 + 1) as u8)
}
