//! CUDA IPC between the GPUs of one host.
//!
//! Each rank exports a ring with two slots for each peer. For one chunk, the sender's stream
//! waits for a free slot, copies into it and writes a counter. The receiver's stream waits for that
//! counter, uses the chunk and writes another.
//!
//! A wait is queued only after the peer has queued the write that satisfies it. So all that a
//! stream waits for was queued before, and streams cannot deadlock even on one hardware queue.

pub(crate) mod handshake;
pub(crate) mod signal_pad;
mod watchdog;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::Thread;

use parking_lot::Mutex;

use self::signal_pad::{SignalPad, Word, has_reached};
use self::watchdog::IpcResources;
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Stream};
use crate::transport::LaneKind;
use crate::transport::cuda::channel::DeviceChannel;
use crate::transport::cuda::driver::{Gpu, IpcHandle};
use crate::transport::cuda::report::DeviceRoute;
use crate::transport::cuda::team::CudaTeam;
use crate::transport::shm::team::ShmTeam;

/// The most that one lane's ring takes. Two ranks then move 32 MiB at a time.
const RING_BYTES: usize = 64 << 20;
const SLOTS: u32 = 2;

/// One lane's ring. Once it is dropped, its watchdog frees it after its last use.
pub(super) struct RingBuffer {
    resources: Arc<IpcResources>,
    handle: IpcHandle,
    slot_bytes: usize,
    /// The GPU's address for this rank's page.
    page: u64,
    watchdog: Thread,
    /// The streams that have work on the ring: at most one that sends and one that receives.
    streams: Mutex<BTreeMap<usize, usize>>,
}

impl RingBuffer {
    pub(super) fn open(
        cuda: &Arc<CudaTeam>,
        shm: &Arc<ShmTeam>,
        lane: LaneKind,
        stream: &dyn Stream,
    ) -> DeviceResult<Arc<Self>> {
        let sample = cuda.allocate(stream, MemoryKind::Device, 1)?;
        let gpu = Gpu::holding(sample.buffer())?;
        let slots = SLOTS as usize * (shm.members.len() - 1);
        let slot_bytes = RING_BYTES / slots / 512 * 512;
        let pad = Arc::new(SignalPad::new(shm.clone(), lane));
        let usage = cuda.usage(MemoryKind::Device, slots * slot_bytes);
        let resources =
            Arc::new(IpcResources::new(gpu, pad, gpu.allocate(slots * slot_bytes)?, usage));
        let opened = (|| {
            let (handle, page) = (gpu.export(resources.ring)?, resources.register(shm.rank)?);
            Ok((handle, page, watchdog::start(Arc::downgrade(cuda), resources.clone())?))
        })();
        let (handle, page, watchdog) = opened.inspect_err(|_: &String| resources.free_all())?;
        cuda.watch(&resources.pad);
        let streams = Mutex::default();
        Ok(Arc::new(Self { resources, handle, slot_bytes, page, watchdog, streams }))
    }

    fn native(&self, stream: &Arc<dyn Stream>) -> DeviceResult<usize> {
        let mut streams = self.streams.lock();
        if let Some(&native) = streams.get(&stream.id()) {
            return Ok(native);
        }
        Ok(*streams.entry(stream.id()).or_insert(stream.native_handle()?))
    }

    /// Where chunk number `chunk` from `sender` lies in the ring of `receiver`.
    fn slot(&self, sender: usize, receiver: usize, chunk: u32) -> u64 {
        let nth = sender - usize::from(sender > receiver);
        ((nth * SLOTS as usize + (chunk % SLOTS) as usize) * self.slot_bytes) as u64
    }
}

impl Drop for RingBuffer {
    fn drop(&mut self) {
        let IpcResources { gpu, pad, .. } = &*self.resources;
        let mut words = [Word::FirstDrained, Word::SecondDrained].into_iter();
        for (&stream, word) in self.streams.get_mut().values().zip(&mut words) {
            // If this fails, the context is lost and its streams with it.
            if gpu.write(stream, self.page + at(pad.me(), word), 1).is_err() {
                pad.write_local(pad.me(), word, 1);
            }
        }
        words.for_each(|unused| pad.write_local(pad.me(), unused, 1));
        self.resources.retire();
        self.watchdog.unpark();
    }
}

fn at(rank: usize, word: Word) -> u64 {
    SignalPad::offset(rank, word as usize) as u64
}

struct IpcChannel {
    ring: Arc<RingBuffer>,
    peer: usize,
    /// This GPU's addresses for the peer's ring and page.
    peer_ring: u64,
    peer_page: u64,
    sent: u32,
    received: u32,
}

