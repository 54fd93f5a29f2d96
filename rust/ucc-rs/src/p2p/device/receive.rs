//! The receiving end of a message in chunks.

use std::collections::VecDeque;
use std::sync::Arc;

use ucc_sys::ucp::UCS_MEMORY_TYPE_HOST;

use super::routes::ELSEWHERE;
use super::self_test::SelfTest;
use super::{Devices, Outbox};
use crate::call::owner::{Owner, SharedOwner};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, MemoryKind, Scratch};
use crate::memory::stream::{Allocation, DeviceResult};
use crate::p2p::frame::Frame;
use crate::progress::lane::Progress;
use crate::transport::cuda::ipc::messages::IpcChunk;
use crate::transport::cuda::message_stream::MessageStream;
use crate::transport::cuda::pool::Block;
use crate::transport::cuda::report::DeviceRoute;
use crate::transport::team::TeamState;
use crate::transport::ucx::operation::Payload;
use crate::transport::ucx::request::UcxRequest;

const CORRUPT: &str = "a peer has announced a chunk that makes no sense";

/// How many chunks for a tensor on the CPU are pulled at a time.
const HOST_CHUNKS: usize = 4;

/// A chunk that its sender has ready.
pub(crate) struct Announced {
    pub(super) route: DeviceRoute,
    pub(super) len: usize,
    pub(super) is_self_test: bool,
    /// Set on CUDA IPC.
    pub(super) place: Option<IpcChunk>,
    /// Set for a small message from a CPU, which has come whole.
    pub(super) bytes: Option<Vec<u8>>,
}

/// What a receive needs of its pair.
pub(super) struct Sender<'a> {
    pub(super) devices: &'a Arc<Devices>,
    pub(super) rank: usize,
    /// The message's id.
    pub(super) id: u64,
    pub(super) outbox: &'a mut Outbox,
    /// How many chunks this rank has copied out of the sender's memory.
    pub(super) copies: &'a mut u32,
}

/// A chunk that has been pulled.
struct Arrival {
    len: usize,
    /// `None` for a staged chunk of a tensor on the CPU.
    slot: Option<Block>,
    /// Set between hosts. On one host, frames bring the bytes.
    request: Option<UcxRequest>,
    filled: usize,
}

enum Source {
    Slot(Block),
    /// With the sender's local rank, and the number of this copy.
    Ipc(usize, IpcChunk, u32),
}

/// Fills one buffer from a series of chunks.
pub(super) struct Target {
    memory: Allocation,
    /// `None` for a tensor on the CPU.
    stream: Option<Arc<MessageStream>>,
    is_home: bool,
    /// Started before the first copy.
    owner: Option<SharedOwner>,
    /// How many bytes have been pulled or taken, and how many are there or left to jobs.
    requested: usize,
    stored: usize,
    arriving: VecDeque<Arrival>,
}

