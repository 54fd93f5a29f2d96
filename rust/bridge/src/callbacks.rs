//! The shim's table of functions, wrapped in the engine's traits.

use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use ucc_rs::Store;
use ucc_rs::engine::{Caller, MemoryKind, Outcome, Owner, Plan, Step, Stream};

use crate::convert;
use crate::ffi::{self, Failure, Status};
use crate::stream::{ShimStream, StreamTable};

type StoreWrite = unsafe extern "C" fn(usize, *const String, *const Vec<u8>, *mut String) -> bool;

/// Mirrors `CallbackTable` in cpp/src/bridge/callback_table.cpp, field for field. The first argument is the
/// address of a C++ object. A function that takes an error string returns false after filling it.
#[repr(C)]
pub struct Table {
    store_set: StoreWrite,
    store_append: StoreWrite,
    store_get:
        unsafe extern "C" fn(usize, *const String, *mut bool, *mut Vec<u8>, *mut String) -> bool,
    interrupted: unsafe extern "C" fn(usize) -> bool,
    next_step: unsafe extern "C" fn(usize, *mut ffi::Step, *mut String) -> bool,
    finish: unsafe extern "C" fn(usize, *mut String) -> bool,
    end: unsafe extern "C" fn(usize, *const Status),
    start: unsafe extern "C" fn(usize, *mut String) -> bool,
    /// A new reference to the call's stream, or zero.
    stream: unsafe extern "C" fn(usize) -> usize,
    has_long_work: unsafe extern "C" fn(usize) -> bool,
    /// Hands a C++ `FutureCallback` to a thread.
    pub start_callback: unsafe extern "C" fn(usize),
    streams: &'static StreamTable,
}

pub fn attempt(callback: impl FnOnce(&mut String) -> bool) -> Result<(), String> {
    let mut error = String::new();
    if callback(&mut error) { Ok(()) } else { Err(error) }
}

/// PyTorch's store.
pub struct Rendezvous {
    table: &'static Table,
    address: usize,
}

impl Rendezvous {
    /// # Safety
    ///
    /// `address` must be that of a C++ `StoreCaller` which outlives the result.
    pub unsafe fn new(table: &'static Table, address: usize) -> Self {
        Self { table, address }
    }

    fn write(&self, write: StoreWrite, key: &str, value: &[u8]) -> Result<(), String> {
        // SAFETY: the object is alive, as `new` requires, and the arguments outlive the call.
        attempt(|error| unsafe { write(self.address, &key.to_owned(), &value.to_vec(), error) })
    }
}

impl Store for Rendezvous {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.write(self.table.store_set, key, value)
    }

    fn append(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.write(self.table.store_append, key, value)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        let (mut found, mut value) = (false, Vec::new());
        // SAFETY: the object is alive, as `new` requires, and the arguments outlive the call.
        attempt(|error| unsafe {
            (self.table.store_get)(self.address, &key.to_owned(), &mut found, &mut value, error)
        })?;
        Ok(found.then_some(value))
    }

    fn interrupted(&self) -> bool {
        // SAFETY: the object is alive, as `new` requires.
        unsafe { (self.table.interrupted)(self.address) }
    }
}

/// A call of the shim, which is told exactly once that it has ended.
pub struct Call {
    table: &'static Table,
    address: usize,
    caller: Caller,
}

impl Call {
    /// # Safety
    ///
    /// `address` must be that of a C++ `Call`. It and the memory that its steps name must stay
    /// alive until it is told that it has ended.
    pub unsafe fn new(table: &'static Table, address: usize, caller: Caller) -> Self {
        Self { table, address, caller }
    }

    /// Where the call's spans are.
    pub fn memory_kind(&self) -> MemoryKind {
        if self.stream().is_some() { MemoryKind::Device } else { MemoryKind::Host }
    }
}

impl Owner for Call {
    fn stream(&self) -> Option<Arc<dyn Stream>> {
        // SAFETY: the call has not ended, since that consumes `self`.
        let stream = unsafe { (self.table.stream)(self.address) };
        // SAFETY: that was a new reference.
        (stream != 0).then(|| Arc::new(unsafe { ShimStream::new(self.table.streams, stream) }) as _)
    }

    fn start(&mut self) -> Result<(), String> {
        // SAFETY: the call has not ended, since that consumes `self`.
        attempt(|error| unsafe { (self.table.start)(self.address, error) })
    }

    fn has_long_work(&self) -> bool {
        // SAFETY: the call has not ended, since that consumes `self`.
        unsafe { (self.table.has_long_work)(self.address) }
    }

    fn finish(&mut self) -> Result<(), String> {
        // SAFETY: the call has not ended, since that consumes `self`.
        attempt(|error| unsafe { (self.table.finish)(self.address, error) })
    }

    fn end(self: Box<Self>, outcome: &Outcome) {
        let status = convert::status(outcome);
        // SAFETY: this is the only end, because `self` is then forgotten.
        unsafe { (self.table.end)(self.address, &status) };
        mem::forget(*self);
    }
}

impl Plan for Call {
    fn caller(&self) -> Caller {
        self.caller
    }

    fn next_step(&mut self) -> Result<Step<'_>, String> {
        let mut step = MaybeUninit::uninit();
        // SAFETY: the call has not ended, since that consumes `self`.
        attempt(|error| unsafe { (self.table.next_step)(self.address, step.as_mut_ptr(), error) })?;
        // SAFETY: success means that the step was written, and `new` requires its memory to last.
        unsafe { convert::step(step.assume_init_ref(), self.memory_kind()) }
    }
}

/// Reached only when a panic unwinds through the engine. Whoever waits must still be woken.
impl Drop for Call {
    fn drop(&mut self) {
        let message = "ucc_rs dropped this call after an internal error. Please report it.".into();
        let status = Status { failure: Failure::Other, sender: -1, message };
        // SAFETY: `end` forgets `self`, so the call has not ended.
        unsafe { (self.table.end)(self.address, &status) };
    }
}
