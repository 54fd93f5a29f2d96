//! A UCX worker and its endpoints, behind safe calls.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use ucc_sys::ucp::*;

use super::config::{UcpContext, check};
use super::endpoint::{Endpoint, Shared};
use super::liveness::address::Address as LivenessAddress;
use super::liveness::{Finding, Liveness};
use super::operation::Operation;
use super::resources::Resource;
use crate::base::error::Result;
use crate::base::id::ProcessId;
use crate::progress::reactor::Reactor;

/// All that a peer needs to connect. Outside this file it is opaque bytes.
#[derive(Serialize, Deserialize)]
struct Address<'a> {
    ucx: &'a [u8],
    liveness: Option<LivenessAddress>,
}

/// The newest endpoint to a process.
struct Peer {
    /// Null if the endpoint could not be made, or has been closed.
    handle: ucp_ep_h,
    endpoint: Arc<Endpoint>,
    /// Whether the process is known to have ended, so that a new endpoint would not help.
    has_ended: bool,
}

extern "C" fn on_error(endpoint: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: this is the argument given in `create`, and the worker keeps it until its own end.
    unsafe { &*endpoint.cast::<Endpoint>() }.lose(status);
}

pub(super) struct Worker {
    pub(super) handle: ucp_worker_h,
    peers: HashMap<ProcessId, Peer>,
    /// The lost endpoints that newer ones have replaced.
    replaced: Vec<Arc<Endpoint>>,
    /// Transfers of failed calls that UCX has not finished.
    pub(super) orphans: Vec<Operation>,
    shared: Arc<Shared>,
    liveness: Liveness,
    has_warned_of_tcp: bool,
    context: UcpContext,
}

// SAFETY: the worker is made in UCX's serialized mode, and `&mut self` serializes its use.
unsafe impl Send for Worker {}

impl Worker {
    /// `liveness` is called once UCX has its ports and descriptors.
    pub(super) fn new(
        context: UcpContext,
        reactor: &Arc<Reactor>,
        liveness: impl FnOnce() -> Liveness,
    ) -> Result<Self> {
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
        let (peers, replaced, orphans, has_loss, has_warned_of_tcp) = Default::default();
        let shared =
            Arc::new(Shared { ucp: context.ucp, reactor: Arc::downgrade(reactor), has_loss });
        let liveness = liveness();
        Ok(Self { handle, peers, replaced, orphans, shared, liveness, has_warned_of_tcp, context })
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
            let ucx = std::slice::from_raw_parts(attr.address.cast::<u8>(), attr.address_length);
            let address = postcard::to_stdvec(&Address { ucx, liveness: self.liveness.address() });
            (self.ucp().ucp_worker_release_address)(self.handle, attr.address);
            Ok(address.expect("an address holds only plain data"))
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
        self.shared.has_loss.load(Relaxed) && self.shared.has_loss.swap(false, Relaxed)
    }

    /// The endpoint to a process, for a team's first use of it. It is made if there is none that
    /// works, and one that cannot be made counts as lost.
    pub(super) fn connect(&mut self, id: ProcessId, address: &[u8]) -> Arc<Endpoint> {
        let generation = match self.peers.get(&id) {
            Some(peer) if peer.has_ended || peer.endpoint.lost().is_none() => {
                return peer.endpoint.clone();
            }
            Some(peer) => {
                let generation = peer.endpoint.generation + 1;
                self.replaced.push(peer.endpoint.clone());
                self.close_lost_endpoints();
                generation
            }
            None => 0,
        };
        let endpoint = Arc::new(Endpoint::new(self.shared.clone(), id, generation));
        let handle = self.create(&endpoint, address).inspect_err(|&status| endpoint.lose(status));
        let handle = handle.unwrap_or(ptr::null_mut());
        self.peers.insert(id, Peer { handle, endpoint: endpoint.clone(), has_ended: false });
        self.note_transports(&endpoint);
        endpoint
    }

    fn create(
        &mut self,
        endpoint: &Arc<Endpoint>,
        address: &[u8],
    ) -> Result<ucp_ep_h, ucs_status_t> {
        let address: Address = postcard::from_bytes(address).map_err(|_| UCS_ERR_INVALID_ADDR)?;
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.ucx.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t {
                cb: Some(on_error),
                arg: Arc::as_ptr(endpoint).cast_mut().cast(),
            },
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the address is one that a peer's worker gave, and the caller keeps `endpoint`.
        match unsafe { (self.ucp().ucp_ep_create)(self.handle, &params, &mut handle) } {
            UCS_OK => {
                address.liveness.into_iter().for_each(|at| self.liveness.watch(endpoint.id, at));
                Ok(handle)
            }
            status => Err(status),
        }
    }

