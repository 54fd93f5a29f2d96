//! Another library, behind its adapter from adapters/.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::slice;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::case::{Case, Operation};
use crate::oob::Oob;
use crate::{Backend, Result};

type AllGather = unsafe extern "C" fn(*const Oob, *const u8, *mut u8, usize);
type Open = unsafe extern "C" fn(c_int, c_int, AllGather, *const Oob) -> c_int;
type Run = unsafe extern "C" fn(Operation, *mut u8, *mut u8, usize) -> c_int;
type Close = unsafe extern "C" fn() -> c_int;

pub struct Adapter<'a> {
    run: Run,
    close: Close,
    size: usize,
    oob: PhantomData<&'a Oob>,
}

unsafe extern "C" fn all_gather(oob: *const Oob, mine: *const u8, all: *mut u8, bytes: usize) {
    let mut next = all;
    // SAFETY: the adapter passes the `Oob` that it was given, and room for every rank's bytes.
    unsafe {
        (*oob).all_gather(slice::from_raw_parts(mine, bytes), |theirs| {
            next.copy_from(theirs.as_ptr(), bytes);
            next = next.add(bytes);
        });
    }
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(format!("the library gave the status {status}").into()) }
}

impl<'a> Adapter<'a> {
    pub fn open(adapter: &Path, oob: &'a Oob) -> Result<Self> {
        // SAFETY: the adapter has the functions of adapters/adapter.h, and is never unloaded.
        unsafe {
            let library = ManuallyDrop::new(Library::open(Some(adapter), RTLD_NOW | RTLD_GLOBAL)?);
            let open = library.get::<Open>("adapter_open")?;
            check(open(oob.rank as c_int, oob.size as c_int, all_gather, oob))?;
            let (run, close) = (*library.get("adapter_run")?, *library.get("adapter_close")?);
            Ok(Self { run, close, size: oob.size, oob: PhantomData })
        }
    }
}

impl Backend for Adapter<'_> {
    fn run(&self, case: &Case, input: &mut [u8], output: &mut [u8]) -> Result<()> {
        let count = case.count(self.size);
        // SAFETY: the buffers have the sizes that the case gives for this count.
        check(unsafe { (self.run)(case.operation, input.as_mut_ptr(), output.as_mut_ptr(), count) })
    }
}

impl Drop for Adapter<'_> {
    fn drop(&mut self) {
        // SAFETY: the library is open, and no call is under way.
        unsafe { (self.close)() };
    }
}
