//! One posted send or receive.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ferry::Leg;
use crate::context::Pending;
use crate::progress::Completion;
use crate::team::{Call, Health};
use crate::{Buffer, Error, ErrorKind, Owner};

pub(crate) struct Transfer {
    pub(super) call: Call,
    pub(super) data: Buffer,
    /// How many bytes have been written or read.
    pub(super) moved: usize,
    pub(super) timeout: Duration,
    /// When it was posted, or last moved.
    pub(super) since: Instant,
    pub(super) owner: Box<dyn Owner>,
    completion: Arc<Completion>,
    /// Set if the memory at either end is on a device.
    pub(super) leg: Option<Box<Leg>>,
}

impl Transfer {
    pub(crate) fn new(
        call: Call,
        data: Buffer,
        timeout: Duration,
        owner: Box<dyn Owner>,
        completion: Arc<Completion>,
    ) -> Self {
        let leg = owner.stream().filter(|_| !data.is_empty()).map(Leg::on);
        Self { call, data, moved: 0, timeout, since: Instant::now(), owner, completion, leg }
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

    pub(super) fn pending(&self, health: &Health) -> Pending {
        let roster = &health.roster;
        Pending { call: roster.place(self.call), peer: self.peer().map(|peer| roster.global(peer)) }
    }

    /// Counts `bytes` more as moved, and tells whether that was all.
    pub(super) fn advance(&mut self, bytes: usize) -> bool {
        self.moved += bytes;
        self.since = Instant::now();
        self.moved == self.data.len()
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
        self.completion.end(self.owner, Err(cause.at(health.roster.place(self.call))));
    }
}