    fn note_transports(&mut self, endpoint: &Endpoint) {
        let lanes = self.lanes(endpoint);
        if lanes.is_empty() {
            return;
        }
        let is_tcp = !lanes.iter().any(|lane| lane.is_rdma() || lane.is_shared_memory());
        endpoint.is_tcp.get_or_init(|| is_tcp);
        if is_tcp
            && self.context.hardware.has_rdma
            && !std::mem::replace(&mut self.has_warned_of_tcp, true)
        {
            log::warn!(
                "this host has an RDMA device, but UCX reaches another host over TCP. `ucc-rs \
                 doctor` shows the devices and the route of each link. If TCP is all that connects \
                 the hosts, set UCX_TLS=tcp, so that UCX is tuned for it."
            );
        }
    }

    /// What a connection runs over, as `tcp/eth0`.
    pub(super) fn transports(&mut self, endpoint: &Endpoint) -> Vec<String> {
        let name = |lane: &Resource| format!("{}/{}", lane.transport, lane.device);
        self.lanes(endpoint).iter().map(name).collect()
    }

    fn lanes(&mut self, endpoint: &Endpoint) -> Vec<Resource> {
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
        let text = |name| unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        let filled = entries.iter().take(attr.transports.num_entries as usize);
        let mut lanes = Vec::from_iter(filled.map(|entry| Resource {
            transport: text(entry.transport_name),
            device: text(entry.device_name),
        }));
        lanes.dedup();
        lanes
    }

    /// An endpoint that is not lost is the newest to its process.
    pub(super) fn usable(&self, endpoint: &Endpoint) -> Option<ucp_ep_h> {
        Some(self.peers.get(&endpoint.id).filter(|_| endpoint.lost().is_none())?.handle)
    }

    /// The kinds of memory that UCX can move, as a mask.
    pub(super) fn memory_types(&mut self) -> u64 {
        let mut attr =
            ucp_context_attr_t { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES, ..Default::default() };
        // SAFETY: the context is live, and UCX fills only the field that is asked for.
        unsafe { (self.ucp().ucp_context_query)(self.context.handle, &mut attr) };
        attr.memory_types
    }

    /// Handles a liveness connection that the reactor found ready.
    pub(super) fn serve_liveness(&mut self, key: u64) {
        let finding = self.liveness.serve(key, Instant::now());
        finding.into_iter().for_each(|(id, finding)| self.act_on(id, finding));
    }

    fn act_on(&mut self, id: ProcessId, finding: Finding) {
        let Some(Peer { endpoint, has_ended, .. }) = self.peers.get_mut(&id) else { return };
        match finding {
            Finding::LostEndpoint(generation) if generation < endpoint.generation => {}
            Finding::LostEndpoint(_) => endpoint.lose_because("its side of the connection failed"),
            // UCX's socket closes behind the process's last data, however slow the link is.
            Finding::Left if endpoint.is_tcp() => *has_ended = true,
            Finding::Left | Finding::Died => {
                *has_ended = true;
                endpoint.lose_because("no error yet, but its host has closed its sockets");
            }
        }
    }

    /// Makes sure that the peers of lost endpoints know, so that they too make new ones.
    pub(super) fn prepare_for_new_team(&mut self) {
        self.liveness.repeat_reports();
        self.close_lost_endpoints();
    }

    pub(super) fn awaits_loss_reports(&mut self) -> bool {
        self.liveness.awaits_reports(Instant::now())
    }

    /// Loses the endpoints of processes that have ended, and frees what lost endpoints and
    /// abandoned transfers still hold.
    pub(super) fn clean_up(&mut self) {
        for (id, finding) in self.liveness.tick(Instant::now()) {
            self.act_on(id, finding);
        }
        self.close_lost_endpoints();
        let mut orphans = std::mem::take(&mut self.orphans);
        orphans.retain_mut(|orphan| self.test(orphan).is_pending());
        self.orphans = orphans;
    }

    fn close_lost_endpoints(&mut self) {
        for peer in self.peers.values_mut() {
            if !peer.handle.is_null() && peer.endpoint.lost().is_some() {
                peer.close(self.context.ucp);
                self.liveness.report_loss(peer.endpoint.id, peer.endpoint.generation);
            }
        }
    }
}

impl Peer {
    fn close(&mut self, ucp: &Ucp) {
        let (op_attr_mask, flags) = (UCP_OP_ATTR_FIELD_FLAGS, UCP_EP_CLOSE_FLAG_FORCE);
        let force = ucp_request_param_t { op_attr_mask, flags, ..Default::default() };
        let handle = std::mem::replace(&mut self.handle, ptr::null_mut());
        if !handle.is_null() {
            // SAFETY: the handle is live and not used again. Freeing the request of a close only
            // tells UCX to release it when the close is done.
            unsafe {
                let request = (ucp.ucp_ep_close_nbx)(handle, &force);
                if ucs_ptr_status(request) == UCS_INPROGRESS {
                    (ucp.ucp_request_free)(request);
                }
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.peers.values_mut().for_each(|peer| peer.close(self.context.ucp));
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
