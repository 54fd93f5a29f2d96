//! CUDA IPC between the GPUs of one host.
//!
//! Each rank exports a ring with two slots for each neighbour. For one chunk, the sender's stream
//! waits for a free slot, copies into it and writes a counter. The receiver's stream waits for that
//! counter, uses the chunk and writes another.
//!
//! A wait is queued only after the peer has queued the write that satisfies it. So all that a
//! stream waits for was queued before, and streams cannot deadlock even on one hardware queue.

mod handshake;
mod keeper;
mod ledger;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::Thread;

pub(super) use handshake::connect;
use keeper::Holdings;
pub(super) use ledger::Ledger;
use ledger::{Word, has_reached};
use parking_lot::Mutex;

use super::cuda::{Gpu, IpcHandle};
use super::{Done, Memory, Pipe, Place, Stream, Way};
use crate::Buffer;
use crate::shm::{Host, Topic};
use crate::team::Health;

/// The most that one lane's ring takes. Two ranks then move 32 MiB at a time.
const RING_BYTES: usize = 64 << 20;
const SLOTS: u32 = 2;

/// One lane's ring. Dropping it has its keeper wind it up.
pub(super) struct Ring {
    holdings: Arc<Holdings>,
    handle: IpcHandle,
    slot_bytes: usize,
    /// The GPU's address for this rank's page.
    page: u64,
    keeper: Thread,
    /// The streams that have work on the ring: at most one that sends and one that receives.
    streams: Mutex<BTreeMap<usize, usize>>,
}

impl Ring {
    pub(super) fn open(
        health: &Arc<Health>,
        host: &Arc<Host>,
        topic: Topic,
        stream: &dyn Stream,
    ) -> Done<Arc<Self>> {
        let sample = Memory::new(stream, Place::Device, 1, &health.devices)?;
        let gpu = Gpu::holding(sample.buffer())?;
        let slots = SLOTS as usize * (host.neighbours.len() - 1);
        let slot_bytes = RING_BYTES / slots / 512 * 512;
        let ledger = Arc::new(Ledger::new(host.clone(), topic));
        let share = health.devices.share(Place::Device, slots * slot_bytes);
        let holdings =
            Arc::new(Holdings::new(gpu, ledger, gpu.allocate(slots * slot_bytes)?, share));
        let opened = (|| {
            let (handle, page) = (gpu.export(holdings.ring)?, holdings.register(host.rank)?);
            Ok((handle, page, keeper::start(Arc::downgrade(health), holdings.clone())?))
        })();
        let (handle, page, keeper) = opened.inspect_err(|_: &String| holdings.give_all_back())?;
        health.devices.watch(&holdings.ledger);
        Ok(Arc::new(Self { holdings, handle, slot_bytes, page, keeper, streams: Mutex::default() }))
    }

    fn native(&self, stream: &Arc<dyn Stream>) -> Done<usize> {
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

impl Drop for Ring {
    fn drop(&mut self) {
        let Holdings { gpu, ledger, .. } = &*self.holdings;
        let mut words = [Word::FirstDrained, Word::SecondDrained].into_iter();
        for (&stream, word) in self.streams.get_mut().values().zip(&mut words) {
            // If this fails, the context is lost and its streams with it.
            if gpu.write(stream, self.page + at(ledger.me(), word), 1).is_err() {
                ledger.note(ledger.me(), word, 1);
            }
        }
        words.for_each(|unused| ledger.note(ledger.me(), unused, 1));
        self.holdings.retire();
        self.keeper.unpark();
    }
}

fn at(rank: usize, word: Word) -> u64 {
    Ledger::offset(rank, word as usize) as u64
}

fn address(buffer: Buffer) -> u64 {
    buffer.as_ptr().addr() as u64
}

struct IpcPipe {
    ring: Arc<Ring>,
    peer: usize,
    /// This GPU's addresses for the peer's ring and page.
    peer_ring: u64,
    peer_page: u64,
    sent: u32,
    received: u32,
}

impl IpcPipe {
    fn send_from(&mut self, stream: &Arc<dyn Stream>, source: u64, len: usize) -> Done<bool> {
        let (Holdings { gpu, ledger, .. }, peer) = (&*self.ring.holdings, self.peer);
        let chunk = self.sent.wrapping_add(1);
        // The chunk that was last in this slot. The first ones have none, and so pass at once.
        let previous = chunk.wrapping_sub(SLOTS);
        if !has_reached(ledger.heard(peer, Word::FreedQueued), previous) {
            return Ok(false);
        }
        let stream = self.ring.native(stream)?;
        ledger.note(peer, Word::FreedAwaited, previous);
        if !has_reached(ledger.heard(peer, Word::Freed), previous) {
            gpu.wait(stream, self.ring.page + at(peer, Word::Freed), previous)?;
        }
        gpu.copy(stream, self.peer_ring + self.ring.slot(ledger.me(), peer, chunk), source, len)?;
        gpu.write(stream, self.peer_page + at(ledger.me(), Word::Filled), chunk)?;
        ledger.tell(peer, Word::FilledQueued, chunk);
        self.sent = chunk;
        Ok(true)
    }

    fn receive_at(&mut self, stream: &Arc<dyn Stream>, target: u64, len: usize) -> Done<bool> {
        if !self.has_arrived(stream, len)? {
            return Ok(false);
        }
        let chunk = address(self.take(stream, len)?);
        self.ring.holdings.gpu.copy(self.ring.native(stream)?, target, chunk, len)?;
        self.release(stream).map(|()| true)
    }
}

impl Pipe for IpcPipe {
    fn way(&self) -> Way {
        Way::CudaIpc
    }

    fn capacity(&self) -> usize {
        self.ring.slot_bytes
    }

    fn try_send(&mut self, stream: &Arc<dyn Stream>, chunk: Buffer) -> Done<bool> {
        self.send_from(stream, address(chunk), chunk.len())
    }

    fn flush(&mut self) -> Done<bool> {
        Ok(true)
    }

    fn has_arrived(&mut self, _: &Arc<dyn Stream>, _: usize) -> Done<bool> {
        Ok(self.ring.holdings.ledger.heard(self.peer, Word::FilledQueued) != self.received)
    }

    fn take(&mut self, stream: &Arc<dyn Stream>, len: usize) -> Done<Buffer> {
        let (Holdings { gpu, ledger, ring, .. }, peer) = (&*self.ring.holdings, self.peer);
        let chunk = self.received.wrapping_add(1);
        ledger.note(peer, Word::FilledAwaited, chunk);
        gpu.wait(self.ring.native(stream)?, self.ring.page + at(peer, Word::Filled), chunk)?;
        let slot = ring + self.ring.slot(peer, ledger.me(), chunk);
        // SAFETY: a buffer on the device is never dereferenced.
        Ok(unsafe { Buffer::host(slot as *mut u8, len) }.on_device())
    }

    fn release(&mut self, stream: &Arc<dyn Stream>) -> Done {
        let Holdings { gpu, ledger, .. } = &*self.ring.holdings;
        self.received = self.received.wrapping_add(1);
        let counter = self.peer_page + at(ledger.me(), Word::Freed);
        gpu.write(self.ring.native(stream)?, counter, self.received)?;
        ledger.tell(self.peer, Word::FreedQueued, self.received);
        Ok(())
    }

    fn try_receive(&mut self, stream: &Arc<dyn Stream>, target: Buffer) -> Done<bool> {
        self.receive_at(stream, address(target), target.len())
    }
}