impl IpcChannel {
    fn checked_address(&self, chunk: Buffer<'_>) -> u64 {
        assert!(chunk.kind() != MemoryKind::Host && chunk.len() <= self.ring.slot_bytes);
        chunk.as_ptr().addr() as u64
    }

    /// # Safety
    ///
    /// The `len` bytes at `source` must be fit for [`Gpu::copy`], and no more than a slot.
    unsafe fn send_from(
        &mut self,
        stream: &Arc<dyn Stream>,
        source: u64,
        len: usize,
    ) -> DeviceResult<bool> {
        let (IpcResources { gpu, pad, .. }, peer) = (&*self.ring.resources, self.peer);
        let chunk = self.sent.wrapping_add(1);
        // The chunk that was last in this slot. The first ones have none, and so pass at once.
        let previous = chunk.wrapping_sub(SLOTS);
        if !has_reached(pad.read_local(peer, Word::FreedQueued), previous) {
            return Ok(false);
        }
        let stream = self.ring.native(stream)?;
        pad.write_local(peer, Word::FreedAwaited, previous);
        if !has_reached(pad.read_local(peer, Word::Freed), previous) {
            gpu.wait(stream, self.ring.page + at(peer, Word::Freed), previous)?;
        }
        let slot = self.peer_ring + self.ring.slot(pad.me(), peer, chunk);
        // SAFETY: the caller vouches for `source`, and the peer's ring is open until streams drain.
        unsafe { gpu.copy(stream, slot, source, len) }?;
        gpu.write(stream, self.peer_page + at(pad.me(), Word::Filled), chunk)?;
        pad.write_remote(peer, Word::FilledQueued, chunk);
        self.sent = chunk;
        Ok(true)
    }

    /// # Safety
    ///
    /// As for [`Self::send_from`].
    unsafe fn receive_at(
        &mut self,
        stream: &Arc<dyn Stream>,
        target: u64,
        len: usize,
    ) -> DeviceResult<bool> {
        if !self.has_arrived(stream, len)? {
            return Ok(false);
        }
        let chunk = self.take(stream, len)?.buffer().as_ptr().addr() as u64;
        // SAFETY: the caller vouches for `target`, and the ring is freed only after streams drain.
        unsafe { self.ring.resources.gpu.copy(self.ring.native(stream)?, target, chunk, len) }?;
        self.release(stream).map(|()| true)
    }
}

impl DeviceChannel for IpcChannel {
    fn route(&self) -> DeviceRoute {
        DeviceRoute::CudaIpc
    }

    fn capacity(&self) -> usize {
        self.ring.slot_bytes
    }

    fn try_send(&mut self, stream: &Arc<dyn Stream>, chunk: Buffer<'_>) -> DeviceResult<bool> {
        // SAFETY: a buffer of the checked kinds outlasts the work that is queued on it.
        unsafe { self.send_from(stream, self.checked_address(chunk), chunk.len()) }
    }

    fn flush(&mut self) -> DeviceResult<bool> {
        Ok(true)
    }

    fn has_arrived(&mut self, _: &Arc<dyn Stream>, _: usize) -> DeviceResult<bool> {
        Ok(self.ring.resources.pad.read_local(self.peer, Word::FilledQueued) != self.received)
    }

    fn take(&mut self, stream: &Arc<dyn Stream>, len: usize) -> DeviceResult<Allocation> {
        let (IpcResources { gpu, pad, ring, .. }, peer) = (&*self.ring.resources, self.peer);
        let chunk = self.received.wrapping_add(1);
        pad.write_local(peer, Word::FilledAwaited, chunk);
        gpu.wait(self.ring.native(stream)?, self.ring.page + at(peer, Word::Filled), chunk)?;
        let slot = ring + self.ring.slot(peer, pad.me(), chunk);
        // SAFETY: the slot is part of the ring, which is freed only after its streams have drained.
        Ok(unsafe {
            Allocation::new(Buffer::new(MemoryKind::Device, slot as _, len), self.ring.clone())
        })
    }

    fn release(&mut self, stream: &Arc<dyn Stream>) -> DeviceResult {
        let IpcResources { gpu, pad, .. } = &*self.ring.resources;
        self.received = self.received.wrapping_add(1);
        let counter = self.peer_page + at(pad.me(), Word::Freed);
        gpu.write(self.ring.native(stream)?, counter, self.received)?;
        pad.write_remote(self.peer, Word::FreedQueued, self.received);
        Ok(())
    }

    fn try_receive(&mut self, stream: &Arc<dyn Stream>, target: Buffer<'_>) -> DeviceResult<bool> {
        // SAFETY: as in `try_send`.
        unsafe { self.receive_at(stream, self.checked_address(target), target.len()) }
    }
}
