//! One lane's pipes to its peers. Each is tested when a call first needs it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::{Done, Stream, Way, direct, ipc};
use crate::progress::Task;
use crate::shm::{Host, Topic};
use crate::team::Health;
use crate::{Buffer, DeviceRoute};

/// Carries chunks of device memory to one peer and from it, in order, through two slots each way.
///
/// Both ends know each chunk's size, which is not zero. No method waits.
pub(crate) trait Pipe: Send {
    fn way(&self) -> Way;

    /// The most bytes in a chunk, which is a multiple of every element's size.
    fn capacity(&self) -> usize;

    /// Queues the sending of a chunk, unless no slot is free.
    fn try_send(&mut self, stream: &Arc<dyn Stream>, chunk: Buffer) -> Done<bool>;

    /// Moves sent chunks on. True if none needs this rank's CPU any more.
    fn flush(&mut self) -> Done<bool>;

    /// Whether the next chunk can be taken.
    fn has_arrived(&mut self, stream: &Arc<dyn Stream>, len: usize) -> Done<bool>;

    /// The chunk that has arrived, for work that is queued on `stream` from now until `release`.
    fn take(&mut self, stream: &Arc<dyn Stream>, len: usize) -> Done<Buffer>;

    fn release(&mut self, stream: &Arc<dyn Stream>) -> Done;

    /// Queues the copy of the next chunk into `target`, unless it has not arrived.
    fn try_receive(&mut self, stream: &Arc<dyn Stream>, target: Buffer) -> Done<bool> {
        if !self.has_arrived(stream, target.len())? {
            return Ok(false);
        }
        let chunk = self.take(stream, target.len())?;
        stream.copy(target, chunk)?;
        self.release(stream).map(|()| true)
    }
}

/// How a self-test ends: with a pipe, or with the reason for staging. Both ranks get the same kind.
pub(super) type Verdict = Result<Box<dyn Pipe>, String>;

enum Link {
    Testing(Task<Done<Verdict>>),
    Tested(Verdict),
}

pub(crate) struct Pipes {
    health: Arc<Health>,
    host: Arc<Host>,
    topic: Topic,
    /// The first device that the lane was used with. Pipes serve no other.
    home: Option<String>,
    links: BTreeMap<usize, Link>,
    ring: Option<Done<Arc<ipc::Ring>>>,
}

impl Pipes {
    pub(crate) fn new(health: Arc<Health>, host: Arc<Host>, topic: Topic) -> Self {
        Self { health, host, topic, home: None, links: BTreeMap::new(), ring: None }
    }

    pub(crate) fn serves(&mut self, stream: &dyn Stream) -> bool {
        let device = stream.device();
        *self.home.get_or_insert_with(|| device.clone()) == device
    }

    /// Takes the self-test with `peer` a step on, and tells whether it has ended. The peer must
    /// be doing the same.
    pub(crate) fn test(&mut self, peer: usize, stream: &Arc<dyn Stream>) -> Done<bool> {
        if !self.links.contains_key(&peer) {
            let task = self.start_test(peer, stream.clone());
            self.links.insert(peer, Link::Testing(task));
        }
        let Some(Link::Testing(task)) = self.links.get_mut(&peer) else { return Ok(true) };
        let Poll::Ready(verdict) = task.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        else {
            return Ok(false);
        };
        let verdict = verdict?;
        let (way, reason) = match &verdict {
            Ok(pipe) => (pipe.way(), "the route passed its self-test"),
            Err(reason) => (Way::Staged, reason.as_str()),
        };
        log::info!("device route to {}: {way:?}, as {reason}", self.health.roster.label(peer));
        self.health.devices.note_peer(peer, way, reason, true);
        self.links.insert(peer, Link::Tested(verdict));
        Ok(true)
    }

    fn start_test(&mut self, peer: usize, stream: Arc<dyn Stream>) -> Task<Done<Verdict>> {
        let Self { health, host, topic, ring, .. } = self;
        let is_forced = health.devices.setting == DeviceRoute::Staged;
        let forced = || "UCC_RS_DEVICE_ROUTE is staged".to_owned();
        match health.contacts.hosts.place_beside(health.roster.rank, peer) {
            _ if peer == health.roster.rank => {
                Box::pin(async { Ok(Err("the peer is this rank".to_owned())) })
            }
            Some(place) => {
                let open = || ipc::Ring::open(health, host, *topic, &*stream);
                let ring =
                    if is_forced { Err(forced()) } else { ring.get_or_insert_with(open).clone() };
                let ledger = ipc::Ledger::new(host.clone(), *topic);
                Box::pin(ipc::connect(health.clone(), ledger, ring, place, stream))
            }
            None => {
                let consent = match health.devices.setting {
                    DeviceRoute::Direct => Ok(()),
                    DeviceRoute::Auto => Err(direct::NOT_ASKED_FOR.to_owned()),
                    DeviceRoute::Staged => Err(forced()),
                };
                Box::pin(direct::connect(health.clone(), *topic, peer, consent, stream))
            }
        }
    }

    /// The pipe to `peer`, if its self-test has passed.
    pub(crate) fn to(&mut self, peer: usize) -> Option<&mut Box<dyn Pipe>> {
        match self.links.get_mut(&peer)? {
            Link::Tested(Ok(pipe)) => Some(pipe),
            _ => None,
        }
    }

    /// Why some pair of this rank has no pipe.
    pub(super) fn first_refusal(&self) -> Option<&str> {
        self.links.values().find_map(|link| match link {
            Link::Tested(Err(reason)) => Some(reason.as_str()),
            _ => None,
        })
    }
}
