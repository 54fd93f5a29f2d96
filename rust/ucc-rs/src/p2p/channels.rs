//! The ordered channel of frames to each rank: a ring on this host, or UCX to another.

use std::sync::Arc;

use super::frame::Frame;
use crate::base::error::Result;
use crate::base::host_map::HostMap;
use crate::memory::buffer::Buffer;
use crate::transport::LaneKind;
use crate::transport::shm::ring_buffer::{self, Next, RingBuffers};
use crate::transport::shm::team::ShmTeam;
use crate::transport::ucx::frames::Frames;
use crate::transport::ucx::team::UcxTeam;

/// A large message travels in fragments, so that both ranks copy at the same time. A fragment on
/// the network is larger than one on this host, since each costs system calls.
const REMOTE_FRAGMENT: usize = 128 << 10;

/// One poll stops reading a channel after this many bytes, and counts a frame as at least 1 KiB.
const READ_BUDGET: usize = 64 << 10;

/// The same for a ring, whose bytes cost less.
const RING_BUDGET: usize = 256 << 10;

/// Counts the frames written to a peer. Those in a ring are delivered at once, and all have 0.
pub(super) type FrameNumber = u64;

pub(super) struct Channels {
    rank: usize,
    hosts: Arc<HostMap>,
    pub(super) rings: RingBuffers,
    remote: Option<Frames>,
}

impl Channels {
    pub(super) fn new(
        rank: usize,
        hosts: Arc<HostMap>,
        shm: Arc<ShmTeam>,
        ucx: Option<Arc<UcxTeam>>,
    ) -> Self {
        let remote = ucx.filter(|_| hosts.count() > 1).map(Frames::new);
        Self { rank, hosts, rings: RingBuffers::new(shm), remote }
    }

    /// The number that the rings know `peer` by, if it is on this host.
    pub(super) fn local_rank(&self, peer: usize) -> Option<usize> {
        self.hosts.local_peer(self.rank, peer)
    }

    pub(super) fn fragment(&self, peer: usize) -> usize {
        let host = self.rings.shm().layout.host;
        let local = if host.is_oversubscribed { usize::MAX } else { host.chunk() / 2 };
        let local = local.min(ring_buffer::LONGEST);
        if self.local_rank(peer).is_some() { local } else { REMOTE_FRAGMENT }
    }

    pub(super) fn set_doorbell(&mut self, wanted: bool) {
        self.rings.shm().set_doorbell(LaneKind::Messages, wanted);
        self.remote.iter_mut().for_each(|remote| remote.doorbell.set(wanted));
    }

    /// Wakes a rank of this host whether or not it has asked for that.
    pub(super) fn notify(&self, peer: usize) {
        self.local_rank(peer).inspect(|&local| self.rings.notify(local));
    }

    /// Whether what this rank has just read of `peer`'s shared tensors may have changed meanwhile.
    pub(super) fn is_export_revoked(&self, peer: usize) -> bool {
        self.local_rank(peer).is_some_and(|local| self.rings.shm().is_export_revoked(local))
    }

    pub(super) fn drive_network(&self) {
        self.remote.iter().for_each(|remote| remote.ucx.network.drive());
    }

    /// Writes a frame, unless the channel is full.
    pub(super) fn write(
        &mut self,
        peer: usize,
        frame: Frame,
        payload: Buffer<'_>,
        next: Next,
    ) -> Result<Option<FrameNumber>> {
        Ok(match self.local_rank(peer) {
            Some(local) => self.rings.write(local, frame.to_bytes(), payload, next)?.then_some(0),
            None => self.remote.as_mut().and_then(|ucx| ucx.write(peer, frame.to_bytes(), payload)),
        })
    }

    /// The last frame to `peer` that arrives even if this process exits.
    pub(super) fn delivered(&mut self, peer: usize) -> FrameNumber {
        self.remote.as_mut().map_or(0, |remote| remote.delivered(peer))
    }

    /// Hands some of the frames that have come to `handle`, and tells whether there were any.
    /// The error is the sender of a frame that made no sense.
    pub(super) fn read(
        &mut self,
        mut handle: impl FnMut(usize, Frame, Buffer<'_>) -> Option<()>,
    ) -> Result<bool, usize> {
        let (size, mut has_read) = (self.hosts.everyone.len(), false);
        let mut take = |peer: usize, header, payload: Buffer| {
            has_read = true;
            let frame = Frame::from_bytes(header).filter(|_| peer < size);
            frame.and_then(|frame| handle(peer, frame, payload)).ok_or(peer.min(size - 1))?;
            Ok::<_, usize>(payload.len().max(1 << 10))
        };
        for (local, &peer) in self.hosts.local_ranks(self.rank).iter().enumerate() {
            let mut spent = 0;
            while spent < RING_BUDGET
                && let Some(bytes) =
                    self.rings.read(local, |header, payload| take(peer, header, payload))
            {
                spent += bytes?;
            }
        }
        let mut spent = 0;
        while spent < READ_BUDGET
            && let Some(bytes) = self.remote.as_mut().and_then(|remote| remote.read(&mut take))
        {
            spent += bytes?;
        }
        Ok(has_read)
    }
}