impl Target {
    pub(super) fn new(
        memory: Allocation,
        stream: Option<Arc<MessageStream>>,
        is_home: bool,
    ) -> Self {
        Self {
            memory,
            stream,
            is_home,
            owner: None,
            requested: 0,
            stored: 0,
            arriving: VecDeque::new(),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.stored == self.memory.buffer().len()
    }

    /// Starts to fetch the next chunk if it can, and then gives `Advanced`.
    ///
    /// A stream waits for the sender's GPU only if the call `is_awaited`, when the caller's stream
    /// is about to wait for it anyway. So a receive that is posted early holds nothing up.
    pub(super) fn request(
        &mut self,
        from: &mut Sender<'_>,
        chunk: &Announced,
        is_awaited: bool,
    ) -> DeviceResult<Progress> {
        let Sender { devices, rank, id, .. } = *from;
        let (len, rest) = (chunk.len, self.memory.buffer().len() - self.requested);
        let carrier = match chunk.route {
            DeviceRoute::Staged => self.stream.as_ref(),
            _ => Some(devices.home_receiver.get().ok_or(CORRUPT)?),
        };
        if len == 0 || len > rest.min(chunk.route.chunk_bytes()) {
            return Err(CORRUPT.to_owned());
        }
        if let Some(place) = chunk.place {
            let peer = devices.local_rank(rank).ok_or(CORRUPT)?;
            if !(is_awaited && self.is_home || devices.ipc.is_filled(peer, &place)) {
                return Ok(if self.requested > 0 {
                    Progress::AwaitingDevice
                } else {
                    Progress::Polling
                });
            }
            *from.copies = from.copies.wrapping_add(1);
            from.outbox.push_back((Frame::Taken { id, number: *from.copies }, Scratch::zeroed(0)));
            self.requested += len;
            self.store(devices, Source::Ipc(peer, place, *from.copies), len);
            return Ok(Progress::Advanced);
        }
        let slot = match carrier.map(|stream| stream.take_slot(chunk.route, len)) {
            Some(None) => return Ok(Progress::AwaitingDevice),
            None if self.arriving.len() == HOST_CHUNKS => return Ok(Progress::Blocked),
            slot => slot.flatten(),
        };
        self.requested += len;
        if let (Some(bytes), Some(slot)) = (&chunk.bytes, &slot) {
            slot.buffer().write(&**bytes);
            self.store(devices, Source::Slot(slot.clone()), len);
            return Ok(Progress::Advanced);
        }
        let request = devices.link(rank).map(|link| {
            DeviceResult::Ok(link.receive(match (&slot, carrier) {
                (Some(slot), Some(stream)) if chunk.route == DeviceRoute::Direct => {
                    Payload::Device(slot.allocation(), stream.memory_type()?)
                }
                (Some(slot), _) => {
                    link.count(len);
                    Payload::Device(slot.allocation(), UCS_MEMORY_TYPE_HOST)
                }
                _ => Payload::Bounce(BounceBuffer::new(len)),
            }))
        });
        self.arriving.push_back(Arrival { len, slot, request: request.transpose()?, filled: 0 });
        from.outbox.push_back((Frame::Pull { id }, Scratch::zeroed(0)));
        Ok(Progress::Advanced)
    }

    /// Takes a frame's part of a pulled chunk. `None` if no such part was asked for.
    fn absorb(&mut self, payload: Buffer<'_>) -> Option<()> {
        let mut offset = self.stored;
        let is_open = |arrival: &&mut Arrival| {
            offset += if arrival.filled == arrival.len { arrival.len } else { 0 };
            arrival.filled < arrival.len
        };
        let arrival = self.arriving.iter_mut().find(is_open)?;
        let in_tensor = || self.memory.buffer().part(offset, arrival.len);
        let whole = arrival.slot.as_ref().map_or_else(in_tensor, Block::buffer);
        let room = whole.window(arrival.filled, payload.len());
        (room.len() == payload.len() && arrival.request.is_none())
            .then(|| room.copy_from(payload))?;
        arrival.filled += payload.len();
        Some(())
    }

    /// Passes on the chunks that have arrived. True if there were any.
    pub(super) fn collect(&mut self, devices: &Arc<Devices>) -> bool {
        let before = self.stored;
        while let Some(arrival) = self.arriving.front_mut() {
            let bounce = arrival.request.as_mut().and_then(UcxRequest::test);
            if bounce.is_none() && arrival.filled < arrival.len {
                break;
            }
            let Some(Arrival { len, slot, .. }) = self.arriving.pop_front() else { break };
            if let Some(slot) = slot {
                self.store(devices, Source::Slot(slot), len);
                continue;
            }
            bounce.inspect(|bounce| {
                self.memory.buffer().part(self.stored, len).copy_from(bounce.buffer())
            });
            self.stored += len;
        }
        self.stored > before
    }

    /// Leaves the copy of the next `len` bytes to a job.
    fn store(&mut self, devices: &Arc<Devices>, source: Source, len: usize) {
        let (part, stream, owner) =
            (self.memory.part(self.stored, len), self.stream.clone(), self.owner.take());
        let is_pinned =
            matches!(&source, Source::Slot(slot) if slot.buffer().kind() == MemoryKind::Pinned);
        let is_reachable = self.is_home || is_pinned;
        self.stored += len;
        devices.submit(move |devices| {
            owner.map_or(Ok(()), |mut owner| owner.start())?;
            if let Some(stream) = stream.as_ref().filter(|_| is_reachable) {
                return source.copy(devices, stream, part.buffer());
            }
            // Only the home device reaches the chunk, and the tensor is elsewhere.
            let home = devices.home_receiver.get().ok_or(CORRUPT)?;
            let pinned = home.allocate(MemoryKind::Pinned, len)?;
            source.copy(devices, home, pinned.buffer())?;
            home.stream().synchronize()?;
            let Some(stream) = stream else {
                part.buffer().copy_from(pinned.buffer());
                return Ok(());
            };
            stream.stream().copy(part.buffer(), pinned.buffer())?;
            stream.stream().synchronize()
        });
    }
}

impl Source {
    fn copy(&self, devices: &Devices, stream: &MessageStream, to: Buffer<'_>) -> DeviceResult {
        match self {
            Self::Slot(slot) => {
                stream.stream().copy(to, slot.buffer())?;
                slot.set_fence(stream.fence()?);
                Ok(())
            }
            Self::Ipc(peer, place, number) => {
                devices.ipc.copy(stream, (*peer, place), to, *number).map_err(|reason| {
                    let TeamState { cuda, roster, .. } = &*devices.state;
                    format!(
                        "cannot copy from the GPU of {}: {reason}",
                        roster.label(cuda.rank_of(*peer))
                    )
                })
            }
        }
    }
}

pub(crate) struct DeviceReceive {
    target: Target,
    /// The chunks that have not been requested, oldest first.
    pub(in crate::p2p) announced: VecDeque<Announced>,
    self_test: Option<Box<SelfTest>>,
    /// Whether the sender's tensor is on a device.
    pub(in crate::p2p) is_from_device: bool,
}

impl DeviceReceive {
    /// A receive on a device has its stream, and an owner that the transfer shares.
    ///
    /// # Safety
    ///
    /// `tensor` must live until the transfer has ended, which it does in a job behind all others.
    pub(in crate::p2p) unsafe fn new(
        tensor: Buffer<'_>,
        on_device: Option<(Arc<MessageStream>, SharedOwner)>,
        is_home: bool,
    ) -> Self {
        // SAFETY: only this and its jobs have the allocation, and the caller vouches for those.
        let memory = unsafe { Allocation::new(tensor.detach(), Arc::new(())) };
        let (stream, owner) = on_device.unzip();
        let target = Target { owner, ..Target::new(memory, stream, is_home) };
        Self { target, announced: VecDeque::new(), self_test: None, is_from_device: false }
    }

