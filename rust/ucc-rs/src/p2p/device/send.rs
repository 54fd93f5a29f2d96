//! The sending end of a message in chunks.

use std::collections::VecDeque;
use std::sync::Arc;

use ucc_sys::ucp::UCS_MEMORY_TYPE_HOST;
use zerocopy::IntoBytes;

use super::routes::Testing;
use super::{Devices, Outbox, Pending};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, Scratch};
use crate::memory::stream::DeviceResult;
use crate::p2p::frame::Frame;
use crate::progress::lane::Progress;
use crate::transport::cuda::ipc::messages::IpcChunk;
use crate::transport::cuda::message_stream::MessageStream;
use crate::transport::cuda::pool::Block;
use crate::transport::cuda::report::DeviceRoute;
use crate::transport::ucx::device_link::DeviceLink;
use crate::transport::ucx::operation::Payload;
use crate::transport::ucx::request::UcxRequest;

/// How many chunks of a tensor on the CPU are announced at a time.
const HOST_CHUNKS: usize = 16;

enum Memory {
    /// Once its filling is queued, with its place for CUDA IPC if that is its route.
    Block(Block, Pending<Option<IpcChunk>>),
    /// A part of a tensor on the CPU, from this offset.
    Tensor(usize),
}

enum State {
    Unannounced,
    Announced,
    /// With the bytes that have been written in frames.
    Pulled(usize),
    Sending(UcxRequest),
    /// The peer has queued its copy, which has this number.
    Taken(u32),
    Delivered,
}

pub(super) struct Chunk {
    route: DeviceRoute,
    memory: Memory,
    len: usize,
    state: State,
    /// Set if it holds a self-test's pattern, and no part of the message.
    self_test: Option<Testing>,
}

impl Chunk {
    pub(super) fn in_block(
        route: DeviceRoute,
        block: Block,
        queued: Pending<Option<IpcChunk>>,
    ) -> Self {
        let (len, memory) = (block.buffer().len(), Memory::Block(block, queued));
        Self { route, memory, len, state: State::Unannounced, self_test: None }
    }

    pub(super) fn for_self_test(self, testing: Testing) -> Self {
        Self { self_test: Some(testing), ..self }
    }

    /// The payload of its announcement, once that may go out.
    fn announcement(&self) -> Option<Vec<u8>> {
        let Memory::Block(block, queued) = &self.memory else { return Some(Vec::new()) };
        match queued.get()? {
            Some(exported) => Some(exported.as_bytes().to_vec()),
            None => block.fence()?.is_passed().then(Vec::new),
        }
    }

    fn buffer<'a>(&'a self, tensor: Buffer<'a>) -> Buffer<'a> {
        match &self.memory {
            Memory::Block(block, _) => block.buffer(),
            Memory::Tensor(offset) => tensor.part(*offset, self.len),
        }
    }
}

impl Devices {
    /// Queues the writes that say that a block is filled.
    pub(super) fn publish(
        &self,
        stream: &MessageStream,
        peer: usize,
        route: DeviceRoute,
        block: &Block,
    ) -> DeviceResult<Option<IpcChunk>> {
        block.set_fence(stream.fence()?);
        let local_rank = self.local_rank(peer).filter(|_| route == DeviceRoute::CudaIpc);
        local_rank.map(|peer| self.ipc.export(stream, peer, block)).transpose()
    }
}

pub(crate) struct DeviceSend {
    /// `None` for a tensor on the CPU.
    source: Option<(Arc<Devices>, Arc<MessageStream>)>,
    route: DeviceRoute,
    /// Those that have not been delivered, oldest first.
    chunks: VecDeque<Chunk>,
    /// How many bytes of the message have been given a chunk.
    covered: usize,
    /// The route that this message tests.
    tested: Option<(DeviceRoute, Testing)>,
}

impl DeviceSend {
    pub(in crate::p2p) fn from_host() -> Self {
        Self {
            source: None,
            route: DeviceRoute::Staged,
            chunks: VecDeque::new(),
            covered: 0,
            tested: None,
        }
    }

    pub(super) fn from_device(
        devices: Arc<Devices>,
        stream: Arc<MessageStream>,
        route: DeviceRoute,
    ) -> Self {
        Self {
            source: Some((devices, stream)),
            route,
            chunks: VecDeque::new(),
            covered: 0,
            tested: None,
        }
    }

