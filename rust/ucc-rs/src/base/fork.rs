//! Keeps a forked child, such as a DataLoader worker, out of its parent's teams.
//!
//! A child that held the parent's sockets open would hide the parent's death from its peers.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// How many forks lie between the first process and this one.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// One bit for each descriptor that a child closes. A fork handler can take no lock.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Tells the process that made something from the children that inherit it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ForkGuard(u64);

impl ForkGuard {
    pub(crate) fn current() -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler uses only atomics and `close`, which are safe after a fork.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Relaxed))
    }

    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (index, word) in PRIVATE[..WORDS_IN_USE.load(Relaxed)].iter().enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: a `PrivateFd` owns the descriptor, and leaves it alone in a child.
            unsafe { libc::close(index as i32 * 64 + bit) };
        }
    }
}

/// A descriptor that is closed in forked children.
pub(crate) struct PrivateFd {
    fd: Option<OwnedFd>,
    fork_guard: ForkGuard,
}

impl PrivateFd {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        let fork_guard = ForkGuard::current();
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = PRIVATE.get(number / 64) {
            WORDS_IN_USE.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self { fd: Some(fd), fork_guard }
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("taken only when dropped").as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let number = self.as_fd().as_raw_fd() as usize;
        if !self.fork_guard.is_current() {
            _ = self.fd.take().map(OwnedFd::into_raw_fd);
        } else if let Some(word) = PRIVATE.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), Relaxed);
        }
    }
}
