//! One lane's device channels to its peers. Each is tested when a call first needs it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::direct;
use super::ipc::signal_pad::SignalPad;
use super::ipc::{self, handshake};
use super::report::{DeviceRoute, FORCED, NOT_ASKED_FOR};
use crate::base::settings::DeviceRouteSetting;
use crate::memory::buffer::Buffer;
use crate::memory::stream::{Allocation, DeviceResult, Stream};
use crate::progress::task::Task;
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
    fn has_arrived(&mut self, stream: &Arc<dyn Stream>, len: usize) -> DeviceResult<bool>;

    /// The chunk that has arrived, for work that is queued on `stream` from now until `release`.
    fn take(&mut self, stream: &Arc<dyn Stream>, len: usize) -> DeviceResult<Allocation>;

    fn release(&mut self, stream: &Arc<dyn Stream>) -> DeviceResult;

    /// Queues the copy of the next chunk into `target`, unless it has not arrived.
    fn try_receive(&mut self, stream: &Arc<dyn Stream>, target: Buffer<'_>) -> DeviceResult<bool> {
        if !self.has_arrived(stream, target.len())? {
            return Ok(false);
        }
        let chunk = self.take(stream, target.len())?;
        stream.copy(target, chunk.buffer())?;
        self.release(stream).map(|()| true)
    }
}

/// A self-test's result: a device channel on both ranks, or on both a reason for staging.
pub(super) type SelfTest = Result<Box<dyn DeviceChannel>, String>;

enum Link {
    Testing(Task<DeviceResult<SelfTest>>),
    Tested(SelfTest),
}

pub(crate) struct DeviceChannels {
    cuda: Arc<CudaTeam>,
    shm: Arc<ShmTeam>,
    lane: LaneKind,
    /// The first device that the lane was used with. Device channels serve no other.
    home: Option<String>,
    links: BTreeMap<usize, Link>,
    ring: Option<DeviceResult<Arc<ipc::RingBuffer>>>,
}

impl DeviceChannels {
    pub(crate) fn new(cuda: Arc<CudaTeam>, shm: Arc<ShmTeam>, lane: LaneKind) -> Self {
        Self { cuda, shm, lane, home: None, links: BTreeMap::new(), ring: None }
    }

    pub(crate) fn serves(&mut self, stream: &dyn Stream) -> bool {
        let device = stream.device();
        *self.home.get_or_insert_with(|| device.clone()) == device
    }

    /// Takes the self-test with `peer` a step on, and tells whether it has ended. The peer must
    /// be doing the same.
    pub(crate) fn test(&mut self, peer: usize, stream: &Arc<dyn Stream>) -> DeviceResult<bool> {
        if !self.links.contains_key(&peer) {
            let task = self.start_test(peer, stream.clone());
            self.links.insert(peer, Link::Testing(task));
        }
        let Some(Link::Testing(task)) = self.links.get_mut(&peer) else { return Ok(true) };
        let Poll::Ready(result) = task.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        else {
            return Ok(false);
        };
        let result = result?;
        let (route, reason) = match &result {
            Ok(channel) => (channel.route(), "the route passed its self-test"),
            Err(reason) => (DeviceRoute::Staged, reason.as_str()),
        };
        log::info!("device route to {}: {route:?}, as {reason}", self.cuda.roster.label(peer));
        self.cuda.record_peer(peer, route, reason, true);
        self.links.insert(peer, Link::Tested(result));
        Ok(true)
    }

    fn start_test(&mut self, peer: usize, stream: Arc<dyn Stream>) -> Task<DeviceResult<SelfTest>> {
        let Self { cuda, shm, lane, ring, .. } = self;
        let is_forced = cuda.setting == DeviceRouteSetting::Staged;
        match cuda.monitor.control.hosts.local_peer(cuda.roster.rank, peer) {
            _ if peer == cuda.roster.rank => {
                Box::pin(async { Ok(Err("the peer is this rank".to_owned())) })
            }
            Some(local_rank) => {
                let open = || ipc::RingBuffer::open(cuda, shm, *lane, &*stream);
                let ring = if is_forced {
                    Err(FORCED.to_owned())
                } else {
                    ring.get_or_insert_with(open).clone()
                };
                let pad = SignalPad::new(shm.clone(), *lane);
                Box::pin(handshake::connect(cuda.clone(), pad, ring, local_rank, stream))
            }
            None => {
                let enabled = match cuda.setting {
                    DeviceRouteSetting::Direct => Ok(()),
                    DeviceRouteSetting::Auto => Err(NOT_ASKED_FOR.to_owned()),
                    DeviceRouteSetting::Staged => Err(FORCED.to_owned()),
                };
                Box::pin(direct::connect(cuda.clone(), *lane, peer, enabled, stream))
            }
        }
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
