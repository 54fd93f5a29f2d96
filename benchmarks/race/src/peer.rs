//! A rival library, behind its adapter from peers/.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::slice;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::cell::{Cell, Operation};
use crate::track::Track;
use crate::{Contestant, Result};

type AllGather = unsafe extern "C" fn(*const Track, *const u8, *mut u8, usize);
type Open = unsafe extern "C" fn(c_int, c_int, AllGather, *const Track) -> c_int;
type Run = unsafe extern "C" fn(Operation, *mut u8, *mut u8, usize) -> c_int;
type Close = unsafe extern "C" fn() -> c_int;

pub struct Peer<'a> {
    run: Run,
    close: Close,
    size: usize,
    track: PhantomData<&'a Track>,
}

unsafe extern "C" fn all_gather(track: *const Track, mine: *const u8, all: *mut u8, bytes: usize) {
    let mut next = all;
    // SAFETY: the adapter passes the track that it was given, and room for every rank's bytes.
    unsafe {
        (*track).all_gather(slice::from_raw_parts(mine, bytes), |theirs| {
            next.copy_from(theirs.as_ptr(), bytes);
            next = next.add(bytes);
        });
    }
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(format!("the library gave the status {status}").into()) }
}

impl<'a> Peer<'a> {
    pub fn open(adapter: &Path, track: &'a Track) -> Result<Self> {
        // SAFETY: the adapter has the functions of peers/peer.h, and is never unloaded.
        unsafe {
            let library = ManuallyDrop::new(Library::open(Some(adapter), RTLD_NOW | RTLD_GLOBAL)?);
            let open = library.get::<Open>("peer_open")?;
            check(open(track.rank as c_int, track.size as c_int, all_gather, track))?;
            let (run, close) = (*library.get("peer_run")?, *library.get("peer_close")?);
            Ok(Self { run, close, size: track.size, track: PhantomData })
        }
    }
}

impl Contestant for Peer<'_> {
    fn run(&self, cell: &Cell, input: &mut [u8], output: &mut [u8]) -> Result<()> {
        let count = cell.count(self.size);
        // SAFETY: the buffers have the sizes that the cell gives for this count.
        check(unsafe { (self.run)(cell.operation, input.as_mut_ptr(), output.as_mut_ptr(), count) })
    }
}

impl Drop for Peer<'_> {
    fn drop(&mut self) {
        // SAFETY: the library is open, and no call is under way.
        unsafe { (self.close)() };
    }
}
