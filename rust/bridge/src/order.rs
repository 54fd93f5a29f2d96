//! The order of futures' callbacks among the collectives, with plain arguments and no panics.

use ucc_rs::engine;

use crate::panic::{catch_panic, log_panic};
use crate::{convert, ffi};

pub struct FutureRoot(pub engine::FutureRoot);

/// Holds `None` only while it is dropped.
pub struct Reservation(Option<engine::Reservation>);

// SAFETY: Rust only calls `submit`, once, which any thread may do.
unsafe impl Sync for ffi::FutureCallback {}

impl FutureRoot {
    pub fn reserve(&self, is_seen: bool, caller: ffi::Caller) -> Result<Box<Reservation>, String> {
        let reservation = catch_panic(|| self.0.reserve(is_seen, convert::caller(caller)))?;
        Ok(Box::new(Reservation(Some(reservation))))
    }
}

impl Reservation {
    fn get(&self) -> &engine::Reservation {
        self.0.as_ref().expect("it has not been dropped")
    }

    pub fn id(&self) -> u64 {
        self.get().id()
    }

    /// # Safety
    ///
    /// `callback` must live until it is submitted.
    pub unsafe fn ready(&self, callback: &'static ffi::FutureCallback) -> Result<(), String> {
        // SAFETY: the caller vouches for the callback, and this closure runs at most once.
        catch_panic(|| self.get().ready(move || _ = unsafe { callback.submit() }))
    }

    pub fn start(&self) -> Result<(), String> {
        catch_panic(|| self.get().start())
    }

    pub fn set_runs_unseen(&self, runs_unseen: bool) -> bool {
        log_panic(|| self.get().set_runs_unseen(runs_unseen)) == Some(true)
    }

    pub fn begin_wait(&self, awaited: &FutureRoot, has_limit: bool) -> Result<(), String> {
        catch_panic(|| self.get().begin_wait(&awaited.0, has_limit))
    }

    pub fn end_wait(&self) {
        log_panic(|| self.get().end_wait());
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        log_panic(|| drop(self.0.take()));
    }
}
