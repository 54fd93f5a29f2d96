//! What both lanes of a team share about GPUs.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::ipc::signal_pad::SignalPad;
use super::pool::Pool;
use super::release::freed_later;
use super::report::{
    DeviceReport, DeviceRoute, FORCED, NOT_NVIDIA, PASSED_SELF_TEST, PeerChoice, RouteChoice,
};
use crate::base::error::Error;
use crate::base::settings::{DeviceRouteSetting, Settings};
use crate::fault::roster::Roster;
use crate::memory::buffer::MemoryKind;
use crate::memory::stream::{Allocation, DeviceResult, Stream};
use crate::transport::monitor::Monitor;

pub(crate) struct CudaTeam {
    pub(crate) roster: Arc<Roster>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) setting: DeviceRouteSetting,
    send_pool_bytes: usize,
    /// The pool of the first device that this team has sent from.
    send_pool: OnceLock<Weak<Pool>>,
    /// How many sends have ended for their callers, and have not been delivered.
    pub(crate) pooled_sends: AtomicUsize,
    /// How long a stream may wait for a peer's.
    pub(crate) timeout: Mutex<Duration>,
    /// Set before any stream is let go without its data, and when a pooled send fails.
    pub(crate) async_error: OnceLock<Error>,
    /// Set by the first job for a message that fails. Later ones do nothing.
    pub(crate) job_error: OnceLock<Error>,
    /// `None` until the first call on a device.
    report: Mutex<Option<DeviceReport>>,
    /// Device memory, and then pinned memory.
    allocated: [Arc<AtomicUsize>; 2],
    pads: Mutex<Vec<Weak<SignalPad>>>,
}

/// Counts some bytes as allocated until it is dropped.
pub(super) struct Usage(Arc<AtomicUsize>, usize);

impl Drop for Usage {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl CudaTeam {
    pub(crate) fn new(monitor: Arc<Monitor>, settings: &Settings, timeout: Duration) -> Self {
        let (roster, timeout) = (monitor.roster.clone(), Mutex::new(timeout));
        let (setting, send_pool_bytes) = (settings.device_route, settings.send_pool_bytes);
        let (send_pool, pooled_sends, async_error, job_error, report, allocated, pads) =
            Default::default();
        Self {
            roster,
            monitor,
            setting,
            send_pool_bytes,
            send_pool,
            pooled_sends,
            timeout,
            async_error,
            job_error,
            report,
            allocated,
            pads,
        }
    }

    pub(crate) fn send_pool(&self, device: &str) -> Arc<Pool> {
        let pool = Pool::for_sends(device, self.send_pool_bytes);
        self.send_pool.get_or_init(|| Arc::downgrade(&pool));
        pool
    }

    /// The rank in the team of the one with this local rank.
    pub(crate) fn rank_of(&self, local_rank: usize) -> usize {
        self.monitor.control.hosts.local_ranks(self.roster.rank)[local_rank]
    }

    pub(super) fn usage(&self, kind: MemoryKind, bytes: usize) -> Usage {
        let total = &self.allocated[usize::from(kind != MemoryKind::Device)];
        total.fetch_add(bytes, Relaxed);
        Usage(total.clone(), bytes)
    }

    /// Allocates memory that counts in the report for as long as it lives, and may be dropped anywhere.
    pub(crate) fn allocate(
        &self,
        stream: &dyn Stream,
        kind: MemoryKind,
        bytes: usize,
    ) -> DeviceResult<Allocation> {
        Ok(freed_later(stream.allocate(kind, bytes)?).keeping(self.usage(kind, bytes)))
    }

    pub(crate) fn count(&self, route: DeviceRoute, bytes: usize) {
        let mut report = self.report.lock();
        let traffic = report.get_or_insert_default().routes.entry(route).or_default();
        traffic.calls += 1;
        traffic.bytes += bytes as u64;
    }

    pub(crate) fn record_collective(&self, route: DeviceRoute, reason: &str, bytes: usize) {
        self.count(route, bytes);
        let choice = RouteChoice { route, reason: reason.to_owned() };
        self.report.lock().get_or_insert_default().collectives = Some(choice);
    }

    /// Records what a self-test with a peer has found. The first that falls back is a warning,
    /// unless that is what the user has asked for, or all that the device can do.
    pub(crate) fn record_self_test(&self, peer: usize, found: Result<DeviceRoute, &str>) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let (route, reason) =
            found.map_or_else(|why| (DeviceRoute::Staged, why), |r| (r, PASSED_SELF_TEST));
        let is_expected = found.is_ok() || [NOT_NVIDIA, FORCED].iter().any(|r| reason.ends_with(r));
        let label = self.roster.label(peer);
        if is_expected || HAS_WARNED.swap(true, Relaxed) {
            log::info!("device route to {label}: {route:?}, as {reason}");
        } else {
            log::warn!(
                "GPU tensors for {label} are staged through pinned memory, which is slower, as \
                 {reason}. UCC_RS_DEVICE_ROUTE=staged asks for that, and ends this warning."
            );
        }
        self.record_peer(peer, route, reason, true);
    }

    /// Records the route to a peer. A `tested` route replaces what was there.
    pub(crate) fn record_peer(&self, rank: usize, route: DeviceRoute, reason: &str, tested: bool) {
        let mut report = self.report.lock();
        let peers = &mut report.get_or_insert_default().peers;
        let choice = || PeerChoice { rank, route, reason: reason.to_owned() };
        match peers.binary_search_by_key(&rank, |peer| peer.rank) {
            Ok(at) if tested => peers[at] = choice(),
            Ok(_) => {}
            Err(at) => peers.insert(at, choice()),
        }
    }

    pub(crate) fn report(&self) -> Option<DeviceReport> {
        let [device_memory, pinned_memory] = self.allocated.each_ref().map(|n| n.load(Relaxed));
        let report = self.report.lock().clone()?;
        let send_pool = self.send_pool.get().and_then(Weak::upgrade).map(|pool| pool.report());
        Some(DeviceReport { device_memory, pinned_memory, send_pool, ..report })
    }

    /// Calls whose work was queued have ended, so their callers may never ask again.
    pub(crate) fn set_async_error(&self, cause: Error) {
        if self.async_error.set(cause).is_ok() {
            self.async_error.get().inspect(|cause| log::error!("{cause}"));
        }
    }

    pub(super) fn watch(&self, pad: &Arc<SignalPad>) {
        self.pads.lock().push(Arc::downgrade(pad));
    }

    /// Whether the peers have all that they need of calls that have ended.
    pub(crate) fn is_flushed(&self) -> bool {
        self.pooled_sends.load(Relaxed) == 0
            && self.pads.lock().iter().filter_map(Weak::upgrade).all(|pad| pad.is_flushed())
    }
}
