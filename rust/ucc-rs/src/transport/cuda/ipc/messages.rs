//! CUDA IPC for messages: the receiver copies each chunk out of the sender's pool.
//!
//! The sender's stream counts the chunks that it has filled for a peer, and the receiver's those
//! that it has copied. Ranks here count from 0 within the host.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::endpoint::IpcEndpoint;
use super::signal_pad::{SignalPad, Word, has_reached};
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::DeviceResult;
use crate::transport::LaneKind;
use crate::transport::cuda::driver::{IpcHandle, address_of};
use crate::transport::cuda::message_stream::MessageStream;
use crate::transport::cuda::pool::Block;
use crate::transport::cuda::release::FreedLater;
use crate::transport::cuda::team::CudaTeam;
use crate::transport::shm::team::ShmTeam;

/// Where a chunk lies in its sender's memory.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct IpcChunk {
    handle: IpcHandle,
    offset: u32,
    /// The chunk is there once the sender's counter has reached this.
    number: u32,
}

/// The methods that take a stream call the driver, and the others do not.
pub(crate) struct IpcMessages {
    cuda: Arc<CudaTeam>,
    pad: Arc<SignalPad>,
    endpoint: OnceLock<DeviceResult<FreedLater<IpcEndpoint>>>,
    /// Keeps the numbers of filled chunks in the stream's order.
    exporting: Mutex<()>,
}

impl IpcMessages {
    pub(crate) fn new(cuda: Arc<CudaTeam>, shm: Arc<ShmTeam>) -> Self {
        let pad = Arc::new(SignalPad::new(shm, LaneKind::Messages));
        Self { cuda, pad, endpoint: OnceLock::new(), exporting: Mutex::default() }
    }

    /// All streams must be on one device.
    fn endpoint(&self, stream: &MessageStream) -> DeviceResult<&IpcEndpoint> {
        let open = || IpcEndpoint::open(&self.cuda, self.pad.clone(), stream.gpu.clone()?);
        self.endpoint.get_or_init(|| open().map(FreedLater::new)).as_deref().map_err(String::clone)
    }

    /// Lets `peer` read the block once the stream has done what it has queued.
    pub(crate) fn export(
        &self,
        stream: &MessageStream,
        peer: usize,
        block: &Block,
    ) -> DeviceResult<IpcChunk> {
        let (endpoint, (segment, offset)) = (self.endpoint(stream)?, block.place());
        let handle = segment.handle.ok_or("the driver does not export device memory")?;
        endpoint.resources.keep(address_of(segment.memory.buffer()), segment.clone());
        self.pad.write_remote(peer, Word::Hello, 1);
        let _in_order = self.exporting.lock();
        let number = self.pad.read_remote(peer, Word::FilledQueued).wrapping_add(1);
        endpoint.signal(stream.stream(), peer, Word::Filled, number)?;
        Ok(IpcChunk { handle, offset: offset as u32, number })
    }

    /// Keeps an exported block out of its pool for as long as a peer could read it.
    pub(crate) fn retain(&self, block: Block) {
        if let Some(Ok(endpoint)) = self.endpoint.get() {
            // Odd, so that it is not the key of a segment.
            endpoint.resources.keep(address_of(block.buffer()) + 1, Arc::new(block));
        }
    }

    pub(crate) fn is_filled(&self, peer: usize, chunk: &IpcChunk) -> bool {
        has_reached(self.pad.read_local(peer, Word::Filled), chunk.number)
    }

    /// Whether the peer's GPU has made the copy to which the peer gave this number.
    pub(crate) fn is_copied(&self, peer: usize, number: u32) -> bool {
        let is_copied = has_reached(self.pad.read_local(peer, Word::Freed), number);
        if is_copied {
            // No stream waits for it, but a value that stood still would seem pending after a wrap.
            self.pad.note_wait(peer, Word::Freed, number);
        }
        is_copied
    }

    /// Maps what a copy of the chunk needs, unless that is mapped, and gives the chunk's address.
    pub(crate) fn open(
        &self,
        stream: &MessageStream,
        peer: usize,
        chunk: &IpcChunk,
    ) -> DeviceResult<u64> {
        let resources = &self.endpoint(stream)?.resources;
        resources.page(peer)?;
        Ok(resources.import(peer, chunk.handle)? + u64::from(chunk.offset))
    }

    /// Queues the wait for a chunk and its copy into `target`. Copies from a peer are numbered from
    /// 1, in the order of these calls.
    pub(crate) fn copy(
        &self,
        stream: &MessageStream,
        (peer, chunk): (usize, &IpcChunk),
        target: Buffer<'_>,
        number: u32,
    ) -> DeviceResult {
        assert_ne!(target.kind(), MemoryKind::Host);
        let (source, endpoint) = (self.open(stream, peer, chunk)?, self.endpoint(stream)?);
        endpoint.wait(stream.stream(), peer, Word::Filled, chunk.number)?;
        // SAFETY: a buffer of that kind outlasts the work that is queued on it, the driver checks
        // that the source lies in what is open, and that stays open until the streams have drained.
        unsafe { endpoint.copy(stream.stream(), address_of(target), source, target.len()) }?;
        endpoint.signal(stream.stream(), peer, Word::Freed, number)
    }
}
