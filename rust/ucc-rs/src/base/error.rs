//! What a failed call reports.

use std::fmt::Display;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::{Deserialize, Serialize};

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong on this rank.
    Invalid,
    /// Ranks disagree about a call.
    Mismatch,
    /// A rank did not arrive in time.
    Timeout,
    /// A rank that the call depends on has died or left.
    PeerLost,
    /// The team was aborted or closed.
    Closed,
    /// The user interrupted the call.
    Interrupted,
    /// The operating system, the store or a library failed.
    System,
    /// Only for a PyTorch group that replaces Gloo: its ranks must take the real one.
    #[doc(hidden)]
    NeedsGloo,
}

/// Why a call failed. The message says what happened, where, and what to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// The error that a panic carries, or else a request to report the bug.
pub fn panic_error(payload: Box<dyn std::any::Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    let message = format!("internal error in ucc_rs: {text}. Please report it.");
    payload.downcast_ref().cloned().unwrap_or(Error::new(ErrorKind::System, message))
}

/// Whether the host has a device for RDMA, which needs the memory that it moves to be locked.
pub(crate) fn has_rdma_device() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// How many bytes this process may lock for an RDMA device, if it has one and is limited.
pub(crate) fn locked_memory_limit() -> Option<u64> {
    let is_exempt =
        capabilities(None).is_ok_and(|has| has.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt && has_rdma_device())
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// A failed system call, with the limit behind it where there is one.
    pub(crate) fn os(action: &str, errno: Errno) -> Self {
        let limit = |resource| match getrlimit(resource).current {
            Some(value) => value.to_string(),
            None => "unlimited".to_owned(),
        };
        let advice = match errno {
            Errno::MFILE | Errno::TOOMANYREFS => format!(
                " The process is out of file descriptors: raise `ulimit -n` (now {}).",
                limit(Resource::Nofile)
            ),
            Errno::NFILE => " The host is out of file descriptors: raise fs.file-max.".to_owned(),
            Errno::NOMEM | Errno::NOSPC | Errno::FAULT => format!(
                " The process is out of memory: raise `ulimit -v` (now {} bytes), the container's \
                 memory limit or vm.max_map_count.",
                limit(Resource::As)
            ),
            Errno::FBIG => format!(
                " Shared memory counts as a file: raise `ulimit -f` (now {} bytes).",
                limit(Resource::Fsize)
            ),
            _ => String::new(),
        };
        Self::new(ErrorKind::System, format!("cannot {action}: {errno}.{advice}"))
    }

    /// Adds the limits that are set, for a library that does not say which one it has hit.
    pub(crate) fn with_memory_limits(mut self) -> Self {
        for (resource, flag) in [(Resource::As, 'v'), (Resource::Fsize, 'f')] {
            if let Some(bytes) = getrlimit(resource).current {
                self.message +=
                    &format!(" It may need a higher `ulimit -{flag}` (now {bytes} bytes).");
            }
        }
        self.with_locked_memory_limit()
    }

    pub(crate) fn with_locked_memory_limit(mut self) -> Self {
        if let Some(bytes) = locked_memory_limit() {
            self.message += &format!(
                " RDMA locks memory: raise `ulimit -l` (now {bytes} bytes) to unlimited, or give \
                 the container the capability IPC_LOCK."
            );
        }
        self
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same error, with the call or the rank that it concerns in front.
    pub(crate) fn at(&self, prefix: impl Display) -> Self {
        Self::new(self.kind, format!("{prefix}: {}", self.message))
    }
}
