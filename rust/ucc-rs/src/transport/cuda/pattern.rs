//! The known bytes with which a route is tested.
//!
//! They fill a whole slot and go from device memory to device memory, since a path between two GPUs
//! can pass a short copy, or one from the host, and still damage a long one.

use zerocopy::IntoBytes;

use super::report::DeviceRoute;
use super::team::CudaTeam;
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Stream};

/// The words that the host makes or compares at a time.
const PIECE: usize = 512;

/// The part of `rank`'s pattern from `offset`. No word repeats, and none is another rank's.
fn piece(rank: usize, offset: usize) -> [u64; PIECE] {
    let first = (rank as u64) << 40 | (offset / 8 + 1) as u64;
    std::array::from_fn(|index| (first + index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn pieces(memory: Buffer<'_>) -> impl Iterator<Item = (usize, Buffer<'_>)> {
    (0..memory.len()).step_by(8 * PIECE).map(move |at| (at, memory.window(at, 8 * PIECE)))
}

/// Queues the filling of `target` with `rank`'s pattern, through `pinned` of the same size.
pub(crate) fn fill(
    stream: &dyn Stream,
    target: Buffer<'_>,
    pinned: Buffer<'_>,
    rank: usize,
) -> DeviceResult {
    pieces(pinned).for_each(|(at, part)| part.write(&piece(rank, at).as_bytes()[..part.len()]));
    stream.copy(target, pinned)
}

/// Where a self-test's chunk lands, and where the host reads it.
#[derive(Clone)]
pub(crate) struct TestBuffers {
    pub(crate) device: Allocation,
    pinned: Allocation,
}

impl TestBuffers {
    pub(crate) fn new(cuda: &CudaTeam, stream: &dyn Stream, len: usize) -> DeviceResult<Self> {
        let allocate = |kind| cuda.allocate(stream, kind, len);
        Ok(Self { device: allocate(MemoryKind::Device)?, pinned: allocate(MemoryKind::Pinned)? })
    }

    /// Queues the filling of the device's buffer with `rank`'s pattern.
    pub(crate) fn fill(&self, stream: &dyn Stream, rank: usize) -> DeviceResult {
        fill(stream, self.device.buffer(), self.pinned.buffer(), rank)
    }

    pub(crate) fn read_back(&self, stream: &dyn Stream) -> DeviceResult {
        stream.copy(self.pinned.buffer(), self.device.buffer())
    }

    /// Fails unless what was read back is `rank`'s pattern.
    pub(crate) fn check(&self, rank: usize, route: DeviceRoute) -> DeviceResult {
        let is_right = pieces(self.pinned.buffer())
            .all(|(at, part)| part.to_vec() == piece(rank, at).as_bytes()[..part.len()]);
        let name = if route == DeviceRoute::CudaIpc { "CUDA IPC" } else { "the direct route" };
        is_right
            .then_some(())
            .ok_or_else(|| format!("the self-test of {name} received wrong bytes"))
    }
}
