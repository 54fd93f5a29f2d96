//! UCX's sends and receives, each of which owns its memory for as long as UCX may touch it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::task::Poll;

use ucc_sys::ucp::*;

use super::endpoint::Endpoint;
use super::transfer::revocable::{self, RevocableTarget};
use super::worker::Worker;
use crate::base::id::TeamId;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::memory::loan::Loan;
use crate::memory::stream::Allocation;

pub(crate) enum Payload {
    Bounce(BounceBuffer),
    /// Pinned or device memory, with UCX's name for its type.
    Device(Allocation, ucs_memory_type_t),
    /// The memory of a team's call, to send from.
    Borrowed(TeamId, Buffer<'static>),
    /// What a borrowed payload becomes when its call fails.
    Lent {
        _loan: Arc<Loan>,
    },
    /// A function of a call, to receive through.
    Revocable(Box<RevocableTarget>),
}

impl Payload {
    /// # Safety
    ///
    /// `data` must be retained, and live until the send has ended or has been abandoned.
    pub(super) unsafe fn borrowed(team_id: TeamId, data: Buffer<'_>) -> Self {
        // SAFETY: the caller's promise.
        Self::Borrowed(team_id, unsafe { data.detach() })
    }

    /// The address, the count and the parameters for UCX. Naming the type of memory spares UCX from
    /// asking the GPU driver.
    fn describe(&self, ucp: &Ucp, flags: u32) -> (*mut c_void, usize, ucp_request_param_t) {
        let (op_attr_mask, memory_type) =
            (UCP_OP_ATTR_FIELD_MEMORY_TYPE | flags, UCS_MEMORY_TYPE_HOST);
        let mut param = ucp_request_param_t { op_attr_mask, memory_type, ..Default::default() };
        let data = match self {
            Self::Bounce(bounce) => bounce.buffer(),
            Self::Device(memory, memory_type) => {
                param.memory_type = *memory_type;
                memory.buffer()
            }
            Self::Borrowed(_, data) => *data,
            Self::Lent { .. } => Buffer::EMPTY,
            Self::Revocable(target) => {
                param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
                param.datatype = revocable::datatype(ucp);
                return (std::ptr::from_ref(&**target).cast_mut().cast(), 1, param);
            }
        };
        (data.as_ptr().cast(), data.len(), param)
    }
}

/// Makes a receive always give a request, which is where its length is reported.
const RECEIVE: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL;

/// It should go back to the worker, through `test` or `abandon`. Dropped earlier, it leaks.
pub(super) struct Operation {
    /// Null once the transfer has ended.
    request: *mut c_void,
    status: ucs_status_t,
    payload: Option<Payload>,
    /// For a send, its endpoint.
    endpoint: Option<Arc<Endpoint>>,
}

// SAFETY: the request is used only through the worker, which one thread uses at a time.
unsafe impl Send for Operation {}

impl Operation {
    fn new(request: ucs_status_ptr_t, payload: Payload, endpoint: Option<Arc<Endpoint>>) -> Self {
        let status = ucs_ptr_status(request);
        let request = if status == UCS_INPROGRESS { request } else { null_mut() };
        Self { request, status, payload: Some(payload), endpoint }
    }

    pub(super) fn has_bounce(&self) -> bool {
        matches!(self.payload, Some(Payload::Bounce(_)))
    }

    /// The bounce buffer of a transfer that has ended. For device memory, an empty one.
    pub(super) fn into_bounce(mut self) -> BounceBuffer {
        assert!(self.request.is_null(), "UCX still has the buffer");
        match self.payload.take() {
            Some(Payload::Bounce(bounce)) => bounce,
            _ => BounceBuffer::new(0),
        }
    }