    pub(super) fn covered(&self) -> usize {
        self.covered
    }

    pub(super) fn push(&mut self, chunk: Chunk) {
        match &chunk.self_test {
            Some(testing) => self.tested = Some((chunk.route, testing.clone())),
            None => self.covered += chunk.len,
        }
        self.chunks.push_back(chunk);
    }

    /// Whether the copies out of a device's tensor of `len` bytes are all queued, or left to jobs.
    pub(crate) fn has_read(&self, len: usize) -> bool {
        self.source.is_some() && self.covered == len
    }

    pub(super) fn is_delivered(&self, len: usize) -> bool {
        self.covered == len && self.chunks.is_empty()
    }

    /// Whether the peer's host has done its part, so that its leaving is no fault.
    pub(super) fn is_taken(&self, len: usize) -> bool {
        self.covered == len
            && self.chunks.iter().all(|chunk| matches!(chunk.state, State::Taken(_)))
    }

    /// Announces the chunks that are ready, in order. True if there were any.
    pub(in crate::p2p) fn announce(&mut self, id: u64, outbox: &mut Outbox) -> bool {
        let before = outbox.len();
        for chunk in self.chunks.iter_mut().filter(|c| matches!(c.state, State::Unannounced)) {
            let Some(payload) = chunk.announcement() else { break };
            let (len, route, is_self_test) =
                (chunk.len as u64, chunk.route, chunk.self_test.is_some());
            outbox
                .push_back((Frame::Ready { id, len, route, is_self_test }, Scratch::new(payload)));
            chunk.state = State::Announced;
        }
        outbox.len() > before
    }

    /// A receive has matched the message. One that is not on its rank's home device runs no self-test.
    pub(in crate::p2p) fn claim(&mut self, peer: usize, is_on_home: bool) {
        self.source.iter().for_each(|(devices, _)| devices.routes.note_receive(peer, is_on_home));
        if !is_on_home {
            self.end_self_test();
        }
    }

    /// The receiver has run the self-test, which has passed if it gives no reason.
    pub(super) fn take_verdict(&mut self, peer: usize, reason: &str) -> Option<()> {
        let (route, (devices, _)) = (self.tested.as_ref()?.0, self.source.as_ref()?);
        devices.routes.record(peer, if reason.is_empty() { Ok(route) } else { Err(reason) }, true);
        self.end_self_test();
        Some(())
    }

    /// Drops the self-test's chunk, unless the peer has asked for it.
    fn end_self_test(&mut self) {
        self.tested = None;
        let is_unwanted =
            |chunk: &Chunk| matches!(chunk.state, State::Unannounced | State::Announced);
        self.chunks.retain(|chunk| chunk.self_test.is_none() || !is_unwanted(chunk));
    }

    /// The peer reads none of the chunks.
    pub(in crate::p2p) fn discard(&mut self) {
        self.chunks.clear();
    }

    /// The peer has pulled the oldest announced chunk, or has queued the copy with this `number`.
    pub(super) fn answer(&mut self, number: Option<u32>) -> Option<()> {
        let chunk = self.chunks.iter_mut().find(|chunk| matches!(chunk.state, State::Announced))?;
        chunk.state = number.map_or(State::Pulled(0), State::Taken);
        (number.is_some() == (chunk.route == DeviceRoute::CudaIpc)).then_some(())
    }

    fn oldest_pulled(&mut self) -> &mut Chunk {
        let is_pulled = |chunk: &&mut Chunk| matches!(chunk.state, State::Pulled(_));
        self.chunks.iter_mut().find(is_pulled).expect("each pull has marked a chunk")
    }

    /// Hands the oldest pulled chunk to UCX.
    pub(super) fn start_sending(&mut self, link: &DeviceLink, tensor: Buffer<'_>) -> DeviceResult {
        let stream = self.source.as_ref().map(|(_, stream)| stream.clone());
        let chunk = self.oldest_pulled();
        let payload = match (&chunk.memory, stream) {
            (Memory::Block(block, _), Some(stream)) if chunk.route == DeviceRoute::Direct => {
                Payload::Device(block.allocation(), stream.memory_type()?)
            }
            (Memory::Block(block, _), _) => {
                link.count(chunk.len);
                Payload::Device(block.allocation(), UCS_MEMORY_TYPE_HOST)
            }
            _ => Payload::Bounce(BounceBuffer::copy_of(chunk.buffer(tensor))),
        };
        chunk.state = State::Sending(link.send(payload));
        Ok(())
    }

