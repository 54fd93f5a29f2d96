//! One posted send or receive.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use super::bulk::Bulk;
use super::device::DeviceTransfer;
use crate::base::error::{Error, ErrorKind};
use crate::call::owner::{NoOwner, Outcome, Owner};
use crate::fault::roster::{CallName, Roster};
use crate::fault::verdict::{Awaited, Wait};
use crate::memory::buffer::Buffer;
use crate::progress::lane::{Needs, Pending};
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

/// Stands in for the caller of a send that has returned, and fails the team if the send fails.
struct PooledSend(Arc<TeamState>);

impl PooledSend {
    fn new(state: Arc<TeamState>) -> Self {
        state.cuda.pooled_sends.fetch_add(1, Relaxed);
        Self(state)
    }
}

impl Owner for PooledSend {
    fn end(self: Box<Self>, outcome: &Outcome) {
        if let Err(cause) = outcome {
            let cause = cause.at("a send had returned, and is not delivered");
            self.0.cuda.set_async_error(cause.clone());
            self.0.monitor.fail(cause);
        }
        self.0.cuda.pooled_sends.fetch_sub(1, Relaxed);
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
    follows_gloo: bool,
    owner: Box<dyn Owner>,
    staging: Option<Receiver<Staged>>,
    completion: Arc<Completion>,
    /// Whether the caller's call has ended, and the data waits in the pool.
    is_pooled: bool,
    /// Whether the receiver may read the data where it lies.
    pub(super) is_exported: bool,
    /// Set if the memory at either end is on a device.
    pub(crate) device: Option<Box<DeviceTransfer>>,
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
        // SAFETY: the caller vouches for the memory, and only consuming the transfer ends it.
        let (data, since) = (UserBuffer(unsafe { data.detach() }), completion.posted);
        let (awaited, moved, staging) = (Awaited::Peer(call.peer()), 0, None);
        let (bulk, device) = (None, None);
        Self {
            call,
            bulk,
            data,
            moved,
            awaited,
            timeout,
            since,
            follows_gloo: owner.follows_gloo(),
            owner,
            staging,
            completion,
            is_pooled: false,
            is_exported: false,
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

    /// If this is a send from a device that no longer needs its tensor, it goes on without its
    /// caller. The result then ends the caller's call, and needs the driver.
    pub(crate) fn release_caller(
        &mut self,
        state: &Arc<TeamState>,
    ) -> Option<impl FnOnce() + use<>> {
        let len = self.data.buffer().len();
        let has_read =
            matches!(self.device.as_deref(), Some(DeviceTransfer::Send(s)) if s.has_read(len));
        if !has_read || std::mem::replace(&mut self.is_pooled, true) {
            return None;
        }
        let owner = std::mem::replace(&mut self.owner, Box::new(PooledSend::new(state.clone())));
        let (completion, call, state) =
            (std::mem::take(&mut self.completion), self.call, state.clone());
        Some(move || finish(owner, &completion, call, &state, None, state.cuda.job_error.get()))
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.completion.is_awaited()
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

    /// Narrows a receive to a message of `len` bytes, if that is shorter and allowed.
    pub(super) fn fit(&mut self, len: usize) {
        if self.follows_gloo {
            self.data.0 = self.data.0.window(0, len);
        }
    }

    pub(super) fn start_timeout(&self) {
        self.completion.start_timeout();
    }

    /// `None` until the timeout has started.
    fn timed_since(&self) -> Option<Instant> {
        let began = if self.follows_gloo { self.completion.timeout_began()? } else { self.since };
        Some(began.max(self.since))
    }

    /// Its time does not run while the staging thread works on it.
    pub(super) fn wait(&self) -> Wait<'static> {
        match self.timed_since().filter(|_| !self.is_staging()) {
            Some(since) => Wait { on: self.awaited, since, timeout: self.timeout },
            None => Wait { on: self.awaited, since: self.since, timeout: Duration::MAX },
        }
    }

    /// Whether it is a receive from any rank that, as on Gloo, goes on when some of them are lost.
    pub(super) fn outlasts_losses(&self) -> bool {
        self.follows_gloo && matches!(self.awaited, Awaited::Peer(None))
    }

    /// It does not time out before this.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timed_since().unwrap_or_else(Instant::now).checked_add(self.timeout)
    }

    pub(super) fn waited_since(&self) -> Option<Instant> {
        self.completion.waited_since()
    }

    pub(super) fn pending(&self, roster: &Roster) -> Pending {
        let (note, needs) = match self.is_staging() {
            true => (Pending::STAGING, Needs::ThisRank),
            false => ("", self.call.peer().map_or(Needs::AnyPeer, Needs::Peer)),
        };
        Pending {
            name: roster.call_name(self.call),
            note: note.to_owned(),
            needs,
            posted: self.completion.posted,
            blocked_since: (!self.is_staging()).then_some(self.since),
            waited_since: self.waited_since(),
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
        drop(self.bulk);
        let Self { owner, completion, call, .. } = self;
        if self.device.is_some() && !self.is_pooled {
            let shared = state.clone();
            state.device_jobs.submit_to_caller(move || {
                finish(owner, &completion, call, &shared, sender, shared.cuda.job_error.get());
            });
        } else if owner.has_long_work() {
            let shared = state.clone();
            state.offload.submit(move || finish(owner, &completion, call, &shared, sender, None));
        } else {
            finish(owner, &completion, call, state, sender, None);
        }
    }

    pub(super) fn fail(mut self, state: &TeamState, cause: &Error) {
        if let (Some(bulk), Some(ucx)) = (self.bulk.take(), &state.monitor.control.ucx) {
            drop(bulk);
            ucx.retain(&mut *self.owner);
        }
        let outcome = Err(cause.at(state.roster.call_on_group(self.call)));
        let is_in_jobs = self.device.take().is_some() && !self.is_pooled;
        let Self { owner, staging, completion, .. } = self;
        if is_in_jobs {
            // Earlier jobs may still use the tensor.
            return state.device_jobs.submit(move || completion.end(owner, outcome));
        }
        let Some(staging) = staging else { return completion.end(owner, outcome) };
        // The call cannot end while another thread reads its tensor.
        state.offload.submit(move || {
            completion.end(staging.recv().map_or(owner, |(owner, _)| owner), outcome);
        });
    }
}

/// Ends a call whose data has all moved, unless a job for it may have ended with `job_error`.
fn finish(
    mut owner: Box<dyn Owner>,
    completion: &Completion,
    call: CallName,
    state: &TeamState,
    sender: Option<usize>,
    job_error: Option<&Error>,
) {
    let finished = match job_error {
        Some(error) => Err(error.clone()),
        None => owner.finish().map_err(|reason| Error::new(ErrorKind::System, reason)),
    };
    if let Some(since) = completion.waited_since() {
        state.stats.message_wait.fetch_add(since.elapsed().as_nanos() as u64, Relaxed);
    }
    let at_call = |error: Error| error.at(state.roster.call_on_group(call));
    completion.end(owner, finished.map(|()| sender).map_err(at_call));
}
