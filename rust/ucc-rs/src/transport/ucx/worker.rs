//! A UCX worker, its endpoints and its requests, behind safe calls.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Instant;

use ucc_sys::ucp::*;

use super::config::{UcpContext, check, status_text};
use super::device_link::MemoryType;
use crate::base::error::Error;
use crate::base::id::ProcessId;
use crate::memory::bounce::BounceBuffer;
use crate::memory::stream::Allocation;

/// The connection to one process, which all teams share.
pub(crate) struct Endpoint {
    ucp: &'static Ucp,
    lost: OnceLock<(Instant, String)>,
    /// The worker's flag for "some endpoint has been lost".
    events: Arc<AtomicBool>,
}

impl Endpoint {
    /// When the connection failed, and UCX's reason.
    pub(crate) fn lost(&self) -> Option<&(Instant, String)> {
        self.lost.get()
    }

    fn lose(&self, status: ucs_status_t) {
        self.lost.get_or_init(|| (Instant::now(), status_text(self.ucp, status)));
        self.events.store(true, Relaxed);
    }
}

extern "C" fn on_error(endpoint: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: this is the argument given in `connect`, and the worker keeps it until its own end.
    unsafe { &*endpoint.cast::<Endpoint>() }.lose(status);
}

/// A transfer and its memory. It must go back to the worker, through `test` or `abandon`.
pub(super) struct Operation {
    /// Null once the transfer has ended.
    request: *mut c_void,
    status: ucs_status_t,
    bounce: BounceBuffer,
    /// For a send, its endpoint.
    endpoint: Option<Arc<Endpoint>>,
    /// Keeps the memory, if that is not the bounce buffer.
    _device: Option<Allocation>,
}

// SAFETY: the request is used only through the worker, which one thread uses at a time.
unsafe impl Send for Operation {}

impl Operation {
    fn new(
        request: ucs_status_ptr_t,
        bounce: BounceBuffer,
        endpoint: Option<Arc<Endpoint>>,
    ) -> Self {
        let status = ucs_ptr_status(request);
        let request = if status == UCS_INPROGRESS { request } else { ptr::null_mut() };
        Self { request, status, bounce, endpoint, _device: None }
    }

    fn unconnected(bounce: BounceBuffer) -> Self {
        Self { status: UCS_ERR_NOT_CONNECTED, ..Self::new(ptr::null_mut(), bounce, None) }
    }

    pub(super) fn into_bounce(self) -> BounceBuffer {
        assert!(self.request.is_null(), "UCX still has the parcel");
        self.bounce
    }
}

pub(super) struct Worker {
    handle: ucp_worker_h,
    /// The handle is null if the endpoint could not be made, or has been closed.
    endpoints: HashMap<ProcessId, (ucp_ep_h, Arc<Endpoint>)>,
    /// Transfers of failed calls that UCX has not let go of.
    orphans: Vec<Operation>,
    events: Arc<AtomicBool>,
    context: UcpContext,
}

// SAFETY: the worker is made in UCX's serialized mode, and `&mut self` serializes its use.
unsafe impl Send for Worker {}

/// Spares UCX from asking the GPU driver where each buffer lives.
fn host_memory() -> ucp_request_param_t {
    let (op_attr_mask, memory_type) = (UCP_OP_ATTR_FIELD_MEMORY_TYPE, UCS_MEMORY_TYPE_HOST);
    ucp_request_param_t { op_attr_mask, memory_type, ..Default::default() }
}

/// A receive always gets a request, which is where its length is reported.
fn receiving() -> ucp_request_param_t {
    let mut param = host_memory();
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    param
}

impl Worker {
    pub(super) fn new(context: UcpContext) -> Result<Self, Error> {
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the pointers are valid for the call.
        let status =
            unsafe { (context.ucp.ucp_worker_create)(context.handle, &params, &mut handle) };
        check(context.ucp, status, "open its devices")?;
        Ok(Self {
            handle,
            endpoints: HashMap::new(),
            orphans: Vec::new(),
            events: Arc::default(),
            context,
        })
    }

