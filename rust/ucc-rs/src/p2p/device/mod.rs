//! Messages of which one end, or both, is in device memory.
//!
//! **No peer depends on GPU work that is queued later than the call that posts it.** Beside NCCL
//! such work may never run, because NCCL's kernel spins while it waits for that same peer. So a send
//! queues its copy into the pool as it is posted, and from there the host alone moves it on.
//!
//! **The lane never calls the driver**, which may block until the GPU is idle. It learns of the GPU's
//! progress from fences, and leaves all else to jobs, which run in order and under no lock.
//!
//! A message is a series of chunks. The sender announces each with [`Frame::Ready`]. The receiver
//! either copies it by CUDA IPC, or pulls it once it has room. A peer therefore never waits behind
//! a chunk that some GPU has yet to produce.

pub(super) mod pair;
mod posting;
mod receive;
mod routes;
mod self_test;
mod send;

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use self::receive::{Announced, DeviceReceive};
use self::routes::Routes;
use self::send::DeviceSend;
use super::frame::Frame;
use crate::base::error::panic_error;
use crate::memory::buffer::Scratch;
use crate::memory::stream::DeviceResult;
use crate::transport::LaneKind;
use crate::transport::cuda::ipc::messages::IpcMessages;
use crate::transport::cuda::message_stream::MessageStream;
use crate::transport::cuda::pool::Pool;
use crate::transport::shm::team::ShmTeam;
use crate::transport::team::TeamState;
use crate::transport::ucx::device_link::DeviceLink;

/// What a transfer needs if its memory, or its peer's, is on a device.
pub(crate) enum DeviceTransfer {
    Send(DeviceSend),
    Receive(DeviceReceive),
}

/// The frames for a peer that are still to be written, with their payloads.
pub(super) type Outbox = VecDeque<(Frame, Scratch)>;

/// The result of a job, once that has run.
type Pending<T> = Arc<OnceLock<T>>;

/// What the lane, its jobs and the threads that post share.
pub(crate) struct Devices {
    state: Arc<TeamState>,
    ipc: IpcMessages,
    routes: Routes,
    /// The first device that was used. Only its tensors leave or arrive without staging.
    home: OnceLock<String>,
    home_receiver: OnceLock<Arc<MessageStream>>,
    /// By stream, and by device. Only threads that post lock these.
    streams: Mutex<BTreeMap<usize, Arc<MessageStream>>>,
    pools: Mutex<BTreeMap<String, Arc<Pool>>>,
}

impl Devices {
    pub(super) fn new(state: Arc<TeamState>, shm: Arc<ShmTeam>) -> Self {
        let (ipc, routes) =
            (IpcMessages::new(state.cuda.clone(), shm), Routes::new(state.cuda.clone()));
        let (home, home_receiver, streams, pools) = Default::default();
        Self { state, ipc, routes, home, home_receiver, streams, pools }
    }

    fn is_home(&self, stream: &MessageStream) -> bool {
        *self.home.get_or_init(|| stream.device.clone()) == stream.device
    }

    /// The number that CUDA IPC knows `peer` by, if it is on this host.
    fn local_rank(&self, peer: usize) -> Option<usize> {
        self.state.monitor.control.hosts.local_peer(self.state.roster.rank, peer)
    }

    /// The link to `peer`, if it is on another host.
    fn link(&self, peer: usize) -> Option<DeviceLink> {
        let ucx = self.state.monitor.control.ucx_to(peer)?;
        Some(DeviceLink::new(ucx.clone(), LaneKind::Messages, peer))
    }

    /// Leaves `job` to a thread that holds no lock. An error fails the team.
    fn submit<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Self) -> DeviceResult<T> + Send + 'static,
    ) -> Pending<T> {
        let (devices, pending) = (self.clone(), Pending::default());
        let result = pending.clone();
        self.state.device_jobs.submit_to_caller(move || {
            let TeamState { cuda, monitor, roster, .. } = &*devices.state;
            if cuda.job_error.get().is_none() {
                let ended = catch_unwind(AssertUnwindSafe(|| job(&devices))).map_err(panic_error);
                match ended.and_then(|ended| ended.map_err(|reason| roster.system_error(reason))) {
                    Ok(value) => _ = result.set(value),
                    Err(error) => _ = cuda.job_error.set(monitor.fail(error).clone()),
                }
            }
        });
        pending
    }
}
