//! One posted send or receive.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use super::device::DeviceTransfer;
use crate::base::error::{Error, ErrorKind};
use crate::call::owner::{NoOwner, Owner};
use crate::memory::buffer::Buffer;
use crate::progress::lane::PendingCall;
use crate::progress::request::Completion;
use crate::team::health::Health;
use crate::team::roster::Call;

/// The owner of a send, back from the staging thread, and how its copy went.
type Staged = (Box<dyn Owner>, Result<(), String>);

/// The caller's memory. It is borrowed from the [`Transfer`], whose end consumes that.
pub(super) struct UserBuffer(Buffer<'static>);

impl UserBuffer {
    pub(super) fn buffer(&self) -> Buffer<'_> {
        self.0
    }
}

pub(crate) struct Transfer {
    pub(super) call: Call,
    pub(super) data: UserBuffer,
    /// How many bytes have been written or read.
    pub(super) moved: usize,
    pub(super) timeout: Duration,
    /// When it was posted, or last moved.
    pub(super) since: Instant,
    owner: Box<dyn Owner>,
    staging: Option<Receiver<Staged>>,
    completion: Arc<Completion>,
    /// Set if the memory at either end is on a device.
    pub(super) device: Option<Box<DeviceTransfer>>,
}

impl Transfer {
    /// # Safety
    ///
    /// `data` must live until `owner` is told of the end.
    pub(crate) unsafe fn new(
        call: Call,
        data: Buffer<'_>,
        timeout: Duration,
        owner: Box<dyn Owner>,
        completion: Arc<Completion>,
    ) -> Self {
        let device = owner.stream().filter(|_| !data.is_empty()).map(DeviceTransfer::on);
        // SAFETY: the caller vouches for the memory, and only consuming the transfer ends it.
        let (data, since) = (UserBuffer(unsafe { data.detach() }), Instant::now());
        Self { call, data, moved: 0, timeout, since, owner, staging: None, completion, device }
    }

    /// Has the staging thread fill a send's buffer, if its owner has left that to do.
    pub(super) fn start_staging(&mut self, health: &Health) {
        if matches!(self.call, Call::Send { .. }) && self.owner.has_long_work() {
            let mut owner = std::mem::replace(&mut self.owner, Box::new(NoOwner));
            let (sender, staging) = channel();
            self.staging = Some(staging);
            health.offload(move || {
                let result = owner.start();
                _ = sender.send((owner, result));
            });
        }
    }

    /// See [`Owner::start`].
    pub(super) fn start(&mut self) -> Result<(), String> {
        self.owner.start()
    }

    pub(super) fn is_staging(&self) -> bool {
        self.staging.is_some()
    }

    /// Takes the owner back, if the staging thread is done with it.
    pub(super) fn poll_staging(&mut self) -> Result<(), String> {
        let Some(Ok((owner, result))) = self.staging.as_ref().map(Receiver::try_recv) else {
            return Ok(());
        };
        (self.owner, self.staging, self.since) = (owner, None, Instant::now());
        result
    }

    /// The other rank, unless this receives from any.
    pub(super) fn peer(&self) -> Option<usize> {
        match self.call {
            Call::Send { peer, .. } => Some(peer),
            Call::Recv { peer, .. } => peer,
            Call::Collective { .. } => None,
        }
    }

    pub(super) fn tag(&self) -> u32 {
        match self.call {
            Call::Send { tag, .. } | Call::Recv { tag, .. } => tag,
            Call::Collective { .. } => 0,
        }
    }

    pub(super) fn sequence(&self) -> u64 {
        match self.call {
            Call::Send { sequence, .. }
            | Call::Recv { sequence, .. }
            | Call::Collective { sequence, .. } => sequence,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.since.checked_add(self.timeout)
    }

    pub(super) fn pending(&self, health: &Health) -> PendingCall {
        let roster = &health.roster;
        if self.is_staging() {
            return PendingCall {
                call: roster.place(self.call) + PendingCall::STAGING,
                peer: None,
            };
        }
        PendingCall {
            call: roster.place(self.call),
            peer: self.peer().map(|peer| roster.global(peer)),
        }
    }

    /// Counts `bytes` more as moved, and tells whether that was all.
    pub(super) fn advance(&mut self, bytes: usize) -> bool {
        self.moved += bytes;
        self.since = Instant::now();
        self.moved == self.data.buffer().len()
    }

    pub(super) fn succeed(self, health: &Arc<Health>, sender: Option<usize>) {
        if self.owner.has_long_work() {
            let shared = health.clone();
            health.offload(move || self.finish(&shared, sender));
        } else {
            self.finish(health, sender);
        }
    }

    fn finish(mut self, health: &Health, sender: Option<usize>) {
        match self.owner.finish() {
            Ok(()) => self.completion.end(self.owner, Ok(sender)),
            Err(reason) => self.fail(health, &Error::new(ErrorKind::System, reason)),
        }
    }

    pub(super) fn fail(self, health: &Health, cause: &Error) {
        let outcome = Err(cause.at(health.roster.place(self.call)));
        let Self { owner, staging, completion, .. } = self;
        let Some(staging) = staging else { return completion.end(owner, outcome) };
        // The call cannot end while another thread reads its tensor.
        health.offload(move || {
            completion.end(staging.recv().map_or(owner, |(owner, _)| owner), outcome);
        });
    }
}
