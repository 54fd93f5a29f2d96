//! A stream for one team's sends or receives, with the memory that their chunks pass through.

use std::sync::{Arc, OnceLock};

use ucc_sys::ucp::ucs_memory_type_t;

use super::direct;
use super::driver::Gpu;
use super::fence::{Fence, Fences};
use super::pool::{Block, Pool, SEGMENT_BYTES, Segment};
use super::release::{FreedLater, freed_later};
use super::report::DeviceRoute;
use super::team::CudaTeam;
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Stream};

impl DeviceRoute {
    /// The longest chunk of a message. Between hosts, a shorter one starts the next step sooner, and
    /// costs more steps. CUDA IPC has only copies within and between GPUs, which are much faster.
    pub(crate) fn chunk_bytes(self) -> usize {
        if self == Self::CudaIpc { SEGMENT_BYTES } else { 1 << 20 }
    }

    pub(crate) fn memory_kind(self) -> MemoryKind {
        if self == Self::Staged { MemoryKind::Pinned } else { MemoryKind::Device }
    }
}

/// Under a lane's lock, only slots may be taken, and a known type of memory be read.
pub(crate) struct MessageStream {
    cuda: Arc<CudaTeam>,
    stream: FreedLater<Arc<dyn Stream>>,
    fences: Fences,
    pub(crate) device: String,
    /// An error for another vendor's device.
    pub(crate) gpu: DeviceResult<Gpu>,
    memory_type: OnceLock<DeviceResult<ucs_memory_type_t>>,
    /// For the chunks of matched messages, which always move on. By route.
    slots: [Pool; 3],
}

impl MessageStream {
    pub(crate) fn new(cuda: Arc<CudaTeam>, stream: Arc<dyn Stream>) -> DeviceResult<Self> {
        let fences = Fences::new(&*stream, |kind, len| cuda.allocate(&*stream, kind, len))?;
        let (gpu, device) = (fences.with_sample(Gpu::holding), stream.device());
        let slots = DeviceRoute::ALL.map(|route| {
            Pool::new(route.chunk_bytes() * if route == DeviceRoute::CudaIpc { 2 } else { 8 })
        });
        Ok(Self {
            cuda,
            stream: FreedLater::new(stream),
            fences,
            device,
            gpu,
            memory_type: OnceLock::new(),
            slots,
        })
    }

    pub(crate) fn stream(&self) -> &Arc<dyn Stream> {
        &self.stream
    }

    pub(crate) fn allocate(&self, kind: MemoryKind, len: usize) -> DeviceResult<Allocation> {
        self.cuda.allocate(&**self.stream, kind, len)
    }

    pub(crate) fn fence(&self) -> DeviceResult<Fence> {
        self.fences.queue(&**self.stream)
    }

    /// What to tell UCX that this device's memory is, if it can take that. Only the first call
    /// asks the driver.
    pub(crate) fn memory_type(&self) -> DeviceResult<ucs_memory_type_t> {
        let ask = |sample: Buffer<'_>| direct::memory_type(&self.cuda, &self.device, sample);
        self.memory_type.get_or_init(|| self.fences.with_sample(ask)).clone()
    }

    /// Adds a segment to the process's pool, unless that is at its limit.
    pub(crate) fn grow(&self, pool: &Pool, kind: MemoryKind) -> DeviceResult<bool> {
        pool.grow(kind, |len| self.segment(kind, len, |memory| memory))
    }

    /// The same for a pool of this team's own, which counts in its report.
    pub(crate) fn grow_own(&self, pool: &Pool, kind: MemoryKind) -> DeviceResult<bool> {
        pool.grow(kind, |len| self.segment(kind, len, |m| m.keeping(self.cuda.usage(kind, len))))
    }

    /// Allocates the slots for this route, unless they exist.
    pub(crate) fn allocate_slots(&self, route: DeviceRoute) -> DeviceResult {
        while self.grow_own(&self.slots[route as usize], route.memory_kind())? {}
        Ok(())
    }

    pub(crate) fn take_slot(&self, route: DeviceRoute, len: usize) -> Option<Block> {
        self.slots[route as usize].take(route.memory_kind(), len, len)
    }

    fn segment(
        &self,
        kind: MemoryKind,
        len: usize,
        count: impl FnOnce(Allocation) -> Allocation,
    ) -> DeviceResult<Segment> {
        let stream = &**self.stream;
        if let (MemoryKind::Device, Ok(gpu)) = (kind, &self.gpu) {
            // SAFETY: a segment waits for its blocks' fences, and is kept while peers have it open.
            let memory = unsafe { gpu.allocate(stream, len) }?;
            let handle = gpu.export(&memory).inspect_err(|reason| log::info!("{reason}"));
            return Ok(Segment::new(count(memory), handle.ok()));
        }
        let memory = freed_later(stream.allocate(kind, len)?);
        if kind == MemoryKind::Device {
            // Earlier work may still use what PyTorch's cache gives, and UCX does not wait for that.
            stream.synchronize()?;
        }
        Ok(Segment::new(count(memory), None))
    }
}
