//! Gives a device's resources back on a thread that does nothing else.
//!
//! Freeing may block until the device is idle, and so must not happen under a lane's lock or on the
//! progress thread, where the last reference is often dropped.

use std::ops::Deref;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::RwLock;

use crate::fault::timing::WATCHDOG_TICK;
use crate::memory::stream::Allocation;
use crate::progress::offload::Offload;

/// Set when the process exits, after which the driver may be half gone.
static IS_EXITING: RwLock<bool> = RwLock::new(false);

/// First used after the driver has started, so that the hook runs before the driver's own.
static THREAD: LazyLock<Arc<Offload>> = LazyLock::new(|| {
    // SAFETY: the function lives as long as the process, since this library is never unloaded.
    unsafe { libc::atexit(at_exit) };
    Arc::default()
});

extern "C" fn at_exit() {
    IS_EXITING.try_write_for(Duration::from_secs(1)).into_iter().for_each(|mut flag| *flag = true);
}

/// Runs `action`, which calls the driver, unless the process is exiting. Then it is leaked.
pub(super) fn unless_exiting(action: impl FnOnce()) {
    let is_exiting = IS_EXITING.read_recursive();
    if *is_exiting { std::mem::forget(action) } else { action() }
}

/// Drops `value` as soon as `is_unused`.
pub(super) fn free_when(is_unused: impl Fn() -> bool + Send + 'static, value: impl Send + 'static) {
    THREAD.submit(move || {
        while !is_unused() {
            std::thread::sleep(WATCHDOG_TICK);
        }
        unless_exiting(move || drop(value));
    });
}

/// A value that may be dropped anywhere, although its destructor calls the driver.
pub(super) struct FreedLater<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> FreedLater<T> {
    pub(super) fn new(value: T) -> Self {
        LazyLock::force(&THREAD);
        Self(Some(value))
    }
}

impl<T: Send + 'static> Deref for FreedLater<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the destructor takes it")
    }
}

impl<T: Send + 'static> Drop for FreedLater<T> {
    fn drop(&mut self) {
        free_when(|| true, self.0.take());
    }
}

/// The same memory, which may be dropped anywhere.
pub(super) fn freed_later(memory: Allocation) -> Allocation {
    // SAFETY: the wrapper keeps its value until it is dropped, and longer.
    unsafe { memory.map_owner(FreedLater::new) }
}
