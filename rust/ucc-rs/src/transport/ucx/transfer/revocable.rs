//! Lets UCX receive into the caller's memory, in a way that can be taken back at any moment.
//!
//! UCX cannot cancel a receive that has begun. So it never learns the address: it gets a generic
//! datatype, and hands each piece that arrives to a function of ours, which makes the copy.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use parking_lot::Mutex;
use ucc_sys::ucp::*;

use crate::memory::buffer::{Buffer, MemoryKind};

pub(crate) struct RevocableTarget {
    pub(crate) len: usize,
    /// Empty once revoked.
    target: Mutex<Buffer<'static>>,
}

impl RevocableTarget {
    /// # Safety
    ///
    /// `target` must live until [`Self::revoke`] has been called, or the receive has ended.
    pub(crate) unsafe fn new(target: Buffer<'_>) -> Box<Self> {
        // SAFETY: the caller's promise.
        Box::new(Self { len: target.len(), target: Mutex::new(unsafe { target.detach() }) })
    }

    /// Once this has returned, whatever else arrives is dropped.
    pub(crate) fn revoke(&self) {
        *self.target.lock() = Buffer::EMPTY;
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
    offset: usize,
    piece: *const c_void,
    len: usize,
) -> ucs_status_t {
    // SAFETY: as above, and UCX's piece lasts for this call.
    let (target, piece) = unsafe {
        (
            &*target.cast::<RevocableTarget>(),
            Buffer::new(MemoryKind::Host, piece.cast_mut().cast(), len),
        )
    };
    let target = target.target.lock();
    target.window(offset, len).copy_from(piece);
    UCS_OK
}

extern "C" fn finish(_: *mut c_void) {}