    /// # Safety
    ///
    /// The worker must have been destroyed.
    pub(super) unsafe fn free(mut self) {
        self.payload = None;
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        std::mem::forget(self.payload.take_if(|_| !self.request.is_null()));
    }
}

impl Worker {
    /// A send of device memory ends only once the peer has matched it.
    pub(super) fn send(&mut self, to: &Arc<Endpoint>, tag: u64, payload: Payload) -> Operation {
        let Some(handle) = self.usable(to) else {
            let (status, payload) = (UCS_ERR_NOT_CONNECTED, Some(payload));
            return Operation { request: null_mut(), status, payload, endpoint: None };
        };
        let send = match payload {
            Payload::Device(..) => self.ucp().ucp_tag_send_sync_nbx,
            _ => self.ucp().ucp_tag_send_nbx,
        };
        let (start, len, param) = payload.describe(self.ucp(), 0);
        // SAFETY: the endpoint is live, and the operation keeps the memory until UCX is done.
        let request = unsafe { send(handle, start, len, tag, &param) };
        Operation::new(request, payload, Some(to.clone()))
    }

    /// Receives the next message with this tag, which must fit in `payload`.
    pub(super) fn receive(&mut self, tag: u64, payload: Payload) -> Operation {
        let (ucp, (start, len, param)) = (self.ucp(), payload.describe(self.ucp(), RECEIVE));
        // SAFETY: the operation keeps the memory until UCX is done.
        let request = unsafe { (ucp.ucp_tag_recv_nbx)(self.handle, start, len, tag, !0, &param) };
        Operation::new(request, payload, None)
    }

    /// Starts to receive the oldest message that has come and matches, and gives its tag.
    pub(super) fn probe(&mut self, tag: u64, mask: u64) -> Option<(u64, Operation)> {
        let (ucp, mut info) = (self.ucp(), ucp_tag_recv_info_t::default());
        // SAFETY: the worker is live.
        let found = unsafe { (ucp.ucp_tag_probe_nb)(self.handle, tag, mask, 1, &mut info) };
        let payload =
            (!found.is_null()).then(|| Payload::Bounce(BounceBuffer::new(info.length)))?;
        let (start, len, param) = payload.describe(self.ucp(), RECEIVE);
        // SAFETY: the message was just removed for this, and the operation keeps the memory.
        let request = unsafe { (ucp.ucp_tag_msg_recv_nbx)(self.handle, start, len, found, &param) };
        Some((info.sender_tag, Operation::new(request, payload, None)))
    }

    /// Whether a transfer has ended, and if so whether it succeeded.
    pub(super) fn test(&mut self, operation: &mut Operation) -> Poll<bool> {
        let Operation { request, status, payload, endpoint } = operation;
        if !request.is_null() {
            let mut info = ucp_tag_recv_info_t { length: usize::MAX, ..Default::default() };
            // SAFETY: the request is this worker's, of that kind, and is freed once it has ended.
            unsafe {
                *status = match endpoint {
                    Some(_) => (self.ucp().ucp_request_check_status)(*request),
                    None => (self.ucp().ucp_tag_recv_request_test)(*request, &mut info),
                };
                if *status == UCS_INPROGRESS {
                    return Poll::Pending;
                }
                (self.ucp().ucp_request_free)(std::mem::replace(request, null_mut()));
            }
            match payload {
                Some(Payload::Bounce(bounce)) => bounce.truncate(info.length),
                Some(Payload::Revocable(target)) if target.len != info.length => {
                    *status = UCS_ERR_LAST
                }
                _ => {}
            }
        }
        if let Some(endpoint) = endpoint.take().filter(|_| *status != UCS_OK) {
            endpoint.lose(*status);
        }
        Poll::Ready(*status == UCS_OK)
    }

    /// Cancels a transfer where UCX can, and keeps its memory until UCX is done with it.
    pub(super) fn abandon(&mut self, mut operation: Operation) {
        if self.test(&mut operation).is_pending() {
            if let Some(Payload::Borrowed(team_id, data)) = operation.payload {
                operation.payload = Some(Payload::Lent { _loan: Loan::new(team_id, data) });
            }
            // SAFETY: the request is this worker's, and is in progress.
            unsafe { (self.ucp().ucp_request_cancel)(self.handle, operation.request) };
            self.orphans.push(operation);
        }
    }
}
