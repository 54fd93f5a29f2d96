//! The frames of point-to-point messages, as tagged messages to other hosts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Poll;

use super::operation::Operation;
use super::tag::TagKind;
use super::team::{NetworkDoorbell, UcxTeam};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::{FRAME_HEADER, FrameHeader};

/// The bytes that may be on their way to one peer. A frame counts as at least 1 KiB.
const WINDOW: usize = 768 << 10;

#[derive(Default)]
struct Outgoing {
    /// Each with its share of the window, oldest first.
    in_flight: VecDeque<(usize, Operation)>,
    bytes: usize,
    /// How many frames UCX is done with.
    delivered: u64,
}

pub(crate) struct Frames {
    pub(crate) ucx: Arc<UcxTeam>,
    pub(crate) doorbell: NetworkDoorbell,
    outgoing: BTreeMap<usize, Outgoing>,
    /// The senders from which a frame was lost. Their later frames are dropped.
    broken: BTreeSet<usize>,
}

impl Frames {
    pub(crate) fn new(ucx: Arc<UcxTeam>) -> Self {
        let doorbell = NetworkDoorbell::new(&ucx);
        Self { ucx, doorbell, outgoing: BTreeMap::new(), broken: BTreeSet::new() }
    }

    /// Sends a frame unless too much is in flight, and gives its number for [`Frames::delivered`].
    pub(crate) fn write(
        &mut self,
        peer: usize,
        header: FrameHeader,
        payload: Buffer<'_>,
    ) -> Option<u64> {
        let outgoing = self.outgoing.entry(peer).or_default();
        if outgoing.bytes >= WINDOW {
            return None;
        }
        let bounce = BounceBuffer::new(payload.len() + FRAME_HEADER);
        bounce.buffer().part(0, payload.len()).copy_from(payload);
        bounce.buffer().part(payload.len(), FRAME_HEADER).write(&header);
        self.ucx.traffic.count(payload.len());
        let share = payload.len().max(1 << 10);
        outgoing.in_flight.push_back((share, self.ucx.start_send(TagKind::Frame, peer, bounce)?));
        outgoing.bytes += share;
        Some(outgoing.delivered + outgoing.in_flight.len() as u64)
    }

    /// The number of the last frame to `peer` that arrives even if this process exits.
    pub(crate) fn delivered(&mut self, peer: usize) -> u64 {
        let Some(outgoing) = self.outgoing.get_mut(&peer) else { return 0 };
        while let Some((share, operation)) = outgoing.in_flight.front_mut()
            && self.ucx.network.with(|state| state.worker.test(operation))
                == Some(Poll::Ready(true))
        {
            outgoing.bytes -= *share;
            outgoing.delivered += 1;
            outgoing.in_flight.pop_front();
        }
        outgoing.delivered
    }

    /// Hands the next frame from any peer to `reader`, if there is one.
    pub(crate) fn read<T>(
        &mut self,
        reader: impl FnOnce(usize, FrameHeader, Buffer<'_>) -> T,
    ) -> Option<T> {
        let team_id = self.ucx.team_id();
        loop {
            let (peer, bounce) =
                self.ucx.network.with(|state| state.inbox.next_frame(team_id))??;
            let frame = bounce.buffer();
            match frame.len().checked_sub(FRAME_HEADER) {
                Some(len) if !self.broken.contains(&peer) => {
                    self.ucx.traffic.count(len);
                    let header = frame.part(len, FRAME_HEADER).read();
                    return Some(reader(peer, header, frame.part(0, len)));
                }
                _ => _ = self.broken.insert(peer),
            }
        }
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        let in_flight = std::mem::take(&mut self.outgoing).into_values().flat_map(|o| o.in_flight);
        self.ucx.abandon(Vec::from_iter(in_flight).into_iter().map(|(_, sent)| sent));
    }
}