    /// Gives the rest of the oldest pulled chunk to `write`, which tells how much of it went out.
    /// True if that was all.
    pub(super) fn write_frame<E>(
        &mut self,
        tensor: Buffer<'_>,
        write: impl FnOnce(Buffer<'_>) -> Result<usize, E>,
    ) -> Result<bool, E> {
        let chunk = self.oldest_pulled();
        let State::Pulled(before) = chunk.state else { unreachable!("it is pulled") };
        let written = before + write(chunk.buffer(tensor).window(before, usize::MAX))?;
        chunk.state = if written == chunk.len { State::Delivered } else { State::Pulled(written) };
        Ok(written == chunk.len)
    }

    /// Advances a message that a receive has matched.
    ///
    /// # Safety
    ///
    /// `tensor` must live until the jobs that this submits have run.
    pub(super) unsafe fn advance(
        &mut self,
        devices: &Arc<Devices>,
        (peer, id): (usize, u64),
        tensor: Buffer<'_>,
        outbox: &mut Outbox,
    ) -> Progress {
        let mut has_moved = false;
        while self.chunks.front_mut().is_some_and(|chunk| match &mut chunk.state {
            State::Sending(request) => request.test().is_some(),
            State::Taken(number) => {
                devices.local_rank(peer).is_some_and(|peer| devices.ipc.is_copied(peer, *number))
            }
            state => matches!(state, State::Delivered),
        }) {
            self.chunks.pop_front();
            has_moved = true;
        }
        // SAFETY: the caller's promise.
        while let Some(chunk) = unsafe { self.next_chunk(peer, tensor) } {
            self.push(chunk);
            has_moved = true;
        }
        has_moved |= self.announce(id, outbox);
        let has = |is: fn(&State) -> bool| self.chunks.iter().any(|chunk| is(&chunk.state));
        let lacks_slots = self.source.is_some() && self.covered < tensor.len();
        if has_moved {
            Progress::Advanced
        } else if lacks_slots || has(|state| matches!(state, State::Unannounced)) {
            Progress::AwaitingDevice
        } else if has(|state| matches!(state, State::Taken(_))) {
            Progress::Polling
        } else {
            Progress::Blocked
        }
    }

    /// The next chunk of a tensor that is on the CPU or has found no room in the pool, if it can
    /// have one now.
    ///
    /// # Safety
    ///
    /// As for [`Self::advance`].
    unsafe fn next_chunk(&self, peer: usize, tensor: Buffer<'_>) -> Option<Chunk> {
        let (route, part) = (self.route, tensor.window(self.covered, self.route.chunk_bytes()));
        if part.is_empty() {
            return None;
        }
        let Some((devices, stream)) = &self.source else {
            let (memory, len, state) =
                (Memory::Tensor(self.covered), part.len(), State::Unannounced);
            let chunk = Chunk { route, memory, len, state, self_test: None };
            return (self.chunks.len() < HOST_CHUNKS).then_some(chunk);
        };
        let slot = stream.take_slot(route, part.len())?;
        // SAFETY: the caller's promise.
        let (stream, block, part) = (stream.clone(), slot.clone(), unsafe { part.detach() });
        let queued = devices.submit(move |devices| {
            stream.stream().copy(block.buffer(), part)?;
            devices.publish(&stream, peer, route, &block)
        });
        Some(Chunk::in_block(route, slot, queued))
    }
}

/// After a failure the peer's GPU may still copy what it has been told of. Another send's bytes must
/// not be there then.
impl Drop for DeviceSend {
    fn drop(&mut self) {
        for chunk in self.chunks.drain(..).filter(|chunk| chunk.route == DeviceRoute::CudaIpc) {
            if let (Some((devices, _)), Memory::Block(block, _)) = (&self.source, chunk.memory) {
                devices.ipc.retain(block);
            }
        }
    }
}