    fn ucp(&self) -> &'static Ucp {
        self.context.ucp
    }

    pub(super) fn address(&mut self) -> Result<Vec<u8>, Error> {
        let mut attr =
            ucp_worker_attr_t { field_mask: UCP_WORKER_ATTR_FIELD_ADDRESS, ..Default::default() };
        // SAFETY: on success UCX gives an address of that length, which is copied and released.
        unsafe {
            check(
                self.ucp(),
                (self.ucp().ucp_worker_query)(self.handle, &mut attr),
                "find its address",
            )?;
            let address =
                std::slice::from_raw_parts(attr.address.cast::<u8>(), attr.address_length).to_vec();
            (self.ucp().ucp_worker_release_address)(self.handle, attr.address);
            Ok(address)
        }
    }

    /// The descriptor that becomes readable when an armed worker has something to do.
    pub(super) fn descriptor(&mut self) -> Result<BorrowedFd<'_>, Error> {
        let mut fd = -1;
        // SAFETY: on success the descriptor stays open for as long as the worker.
        unsafe {
            check(
                self.ucp(),
                (self.ucp().ucp_worker_get_efd)(self.handle, &mut fd),
                "give its descriptor",
            )?;
            Ok(BorrowedFd::borrow_raw(fd))
        }
    }

    /// False if there is work already, and so no point in sleeping.
    pub(super) fn arm(&mut self) -> bool {
        // SAFETY: the worker is live.
        unsafe { (self.ucp().ucp_worker_arm)(self.handle) != UCS_ERR_BUSY }
    }

    /// True if anything happened.
    pub(super) fn progress(&mut self) -> bool {
        // SAFETY: the worker is live.
        unsafe { (self.ucp().ucp_worker_progress)(self.handle) != 0 }
    }

    /// Whether an endpoint has been lost since this was last asked.
    pub(super) fn take_loss(&mut self) -> bool {
        self.events.load(Relaxed) && self.events.swap(false, Relaxed)
    }

    /// The endpoint to a process, made on first use. One that cannot be made is born lost.
    pub(super) fn connect(&mut self, id: ProcessId, address: &[u8]) -> Arc<Endpoint> {
        let (ucp, worker) = (self.ucp(), self.handle);
        let (_, endpoint) = self.endpoints.entry(id).or_insert_with(|| {
            let endpoint =
                Arc::new(Endpoint { ucp, lost: OnceLock::new(), events: self.events.clone() });
            let params = ucp_ep_params_t {
                field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                    | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                    | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                address: address.as_ptr().cast(),
                err_mode: UCP_ERR_HANDLING_MODE_PEER,
                err_handler: ucp_err_handler_t {
                    cb: Some(on_error),
                    arg: Arc::as_ptr(&endpoint).cast_mut().cast(),
                },
                ..Default::default()
            };
            let mut handle = ptr::null_mut();
            // SAFETY: the address is one that a peer's worker gave, and `endpoint` is kept.
            let status = unsafe { (ucp.ucp_ep_create)(worker, &params, &mut handle) };
            if status != UCS_OK {
                endpoint.lose(status);
                handle = ptr::null_mut();
            }
            (handle, endpoint)
        });
        endpoint.clone()
    }

    /// What a connection runs over, as `tcp/eth0`.
    pub(super) fn transports(&mut self, id: ProcessId) -> Vec<String> {
        let Some(&(handle, _)) = self.usable(id) else { return Vec::new() };
        let mut entries = [ucp_transport_entry_t::default(); 16];
        let mut attr =
            ucp_ep_attr_t { field_mask: UCP_EP_ATTR_FIELD_TRANSPORTS, ..Default::default() };
        attr.transports = ucp_transports_t {
            entries: entries.as_mut_ptr(),
            num_entries: entries.len() as u32,
            entry_size: size_of::<ucp_transport_entry_t>(),
        };
        // SAFETY: the endpoint is live, and UCX fills at most as many entries as it was offered.
        if unsafe { (self.ucp().ucp_ep_query)(handle, &mut attr) } != UCS_OK {
            return Vec::new();
        }
        // SAFETY: the filled entries point at C strings that last as long as the context.
        let text = |name| unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let filled = entries.iter().take(attr.transports.num_entries as usize);
        let mut names = Vec::from_iter(
            filled.map(|e| format!("{}/{}", text(e.transport_name), text(e.device_name))),
        );
        names.dedup();
        names
    }

    fn usable(&self, id: ProcessId) -> Option<&(ucp_ep_h, Arc<Endpoint>)> {
        self.endpoints.get(&id).filter(|(_, endpoint)| endpoint.lost().is_none())
    }

    pub(super) fn send(&mut self, to: ProcessId, tag: u64, bounce: BounceBuffer) -> Operation {
        let Some((handle, endpoint)) = self.usable(to) else {
            return Operation::unconnected(bounce);
        };
        let data = bounce.buffer();
        // SAFETY: the endpoint is live, and the operation keeps the bounce buffer until UCX is done.
        let request = unsafe {
            (self.ucp().ucp_tag_send_nbx)(
                *handle,
                data.as_ptr().cast(),
                data.len(),
                tag,
                &host_memory(),
            )
        };
        Operation::new(request, bounce, Some(endpoint.clone()))
    }

    /// Receives the next message with this tag, which has at most `len` bytes.
    pub(super) fn receive(&mut self, tag: u64, len: usize) -> Operation {
        let bounce = BounceBuffer::new(len);
        let start = bounce.buffer().as_ptr().cast();
        // SAFETY: the operation keeps the bounce buffer until UCX is done.
        let request = unsafe {
            (self.ucp().ucp_tag_recv_nbx)(self.handle, start, len, tag, !0, &receiving())
        };
        Operation::new(request, bounce, None)
    }

    /// The kinds of memory that UCX can move, as a mask.
    pub(super) fn memory_types(&mut self) -> u64 {
        let mut attr =
            ucp_context_attr_t { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is live, and UCX fills only the field that is asked for.
        unsafe { (self.ucp().ucp_context_query)(self.context.handle, &mut attr) };
        attr.memory_types
    }

    /// A send that ends only once the peer has matched it.
    pub(super) fn send_device(
        &mut self,
        to: ProcessId,
        tag: u64,
        data: Allocation,
        memory_type: MemoryType,
    ) -> Operation {
        let Some((handle, endpoint)) = self.usable(to) else {
            return Operation::unconnected(BounceBuffer::new(0));
        };
        let param = ucp_request_param_t { memory_type: memory_type as _, ..host_memory() };
        let (start, len) = (data.buffer().as_ptr().cast(), data.buffer().len());
        // SAFETY: the endpoint is live, and the operation keeps the memory until UCX is done.
        let request =
            unsafe { (self.ucp().ucp_tag_send_sync_nbx)(*handle, start, len, tag, &param) };
        let operation = Operation::new(request, BounceBuffer::new(0), Some(endpoint.clone()));
        Operation { _device: Some(data), ..operation }
    }

    pub(super) fn receive_device(
        &mut self,
        tag: u64,
        data: Allocation,
        memory_type: MemoryType,
    ) -> Operation {
        let param = ucp_request_param_t { memory_type: memory_type as _, ..receiving() };
        let (start, len) = (data.buffer().as_ptr().cast(), data.buffer().len());
        // SAFETY: the operation keeps the memory until UCX is done.
        let request =
            unsafe { (self.ucp().ucp_tag_recv_nbx)(self.handle, start, len, tag, !0, &param) };
        Operation { _device: Some(data), ..Operation::new(request, BounceBuffer::new(0), None) }
    }

    /// Starts to receive the oldest message that has come and matches, and gives its tag.
    pub(super) fn take(&mut self, tag: u64, mask: u64) -> Option<(u64, Operation)> {
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the worker is live.
        let message =
            unsafe { (self.ucp().ucp_tag_probe_nb)(self.handle, tag, mask, 1, &mut info) };
        if message.is_null() {
            return None;
        }
        let bounce = BounceBuffer::new(info.length);
        let start = bounce.buffer().as_ptr().cast();
        // SAFETY: the message was just removed for this, and the operation keeps the bounce buffer.
        let request = unsafe {
            (self.ucp().ucp_tag_msg_recv_nbx)(
                self.handle,
                start,
                info.length,
                message,
                &receiving(),
            )
        };
        Some((info.sender_tag, Operation::new(request, bounce, None)))
    }

    /// Whether a transfer has ended, and if so whether it succeeded.
    pub(super) fn test(&mut self, operation: &mut Operation) -> Poll<bool> {
        let Operation { request, status, bounce, endpoint, .. } = operation;
        if !request.is_null() {
            let mut info =
                ucp_tag_recv_info_t { length: bounce.buffer().len(), ..Default::default() };
            // SAFETY: the request is this worker's, of that kind, and is freed only once it has ended.
            unsafe {
                *status = match endpoint {
                    Some(_) => (self.ucp().ucp_request_check_status)(*request),
                    None => (self.ucp().ucp_tag_recv_request_test)(*request, &mut info),
                };
                if *status == UCS_INPROGRESS {
                    return Poll::Pending;
                }
                (self.ucp().ucp_request_free)(std::mem::replace(request, ptr::null_mut()));
            }
            bounce.truncate(info.length);
        }
        if let Some(endpoint) = endpoint.take().filter(|_| *status != UCS_OK) {
            endpoint.lose(*status);
        }
        Poll::Ready(*status == UCS_OK)
    }

    /// Cancels a transfer where UCX can, and keeps its bounce buffer until UCX is done with it.
    pub(super) fn abandon(&mut self, mut operation: Operation) {
        if self.test(&mut operation).is_pending() {
            // SAFETY: the request is this worker's, and is in progress.
            unsafe { (self.ucp().ucp_request_cancel)(self.handle, operation.request) };
            self.orphans.push(operation);
        }
    }

    /// Frees what lost endpoints and abandoned transfers still hold.
    pub(super) fn clean_up(&mut self) {
        self.close_endpoints(|endpoint| endpoint.lost().is_some());
        let mut orphans = std::mem::take(&mut self.orphans);
        orphans.retain_mut(|orphan| self.test(orphan).is_pending());
        self.orphans = orphans;
    }

    fn close_endpoints(&mut self, is_doomed: impl Fn(&Endpoint) -> bool) {
        let (op_attr_mask, flags) = (UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE);
        let (ucp, force) =
            (self.ucp(), ucp_request_param_t { op_attr_mask, flags, ..Default::default() });
        for (handle, endpoint) in self.endpoints.values_mut() {
            if !handle.is_null() && is_doomed(endpoint) {
                // SAFETY: the handle is live and not used again. Freeing the request of a close
                // only tells UCX to release it when the close is done.
                unsafe {
                    let request =
                        (ucp.ucp_ep_close_nbx)(std::mem::replace(handle, ptr::null_mut()), &force);
                    if ucs_ptr_status(request) == UCS_INPROGRESS {
                        (ucp.ucp_request_free)(request);
                    }
                }
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.close_endpoints(|_| true);
        // UCX warns about each message that was never received.
        for _ in 0..100 {
            while let Some((_, operation)) = self.take(0, 0) {
                self.orphans.push(operation);
            }
            if !self.progress() {
                break;
            }
        }
        self.clean_up();
        // SAFETY: nothing uses the worker again. The orphans' bounce buffers are dropped after it.
        unsafe { (self.ucp().ucp_worker_destroy)(self.handle) }
    }
}
