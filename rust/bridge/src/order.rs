//! The places of callbacks among the collectives, with plain arguments and no panics.

use ucc_rs::engine;

use crate::callbacks::Table;
use crate::team::{contain, log_panic};
use crate::{convert, ffi};

pub struct FutureRoot {
    pub root: engine::FutureRoot,
    pub table: &'static Table,
}

pub struct Reservation {
    /// `None` only while this is dropped.
    reservation: Option<engine::Reservation>,
    table: &'static Table,
}

impl FutureRoot {
    pub fn reserve(&self, is_seen: bool, caller: ffi::Caller) -> Result<Box<Reservation>, String> {
        let reservation = Some(contain(|| self.root.reserve(is_seen, convert::caller(caller)))?);
        Ok(Box::new(Reservation { reservation, table: self.table }))
    }
}

impl Reservation {
    fn get(&self) -> &engine::Reservation {
        self.reservation.as_ref().expect("it has not been dropped")
    }

    pub fn id(&self) -> u64 {
        self.get().id()
    }

    /// # Safety
    ///
    /// `callback` must be the address of a C++ `FutureCallback` that lives until it is started.
    pub unsafe fn ready(&self, callback: usize) -> Result<(), String> {
        let start = self.table.start_callback;
        // SAFETY: the caller vouches for the callback, and this closure runs at most once.
        contain(|| self.get().ready(move || unsafe { start(callback) }))
    }

    pub fn start(&self) -> Result<(), String> {
        contain(|| self.get().start())
    }

    pub fn set_runs_unseen(&self, runs_unseen: bool) -> bool {
        log_panic(|| self.get().set_runs_unseen(runs_unseen)) == Some(true)
    }

    pub fn begin_wait(&self, awaited: &FutureRoot, has_limit: bool) -> Result<(), String> {
        contain(|| self.get().begin_wait(&awaited.root, has_limit))
    }

    pub fn end_wait(&self) {
        log_panic(|| self.get().end_wait());
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        log_panic(|| drop(self.reservation.take()));
    }
}
