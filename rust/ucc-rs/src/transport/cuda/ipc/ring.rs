//! The device channel of collectives on one host.
//!
//! Each rank exports a ring with two slots for each peer. For one chunk, the sender's stream
//! waits for a free slot, copies into it and writes a counter. The receiver's stream waits for that
//! counter, uses the chunk and writes another.

use std::sync::Arc;

use super::endpoint::IpcEndpoint;
use super::signal_pad::{SignalPad, Word, has_reached};
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Stream};
use crate::transport::cuda::channel::DeviceChannel;
use crate::transport::cuda::driver::{Gpu, IpcHandle, address_of};
use crate::transport::cuda::release::FreedLater;
use crate::transport::cuda::report::DeviceRoute;
use crate::transport::cuda::team::CudaTeam;

/// The most that a ring takes. Two ranks then move 32 MiB at a time.
const RING_BYTES: usize = 64 << 20;
const SLOTS: u32 = 2;

pub(crate) struct RingBuffer {
    pub(super) endpoint: FreedLater<IpcEndpoint>,
    address: u64,
    pub(super) handle: IpcHandle,
    pub(crate) slot_bytes: usize,
}

impl RingBuffer {
    pub(crate) fn open(
        cuda: &Arc<CudaTeam>,
        pad: Arc<SignalPad>,
        stream: &dyn Stream,
    ) -> DeviceResult<Arc<Self>> {
        let gpu = Gpu::holding(cuda.allocate(stream, MemoryKind::Device, 1)?.buffer())?;
        let slots = SLOTS as usize * pad.peers().count();
        let slot_bytes = RING_BYTES / slots / 512 * 512;
        // SAFETY: the endpoint keeps it until its streams have drained and its peers have closed it.
        let memory = unsafe { gpu.allocate(stream, slots * slot_bytes) }?;
        let (address, handle) = (address_of(memory.buffer()), gpu.export(&memory)?);
        let endpoint = FreedLater::new(IpcEndpoint::open(cuda, pad, gpu)?);
        let memory = memory.keeping(cuda.usage(MemoryKind::Device, slots * slot_bytes));
        endpoint.resources.keep(address, Arc::new(memory));
        endpoint.pad().peers().try_for_each(|peer| endpoint.resources.page(peer).map(drop))?;
        Ok(Arc::new(Self { endpoint, address, handle, slot_bytes }))
    }

    /// Where chunk number `chunk` from `sender` lies in the ring of `receiver`.
    fn slot(&self, sender: usize, receiver: usize, chunk: u32) -> u64 {
        let nth = sender - usize::from(sender > receiver);
        ((nth * SLOTS as usize + (chunk % SLOTS) as usize) * self.slot_bytes) as u64
    }
}

pub(super) struct IpcChannel {
    ring: Arc<RingBuffer>,
    peer: usize,
    /// This GPU's address for the peer's ring.
    peer_ring: u64,
    sent: u32,
    received: u32,
}

impl IpcChannel {
    pub(super) fn open(
        ring: Arc<RingBuffer>,
        peer: usize,
        handle: IpcHandle,
    ) -> DeviceResult<Self> {
        let peer_ring = ring.endpoint.resources.import(peer, handle)?;
        Ok(Self { ring, peer, peer_ring, sent: 0, received: 0 })
    }

    fn checked_address(&self, chunk: Buffer<'_>) -> u64 {
        assert!(chunk.kind() != MemoryKind::Host && chunk.len() <= self.ring.slot_bytes);
        address_of(chunk)
    }
}

impl DeviceChannel for IpcChannel {
    fn route(&self) -> DeviceRoute {
        DeviceRoute::CudaIpc
    }

    fn capacity(&self) -> usize {
        self.ring.slot_bytes
    }

    fn try_send(&mut self, stream: &Arc<dyn Stream>, data: Buffer<'_>) -> DeviceResult<bool> {
        let (endpoint, peer) = (&self.ring.endpoint, self.peer);
        let (pad, chunk) = (endpoint.pad(), self.sent.wrapping_add(1));
        // The chunk that was last in this slot. The first ones have none, and so pass at once.
        let previous = chunk.wrapping_sub(SLOTS);
        if !has_reached(pad.read_local(peer, Word::FreedQueued), previous) {
            return Ok(false);
        }
        pad.note_wait(peer, Word::Freed, previous);
        if !has_reached(pad.read_local(peer, Word::Freed), previous) {
            endpoint.wait(stream, peer, Word::Freed, previous)?;
        }
        let slot = self.peer_ring + self.ring.slot(pad.me(), peer, chunk);
        // SAFETY: a buffer of the checked kinds outlasts the work that is queued on it, and the
        // peer's ring is open until the streams have drained.
        unsafe { endpoint.copy(stream, slot, self.checked_address(data), data.len()) }?;
        endpoint.signal(stream, peer, Word::Filled, chunk)?;
        self.sent = chunk;
        Ok(true)
    }

    fn flush(&mut self) -> DeviceResult<bool> {
        Ok(true)
    }

    fn has_arrived(&mut self) -> DeviceResult<bool> {
        Ok(self.ring.endpoint.pad().read_local(self.peer, Word::FilledQueued) != self.received)
    }

    fn take(&mut self, stream: &Arc<dyn Stream>, len: usize) -> DeviceResult<Allocation> {
        let (endpoint, chunk) = (&self.ring.endpoint, self.received.wrapping_add(1));
        endpoint.wait(stream, self.peer, Word::Filled, chunk)?;
        let slot = self.ring.address + self.ring.slot(self.peer, endpoint.pad().me(), chunk);
        // SAFETY: the slot is part of the ring, which is freed only after its streams have drained.
        Ok(unsafe {
            Allocation::new(Buffer::new(MemoryKind::Device, slot as _, len), self.ring.clone())
        })
    }

    fn release(&mut self, stream: &Arc<dyn Stream>) -> DeviceResult {
        self.received = self.received.wrapping_add(1);
        self.ring.endpoint.signal(stream, self.peer, Word::Freed, self.received)
    }

    fn try_receive(&mut self, stream: &Arc<dyn Stream>, target: Buffer<'_>) -> DeviceResult<bool> {
        if !self.has_arrived()? {
            return Ok(false);
        }
        let (to, chunk) = (self.checked_address(target), self.take(stream, target.len())?);
        // SAFETY: as in `try_send`, and `take` vouches for the slot.
        unsafe { self.ring.endpoint.copy(stream, to, address_of(chunk.buffer()), target.len()) }?;
        self.release(stream).map(|()| true)
    }
}
