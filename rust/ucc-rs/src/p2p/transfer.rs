//! One posted send or receive.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use super::bulk::Bulk;
use super::device::DeviceTransfer;
use crate::base::error::{Error, ErrorKind};
use crate::call::owner::{NoOwner, Owner};
use crate::fault::roster::{CallName, Roster};
use crate::fault::verdict::{Awaited, Wait};
use crate::memory::buffer::Buffer;
use crate::progress::lane::PendingCall;
use crate::progress::request::Completion;
use crate::transport::team::TeamState;
use crate::transport::ucx::team::UcxTeam;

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
    pub(super) call: CallName,
    /// It borrows the data, and so is dropped before the owner.
    pub(super) bulk: Option<Box<Bulk<'static>>>,
    pub(super) data: UserBuffer,
    /// How many bytes have been written or read.
    pub(super) moved: usize,
    pub(super) awaited: Awaited<'static>,
    timeout: Duration,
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
        call: CallName,
        data: Buffer<'_>,
        timeout: Duration,
        owner: Box<dyn Owner>,
        completion: Arc<Completion>,
    ) -> Self {
        let device = owner.stream().filter(|_| !data.is_empty()).map(DeviceTransfer::on);
        // SAFETY: the caller vouches for the memory, and only consuming the transfer ends it.
        let (data, since) = (UserBuffer(unsafe { data.detach() }), Instant::now());
        let (awaited, moved, staging) = (Awaited::Peer(call.peer()), 0, None);
        let bulk = None;
        Self {
            call,
            bulk,
            data,
            moved,
            awaited,
            timeout,
            since,
            owner,
            staging,
            completion,
            device,
        }
    }

    /// Has the staging thread fill a send's buffer, if its owner has left that to do.
    pub(super) fn start_staging(&mut self, state: &TeamState) {
        if matches!(self.call, CallName::Send { .. }) && self.owner.has_long_work() {
            let mut owner = std::mem::replace(&mut self.owner, Box::new(NoOwner(None)));
            let (sender, staging) = channel();
            self.staging = Some(staging);
            state.offload.submit(move || {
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

    /// Its time does not run while the staging thread works on it.
    pub(super) fn wait(&self) -> Wait<'static> {
        let timeout = if self.is_staging() { Duration::MAX } else { self.timeout };
        Wait { on: self.awaited, since: self.since, timeout }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.since.checked_add(self.timeout)
    }

    pub(super) fn pending(&self, roster: &Roster) -> PendingCall {
        let call = roster.call_on_group(self.call);
        match self.is_staging() {
            true => PendingCall { call: call + PendingCall::STAGING, peer: None },
            false => PendingCall { call, peer: self.call.peer().map(|peer| roster.global(peer)) },
        }
    }

    /// Has the data bypass the frames.
    pub(super) fn start_bulk(&mut self, ucx: &Arc<UcxTeam>, peer: usize, has_head: bool) {
        let end =
            if matches!(self.call, CallName::Send { .. }) { Bulk::send } else { Bulk::receive };
        self.bulk = Some(Box::new(end(ucx, peer, self.data.0, has_head)));
    }

    /// See [`Bulk::advance`].
    pub(super) fn advance_bulk(&mut self, is_accepted: bool) -> bool {
        let has_moved = self.bulk.as_mut().is_some_and(|bulk| bulk.advance(is_accepted));
        if has_moved {
            self.since = Instant::now();
        }
        has_moved
    }

    /// Whether its bulk has just ended. That is dropped then.
    pub(super) fn end_bulk(&mut self) -> bool {
        self.bulk.take_if(|bulk| bulk.is_done()).is_some()
    }

    /// Counts `bytes` more as moved, and tells whether that was all.
    pub(super) fn advance(&mut self, bytes: usize) -> bool {
        self.moved += bytes;
        self.since = Instant::now();
        self.moved == self.data.buffer().len()
    }

    pub(super) fn succeed(self, state: &Arc<TeamState>, sender: Option<usize>) {
        if self.owner.has_long_work() {
            let shared = state.clone();
            state.offload.submit(move || self.finish(&shared, sender));
        } else {
            self.finish(state, sender);
        }
    }

    fn finish(mut self, state: &TeamState, sender: Option<usize>) {
        match self.owner.finish() {
            Ok(()) => self.completion.end(self.owner, Ok(sender)),
            Err(reason) => self.fail(state, &Error::new(ErrorKind::System, reason)),
        }
    }

    pub(super) fn fail(mut self, state: &TeamState, cause: &Error) {
        if let (Some(bulk), Some(ucx)) = (self.bulk.take(), &state.monitor.control.ucx) {
            drop(bulk);
            ucx.retain(&mut *self.owner);
        }
        let outcome = Err(cause.at(state.roster.call_on_group(self.call)));
        let Self { owner, staging, completion, .. } = self;
        let Some(staging) = staging else { return completion.end(owner, outcome) };
        // The call cannot end while another thread reads its tensor.
        state.offload.submit(move || {
            completion.end(staging.recv().map_or(owner, |(owner, _)| owner), outcome);
        });
    }
}
