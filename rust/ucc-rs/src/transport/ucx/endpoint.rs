//! The connection to one process, and why it has failed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use ucc_sys::ucp::*;

use super::config::status_text;
use crate::base::error::locked_memory_limit;
use crate::base::id::ProcessId;
use crate::progress::reactor::Reactor;

/// With fewer free descriptors than this, UCX has probably failed to get one.
const FEW_DESCRIPTORS: usize = 4;

/// A limit of this process that explains the loss of an endpoint, better than its peer does.
#[derive(Clone, Copy)]
pub(crate) enum Shortage {
    Descriptors(rustix::io::Errno),
    LockedMemory,
}

/// What a worker's endpoints have in common.
pub(super) struct Shared {
    pub(super) ucp: &'static Ucp,
    pub(super) reactor: Weak<Reactor>,
    /// Whether some endpoint has been lost since the worker last looked.
    pub(super) has_loss: AtomicBool,
}

/// All teams share it while it works. Once it is lost, the teams that have used it keep it, and
/// others get a new one.
pub(crate) struct Endpoint {
    shared: Arc<Shared>,
    pub(super) id: ProcessId,
    /// How many endpoints to that process came before this one.
    pub(super) generation: u32,
    pub(super) is_tcp: OnceLock<bool>,
    lost: OnceLock<(String, Option<Shortage>)>,
}

impl Endpoint {
    pub(super) fn new(shared: Arc<Shared>, id: ProcessId, generation: u32) -> Self {
        Self { shared, id, generation, is_tcp: OnceLock::new(), lost: OnceLock::new() }
    }

    /// Whether TCP carries all of its messages, whatever other transports the host has.
    pub(crate) fn is_tcp(&self) -> bool {
        self.is_tcp.get() == Some(&true)
    }

    /// The reason, if the connection has failed.
    pub(crate) fn lost(&self) -> Option<&String> {
        self.lost.get().map(|(reason, _)| reason)
    }

    pub(crate) fn shortage(&self) -> Option<Shortage> {
        self.lost.get()?.1
    }

    /// UCX has reported an error.
    pub(super) fn lose(&self, status: ucs_status_t) {
        if self.lost().is_some() {
            return;
        }
        let mut reason = status_text(self.shared.ucp, status);
        let is_rdma = self.is_tcp.get() == Some(&false);
        let reactor = self.shared.reactor.upgrade().filter(|_| !is_rdma);
        let errno = reactor.and_then(|reactor| reactor.require_descriptors(FEW_DESCRIPTORS).err());
        let mut shortage = errno.map(Shortage::Descriptors);
        // This is how UCX reports memory that it could not register, on either side.
        if !self.is_tcp() && matches!(status, UCS_ERR_IO_ERROR | UCS_ERR_NO_MEMORY) {
            if locked_memory_limit().is_some() {
                shortage.get_or_insert(Shortage::LockedMemory);
            } else if is_rdma {
                reason += ", as when that rank's `ulimit -l` is too low";
            }
        }
        self.record(reason, shortage);
    }

    /// The other side is known to be gone, although UCX has not noticed.
    pub(super) fn lose_because(&self, reason: &str) {
        self.record(reason.to_owned(), None);
    }

    fn record(&self, reason: String, shortage: Option<Shortage>) {
        if self.lost.set((reason, shortage)).is_ok() {
            self.shared.has_loss.store(true, Relaxed);
        }
    }
}
