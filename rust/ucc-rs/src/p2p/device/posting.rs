//! What the caller's thread does for a message on a device, before the lane hears of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::routes::{Choice, ELSEWHERE, Testing};
use super::send::Chunk;
use super::{DeviceReceive, DeviceSend, DeviceTransfer, Devices};
use crate::call::owner::{Owner, SharedOwner};
use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{DeviceResult, Stream};
use crate::transport::cuda::message_stream::MessageStream;
use crate::transport::cuda::pattern;
use crate::transport::cuda::pool::{Block, Pool, SEGMENT_BYTES};
use crate::transport::cuda::report::DeviceRoute;

/// A gap in the pool that is shorter than this takes only a message's end. Trades the pool's use
/// against the number of chunks.
const SHORTEST_CHUNK: usize = 256 << 10;

impl Devices {
    /// Queues the copy of `data` into the pool, if that has room for all of it.
    pub(crate) fn prepare_send(
        self: &Arc<Self>,
        stream: Arc<dyn Stream>,
        data: Buffer<'_>,
        peer: usize,
        owner: &mut dyn Owner,
    ) -> DeviceResult<DeviceTransfer> {
        let (stream, cuda) = (self.stream(stream)?, &self.state.cuda);
        let create = || cuda.send_pool(&stream.device);
        let pool = self.pools.lock().entry(stream.device.clone()).or_insert_with(create).clone();
        let choice = if self.is_home(&stream) {
            self.routes.choose(peer, &stream)
        } else {
            cuda.record_peer(peer, DeviceRoute::Staged, ELSEWHERE, false);
            Choice::Take(DeviceRoute::Staged)
        };
        let route = if let Choice::Take(route) = choice { route } else { DeviceRoute::Staged };
        // All that allocates comes before the stream waits for the tensor.
        let blocks = reserve(&pool, &stream, route, data.len());
        if blocks.is_empty() {
            warn_of_full_pool(&pool, &stream, route, data.len());
            stream.allocate_slots(route)?;
        }
        let mut send = DeviceSend::from_device(self.clone(), stream.clone(), route);
        if let Choice::Test(tested, testing) = choice {
            match self.self_test_chunk(&pool, &stream, peer, tested, testing) {
                Ok(chunk) => send.push(chunk),
                Err(reason) => self.routes.record(peer, Err(&self.routes.own(reason)), true),
            }
        }
        owner.start()?;
        for block in blocks {
            stream
                .stream()
                .copy(block.buffer(), data.part(send.covered(), block.buffer().len()))?;
            send.push(self.seal(&stream, peer, route, block)?);
        }
        cuda.count(route, data.len());
        Ok(DeviceTransfer::Send(send))
    }

    /// Allocates the slots through which a message may have to come.
    ///
    /// # Safety
    ///
    /// `data` must live until `owner` is told of the end.
    pub(crate) unsafe fn prepare_receive(
        &self,
        stream: Arc<dyn Stream>,
        data: Buffer<'_>,
        owner: SharedOwner,
    ) -> DeviceResult<DeviceTransfer> {
        let stream = self.stream(stream)?;
        stream.allocate_slots(DeviceRoute::Staged)?;
        let is_home = self.is_home(&stream);
        if is_home {
            self.home_receiver.get_or_init(|| stream.clone());
        }
        // SAFETY: the caller's promise.
        Ok(DeviceTransfer::Receive(unsafe {
            DeviceReceive::new(data, Some((stream, owner)), is_home)
        }))
    }

    fn stream(&self, stream: Arc<dyn Stream>) -> DeviceResult<Arc<MessageStream>> {
        let (id, mut streams) = (stream.id(), self.streams.lock());
        if let Some(known) = streams.get(&id) {
            return Ok(known.clone());
        }
        let new = Arc::new(MessageStream::new(self.state.cuda.clone(), stream)?);
        Ok(streams.entry(id).or_insert(new).clone())
    }

    /// A whole chunk of known bytes, which goes ahead of the message.
    fn self_test_chunk(
        &self,
        pool: &Pool,
        stream: &MessageStream,
        peer: usize,
        route: DeviceRoute,
        testing: Testing,
    ) -> DeviceResult<Chunk> {
        let (kind, len) = (route.memory_kind(), route.chunk_bytes());
        let mut block = pool.take(kind, len, len);
        if block.is_none() && stream.grow(pool, kind)? {
            block = pool.take(kind, len, len);
        }
        if block.is_none() {
            let own = Pool::new(len.min(SEGMENT_BYTES));
            stream.grow_own(&own, kind)?;
            block = own.take(kind, len, len);
        }
        let block = block.expect("a new segment has room for a chunk");
        let pinned = stream.allocate(MemoryKind::Pinned, len)?;
        pattern::fill(&**stream.stream(), block.buffer(), pinned.buffer(), self.state.roster.rank)?;
        Ok(self.seal(stream, peer, route, block)?.for_self_test(testing))
    }

    /// Makes a chunk of a block whose filling has just been queued.
    fn seal(
        &self,
        stream: &MessageStream,
        peer: usize,
        route: DeviceRoute,
        block: Block,
    ) -> DeviceResult<Chunk> {
        let exported = self.publish(stream, peer, route, &block)?;
        Ok(Chunk::in_block(route, block, Arc::new(exported.into())))
    }
}

/// Blocks for all of `len` bytes, or none.
fn reserve(pool: &Pool, stream: &MessageStream, route: DeviceRoute, len: usize) -> Vec<Block> {
    let (kind, mut blocks, mut rest) = (route.memory_kind(), Vec::new(), len);
    let grow =
        || stream.grow(pool, kind).inspect_err(|why| log::info!("the pool cannot grow: {why}"));
    while rest > 0 {
        if let Some(block) = pool.take(kind, rest.min(route.chunk_bytes()), SHORTEST_CHUNK) {
            rest -= block.buffer().len();
            blocks.push(block);
        } else if rest > pool.room(kind) || grow() != Ok(true) {
            return Vec::new();
        }
    }
    blocks
}

fn warn_of_full_pool(pool: &Pool, stream: &MessageStream, route: DeviceRoute, len: usize) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !HAS_WARNED.swap(true, Relaxed) {
        log::warn!(
            "a send of {len} bytes finds no room in the pool of {}, which has {} of its {} MiB left \
             for this route. Its wait() blocks the host until the peer receives, which can deadlock \
             beside NCCL. Raise UCC_RS_SEND_POOL_MIB, if the machine has the memory.",
            stream.device,
            pool.room(route.memory_kind()) >> 20,
            pool.report().limit >> 20,
        );
    }
}
