//! A UCX worker and its endpoints, behind safe calls.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ucc_sys::ucp::*;

use super::config::{UcpContext, check, status_text};
use super::operation::Operation;
use crate::base::error::Result;
use crate::base::id::ProcessId;

/// The connection to one process, which all teams share.
pub(crate) struct Endpoint {
    ucp: &'static Ucp,
    id: ProcessId,
    lost: OnceLock<String>,
    /// The worker's flag for "some endpoint has been lost".
    has_loss: Arc<AtomicBool>,
}

impl Endpoint {
    /// UCX's reason, if the connection has failed.
    pub(crate) fn lost(&self) -> Option<&String> {
        self.lost.get()
    }

    pub(super) fn lose(&self, status: ucs_status_t) {
        self.lost.get_or_init(|| status_text(self.ucp, status));
        self.has_loss.store(true, Relaxed);
    }
}

extern "C" fn on_error(endpoint: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: this is the argument given in `connect`, and the worker keeps it until its own end.
    unsafe { &*endpoint.cast::<Endpoint>() }.lose(status);
}

pub(super) struct Worker {
    pub(super) handle: ucp_worker_h,
    /// The handle is null if the endpoint could not be made, or has been closed.
    endpoints: HashMap<ProcessId, (ucp_ep_h, Arc<Endpoint>)>,
    /// Transfers of failed calls that UCX has not finished.
    pub(super) orphans: Vec<Operation>,
    has_loss: Arc<AtomicBool>,
    context: UcpContext,
}

// SAFETY: the worker is made in UCX's serialized mode, and `&mut self` serializes its use.
unsafe impl Send for Worker {}

impl Worker {
    pub(super) fn new(context: UcpContext) -> Result<Self> {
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
        let (endpoints, orphans, has_loss) = Default::default();
        Ok(Self { handle, endpoints, orphans, has_loss, context })
    }

    pub(super) fn ucp(&self) -> &'static Ucp {
        self.context.ucp
    }

    pub(super) fn address(&mut self) -> Result<Vec<u8>> {
        let mut attr =
            ucp_worker_attr_t { field_mask: UCP_WORKER_ATTR_FIELD_ADDRESS, ..Default::default() };
        // SAFETY: on success UCX gives an address of that length, which is copied and released.
        unsafe {
            let status = (self.ucp().ucp_worker_query)(self.handle, &mut attr);
            check(self.ucp(), status, "find its address")?;
            let address =
                std::slice::from_raw_parts(attr.address.cast::<u8>(), attr.address_length).to_vec();
            (self.ucp().ucp_worker_release_address)(self.handle, attr.address);
            Ok(address)
        }
    }

    /// The descriptor that becomes readable when an armed worker has something to do.
    pub(super) fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let mut fd = -1;
        // SAFETY: on success the descriptor stays open for as long as the worker.
        unsafe {
            let status = (self.ucp().ucp_worker_get_efd)(self.handle, &mut fd);
            check(self.ucp(), status, "give its descriptor")?;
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
        self.has_loss.load(Relaxed) && self.has_loss.swap(false, Relaxed)
    }

    /// The endpoint to a process, made on first use. One that cannot be made counts as lost.
    pub(super) fn connect(&mut self, id: ProcessId, address: &[u8]) -> Arc<Endpoint> {
        let (ucp, worker) = (self.ucp(), self.handle);
        let (_, endpoint) = self.endpoints.entry(id).or_insert_with(|| {
            let endpoint = Arc::new(Endpoint {
                ucp,
                id,
                lost: OnceLock::new(),
                has_loss: self.has_loss.clone(),
            });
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
    pub(super) fn transports(&mut self, endpoint: &Endpoint) -> Vec<String> {
        let Some(handle) = self.usable(endpoint) else { return Vec::new() };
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

    pub(super) fn usable(&self, endpoint: &Endpoint) -> Option<ucp_ep_h> {
        Some(self.endpoints.get(&endpoint.id).filter(|_| endpoint.lost().is_none())?.0)
    }

    /// The kinds of memory that UCX can move, as a mask.
    pub(super) fn memory_types(&mut self) -> u64 {
        let mut attr =
            ucp_context_attr_t { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is live, and UCX fills only the field that is asked for.
        unsafe { (self.ucp().ucp_context_query)(self.context.handle, &mut attr) };
        attr.memory_types
    }

    /// Frees what lost endpoints and abandoned transfers still hold.
    pub(super) fn clean_up(&mut self) {
        self.close_endpoints(|endpoint| endpoint.lost().is_some());
        let mut orphans = std::mem::take(&mut self.orphans);
        orphans.retain_mut(|orphan| self.test(orphan).is_pending());
        self.orphans = orphans;
    }

    fn close_endpoints(&mut self, is_due: impl Fn(&Endpoint) -> bool) {
        let (op_attr_mask, flags) = (UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE);
        let (ucp, force) =
            (self.ucp(), ucp_request_param_t { op_attr_mask, flags, ..Default::default() });
        for (handle, endpoint) in self.endpoints.values_mut() {
            if !handle.is_null() && is_due(endpoint) {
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
            while let Some((_, operation)) = self.probe(0, 0) {
                self.orphans.push(operation);
            }
            if !self.progress() {
                break;
            }
        }
        self.clean_up();
        // SAFETY: nothing uses the worker again, and without it UCX touches no orphan's memory.
        unsafe {
            (self.ucp().ucp_worker_destroy)(self.handle);
            self.orphans.drain(..).for_each(|orphan| orphan.free());
        }
    }
}
