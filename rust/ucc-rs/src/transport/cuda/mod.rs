//! Calls on the memory of an accelerator.
//!
//! The engine never touches that memory. It queues copies and reductions on a [`Stream`], and a
//! call ends once all of its work is queued.
//!
//! A pair of ranks moves chunks through a [`DeviceChannel`] if one passes its self-test: CUDA IPC on one
//! host, or UCX between hosts. Anything else is staged through pinned memory and the CPU's routes.

pub(crate) mod channel;
pub(crate) mod direct;
pub(crate) mod driver;
mod ipc;
pub(crate) mod report;

use std::any::Any;

use self::report::Devices;
use crate::memory::buffer::Buffer;
use crate::memory::stream::{Allocation, DeviceResult, Place, Stream};

/// An allocation that counts in its team's report for as long as it lives.
pub(crate) struct Memory {
    buffer: Buffer,
    _owner: Box<dyn Any + Send + Sync>,
    _usage: report::Usage,
}

impl Memory {
    pub(crate) fn new(
        stream: &dyn Stream,
        kind: Place,
        bytes: usize,
        devices: &Devices,
    ) -> DeviceResult<Self> {
        let Allocation { address, owner } = stream.allocate(kind, bytes)?;
        // SAFETY: `owner` keeps the memory, and a buffer on the device is never dereferenced.
        let buffer = unsafe { Buffer::host(address as *mut u8, bytes) };
        let buffer = if kind == Place::Device { buffer.on_device() } else { buffer };
        Ok(Self { buffer, _owner: owner, _usage: devices.usage(kind, bytes) })
    }

    /// The caller keeps the `Memory` for as long as it uses this.
    pub(crate) fn buffer(&self) -> Buffer {
        self.buffer
    }
}

/// What a self-test sends from `rank`. No byte is zero, and neighbouring ranks differ in all.
fn pattern(rank: usize) -> [u8; 256] {
    std::array::from_fn(|index| ((index * 7 + rank) % 255 + 1) as u8)
}