    pub(in crate::p2p) fn is_on_home(&self) -> bool {
        self.target.is_home
    }

    pub(super) fn is_stored(&self) -> bool {
        self.target.is_full()
    }

    pub(super) fn absorb(&mut self, payload: Buffer<'_>) -> Option<()> {
        self.target.absorb(payload)
    }

    /// Takes in what has arrived. If the sender `is_present`, it also asks for more.
    pub(super) fn advance(
        &mut self,
        from: &mut Sender<'_>,
        is_present: bool,
        is_awaited: bool,
    ) -> DeviceResult<Progress> {
        let mut progress =
            if self.target.collect(from.devices) { Progress::Advanced } else { Progress::Blocked };
        if self.announced.front().is_some_and(|chunk| chunk.is_self_test)
            && let Some(chunk) = self.announced.pop_front()
        {
            let stream = self.target.stream.as_ref().filter(|_| self.target.is_home);
            self.self_test = stream.map(|stream| SelfTest::start(from, stream, chunk).into());
            progress = Progress::Advanced;
        }
        if let Some(self_test) = &mut self.self_test {
            // The message follows the verdict, so that both ranks know it once that has arrived.
            match self_test.advance(from, is_present)? {
                Some(progress_of_test) => return Ok(progress.max(progress_of_test)),
                None => (self.self_test, progress) = (None, Progress::Advanced),
            }
        }
        while let Some(chunk) = self.announced.front().filter(|c| is_present || c.bytes.is_some()) {
            let is_first = self.target.requested == 0;
            let requested = self.target.request(from, chunk, is_awaited)?;
            progress = progress.max(requested);
            if requested != Progress::Advanced {
                break;
            }
            if is_first && self.target.stream.is_some() {
                self.count(from, chunk.route);
            }
            self.announced.pop_front();
        }
        Ok(progress)
    }

    fn count(&self, from: &Sender<'_>, route: DeviceRoute) {
        let (cuda, is_plain) =
            (&from.devices.state.cuda, self.is_from_device && self.target.is_home);
        cuda.count(route, self.target.memory.buffer().len());
        if route == DeviceRoute::Staged {
            let reason = if is_plain { "the peer stages what it sends" } else { ELSEWHERE };
            cuda.record_peer(from.rank, route, reason, false);
        }
    }
}
