//! The device channels that a team's collectives have to each peer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::direct;
use super::ipc::handshake;
use super::ipc::ring::RingBuffer;
use super::ipc::signal_pad::SignalPad;
use super::pattern::TestBuffers;
use super::report::DeviceRoute;
use crate::memory::buffer::Buffer;
use crate::memory::stream::{Allocation, DeviceResult, Event, Stream};
use crate::progress::task::{Task, until};
use crate::transport::LaneKind;
use crate::transport::cuda::team::CudaTeam;
use crate::transport::shm::team::ShmTeam;

/// Carries chunks of device memory to one peer and from it, in order, through two slots each way.
///
/// Both ends know each chunk's size, which is not zero. No method waits.
pub(crate) trait DeviceChannel: Send {
    fn route(&self) -> DeviceRoute;

    /// The most bytes in a chunk, which is a multiple of every element's size.
    fn capacity(&self) -> usize;

    /// Queues the sending of a chunk, unless no slot is free.
    fn try_send(&mut self, stream: &Arc<dyn Stream>, chunk: Buffer<'_>) -> DeviceResult<bool>;

    /// Moves sent chunks on. True if none needs this rank's CPU any more.
    fn flush(&mut self) -> DeviceResult<bool>;

    /// Whether the next chunk can be taken.
    fn has_arrived(&mut self) -> DeviceResult<bool>;

    /// The chunk that has arrived, for work that is queued on `stream` from now until `release`.
    fn take(&mut self, stream: &Arc<dyn Stream>, len: usize) -> DeviceResult<Allocation>;

    fn release(&mut self, stream: &Arc<dyn Stream>) -> DeviceResult;

    /// Queues the copy of the next chunk into `target`, unless it has not arrived.
    fn try_receive(&mut self, stream: &Arc<dyn Stream>, target: Buffer<'_>) -> DeviceResult<bool> {
        if !self.has_arrived()? {
            return Ok(false);
        }
        let chunk = self.take(stream, target.len())?;
        stream.copy(target, chunk.buffer())?;
        self.release(stream).map(|()| true)
    }
}

/// A self-test's result: a device channel on both ranks, or on both a reason for staging.
pub(super) type SelfTest = Result<Box<dyn DeviceChannel>, String>;

/// Sends the pattern in `buffers` and receives `peer`'s in its place, unless the peer gives up. The
/// inner error is for wrong bytes.
pub(super) async fn swap_patterns(
    channel: &mut impl DeviceChannel,
    stream: &Arc<dyn Stream>,
    buffers: &TestBuffers,
    peer: usize,
    has_given_up: impl Fn() -> bool,
) -> DeviceResult<DeviceResult> {
    let device = buffers.device.buffer();
    until(|| channel.try_send(stream, device)).await?;
    let mut receive = || channel.flush().and_then(|_| channel.try_receive(stream, device));
    until(|| DeviceResult::Ok(has_given_up() || receive()?)).await?;
    buffers.read_back(&**stream)?;
    let back = Event::on(stream)?;
    until(|| DeviceResult::Ok(channel.flush()? && back.is_complete()?)).await?;
    Ok(buffers.check(peer, channel.route()))
}

enum Link {
    Testing(Task<DeviceResult<SelfTest>>),
    Tested(SelfTest),
}

pub(crate) struct DeviceChannels {
    cuda: Arc<CudaTeam>,
    links: BTreeMap<usize, Link>,
}

impl DeviceChannels {
    /// Allocates all that the channels and their self-tests need. It involves no peer.
    pub(crate) fn new(cuda: Arc<CudaTeam>, shm: Arc<ShmTeam>, stream: &Arc<dyn Stream>) -> Self {
        let (me, hosts) = (cuda.roster.rank, &cuda.monitor.control.hosts);
        let (pad, mut ring) = (Arc::new(SignalPad::new(shm, LaneKind::Collectives)), None);
        let buffers = |len| {
            let buffers = TestBuffers::new(&cuda, &**stream, len)?;
            buffers.fill(&**stream, me).map(|()| buffers)
        };
        let start_test = |peer| {
            let (team, on) = (cuda.clone(), stream.clone());
            let task: Task<_> = if let Some(local_rank) = hosts.local_peer(me, peer) {
                let ring = ring.get_or_insert_with(|| RingBuffer::open(&cuda, pad.clone(), &*on));
                let prepared = ring.clone().and_then(|r| buffers(r.slot_bytes).map(|b| (r, b)));
                Box::pin(handshake::connect(team, pad.clone(), prepared, local_rank, on))
            } else {
                let slots = direct::Slots::new(&cuda, stream);
                let prepared = slots.and_then(|slots| buffers(slots.bytes).map(|b| (slots, b)));
                Box::pin(direct::connect(team, peer, prepared, on))
            };
            (peer, Link::Testing(task))
        };
        let links = (0..cuda.roster.size()).filter(|&peer| peer != me).map(start_test).collect();
        Self { cuda, links }
    }

    /// Takes the self-tests a step on, and tells whether all have ended. The peers must be doing
    /// the same.
    pub(crate) fn test(&mut self) -> DeviceResult<bool> {
        for (&peer, link) in &mut self.links {
            if let Link::Testing(task) = link
                && let Poll::Ready(result) =
                    task.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                let result = result?;
                let found = result.as_ref().map(|channel| channel.route());
                self.cuda.record_self_test(peer, found.map_err(String::as_str));
                *link = Link::Tested(result);
            }
        }
        Ok(self.links.values().all(|link| matches!(link, Link::Tested(_))))
    }

    /// The device channel to `peer`, if its self-test has passed.
    pub(crate) fn to(&mut self, peer: usize) -> Option<&mut Box<dyn DeviceChannel>> {
        match self.links.get_mut(&peer)? {
            Link::Tested(Ok(channel)) => Some(channel),
            _ => None,
        }
    }

    /// Why some pair of this rank has no device channel.
    pub(crate) fn first_staging_reason(&self) -> Option<&str> {
        self.links.values().find_map(|link| match link {
            Link::Tested(Err(reason)) => Some(reason.as_str()),
            _ => None,
        })
    }
}
