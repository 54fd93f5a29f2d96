//! Restores the signal handlers that libucs replaces as it loads.
//!
//! UCX can also be told through the environment to install none, but changing the environment
//! can crash any other thread that is reading it.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use crate::shared_object::SharedObject;

/// Each signal that libucs handles by default, with the variables by which a user asks for that.
const UCS_SIGNALS: [(c_int, &[&str]); 5] = [
    (libc::SIGHUP, &["UCX_DEBUG_SIGNO"]),
    (libc::SIGILL, ERROR_VARIABLES),
    (libc::SIGSEGV, ERROR_VARIABLES),
    (libc::SIGBUS, ERROR_VARIABLES),
    (libc::SIGFPE, ERROR_VARIABLES),
];
const ERROR_VARIABLES: &[&str] = &["UCX_ERROR_SIGNALS", "UCX_HANDLE_ERRORS"];

/// The handlers, and this thread's signal stack, before a load.
pub(crate) struct Handlers {
    handlers: [libc::sighandler_t; UCS_SIGNALS.len()],
    stack: libc::stack_t,
}

impl Handlers {
    pub(crate) fn save() -> Self {
        let mut stack = libc::stack_t { ss_sp: null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: with no new stack this only writes to `stack`.
        unsafe { libc::sigaltstack(null(), &mut stack) };
        Self { handlers: UCS_SIGNALS.map(|(signal, _)| handler(signal)), stack }
    }

    /// Goes through libucs, which would otherwise reinstate stale handlers at exit.
    pub(crate) fn restore(self, ucs: &SharedObject) {
        type Disable = unsafe extern "C" fn(c_int);
        // SAFETY: that is its signature in `ucs/debug/debug.h`.
        let Ok(disable) = (unsafe { ucs.function::<Disable>("ucs_debug_disable_signal") }) else {
            return;
        };
        for ((signal, variables), before) in UCS_SIGNALS.into_iter().zip(self.handlers) {
            if handler(signal) != before && !is_any_set(variables) {
                // SAFETY: `ucs` is loaded, and it reinstates the action that it replaced.
                unsafe { disable(signal) };
            }
        }
        if !is_any_set(ERROR_VARIABLES) {
            // SAFETY: this thread had this very stack a moment ago.
            unsafe { libc::sigaltstack(&self.stack, null_mut()) };
        }
    }
}

fn is_any_set(variables: &[&str]) -> bool {
    variables.iter().any(|name| std::env::var_os(name).is_some())
}

fn handler(signal: c_int) -> libc::sighandler_t {
    // SAFETY: all zeros is a sigaction, and with no new action the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action);
        action.sa_sigaction
    }
}
