//! The signal mask of the engine's threads.

/// Leaves signals to the application's threads.
pub(crate) fn block_signals() {
    // SAFETY: the set is initialised by `sigfillset` before any other use.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigfillset(&mut set);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut set, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}
