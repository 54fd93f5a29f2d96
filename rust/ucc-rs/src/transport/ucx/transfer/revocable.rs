//! Lets UCX hand fragments straight to the caller, in a way that can be taken back at any moment.
//!
//! UCX cannot cancel a receive that has begun. So it never learns an address of the caller's: it gets
//! a generic datatype, and passes what arrives, still in its own segment, to a function of ours.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ucc_sys::ucp::*;

use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, MemoryKind};

/// Takes a whole fragment and its offset. Any thread that drives the network may call it.
pub(super) type Consume<'a> = Box<dyn FnMut(usize, Buffer<'_>) + Send + 'a>;

struct Shared {
    /// `None` once revoked.
    consume: Option<Consume<'static>>,
    /// What `consume` has unwound with under UCX.
    panic: Option<Box<dyn Any + Send>>,
}

/// Where the fragments of a transfer go. Once this is dropped, whatever else arrives goes nowhere.
pub(super) struct Sink(Arc<Mutex<Shared>>);

impl Sink {
    /// # Safety
    ///
    /// The sink must be dropped before anything that `consume` borrows.
    pub(super) unsafe fn new(consume: Consume<'_>) -> Self {
        // SAFETY: only the lifetime changes, and dropping the sink drops the function.
        let consume =
            Some(unsafe { std::mem::transmute::<Consume<'_>, Consume<'static>>(consume) });
        Self(Arc::new(Mutex::new(Shared { consume, panic: None })))
    }

    pub(super) fn consume(&self, offset: usize, fragment: Buffer<'_>) {
        self.0.lock().consume.iter_mut().for_each(|consume| consume(offset, fragment));
    }

    /// The buffer for UCX's receive of one fragment.
    pub(super) fn target(&self, offset: usize, len: usize) -> Box<RevocableTarget> {
        Box::new(RevocableTarget { sink: self.0.clone(), offset, len, pieces: Mutex::default() })
    }

    /// Goes on with a panic that could not cross UCX. Until then, a receive may seem to have succeeded.
    pub(super) fn resume_panic(&self) {
        let panic = self.0.lock().panic.take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.0.lock().consume = None;
    }
}

pub(crate) struct RevocableTarget {
    sink: Arc<Mutex<Shared>>,
    offset: usize,
    pub(crate) len: usize,
    /// If the user's settings make UCX cut the fragment up: what has come, and how many bytes.
    pieces: Mutex<Option<(BounceBuffer, usize)>>,
}

impl RevocableTarget {
    fn unpack(&self, consume: &mut Consume<'_>, at: usize, piece: Buffer<'_>) {
        if piece.len() == self.len {
            return consume(self.offset, piece);
        }
        let mut pieces = self.pieces.lock();
        let (whole, filled) = pieces.get_or_insert_with(|| (BounceBuffer::new(self.len), 0));
        whole.buffer().part(at, piece.len()).copy_from(piece);
        *filled += piece.len();
        if let Some((whole, _)) = pieces.take_if(|(_, filled)| *filled == self.len) {
            consume(self.offset, whole.buffer());
        }
    }
}

/// The datatype whose buffer is a [`RevocableTarget`].
pub(crate) fn datatype(ucp: &Ucp) -> ucp_datatype_t {
    static DATATYPE: OnceLock<ucp_datatype_t> = OnceLock::new();
    *DATATYPE.get_or_init(|| {
        let functions = ucp_generic_dt_ops_t {
            start_unpack: Some(start_unpack),
            packed_size: Some(packed_size),
            unpack: Some(unpack),
            finish: Some(finish),
            // It is never sent.
            ..Default::default()
        };
        let mut datatype = 0;
        // SAFETY: UCX copies the table, and a datatype belongs to no context.
        let status = unsafe { (ucp.ucp_dt_create_generic)(&functions, null_mut(), &mut datatype) };
        assert_eq!(status, UCS_OK, "UCX has no memory for a datatype");
        datatype
    })
}

extern "C" fn start_unpack(_: *mut c_void, target: *mut c_void, _: usize) -> *mut c_void {
    target
}

unsafe extern "C" fn packed_size(target: *mut c_void) -> usize {
    // SAFETY: the receive's operation keeps its target until UCX is done.
    unsafe { &*target.cast::<RevocableTarget>() }.len
}

unsafe extern "C" fn unpack(
    target: *mut c_void,
    at: usize,
    piece: *const c_void,
    len: usize,
) -> ucs_status_t {
    // SAFETY: as above.
    let target = unsafe { &*target.cast::<RevocableTarget>() };
    // SAFETY: UCX's piece lasts for this call, and is only read.
    let piece = unsafe { Buffer::new(MemoryKind::Host, piece.cast_mut().cast(), len) };
    let Shared { consume, panic } = &mut *target.sink.lock();
    if let Some(consume) = consume
        && let Err(payload) = catch_unwind(AssertUnwindSafe(|| target.unpack(consume, at, piece)))
    {
        *panic = Some(payload);
    }
    UCS_OK
}

extern "C" fn finish(_: *mut c_void) {}
