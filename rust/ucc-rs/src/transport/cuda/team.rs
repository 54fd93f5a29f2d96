//! What both lanes of a team share about GPUs.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::ipc::signal_pad::SignalPad;
use super::report::{DeviceReport, DeviceRoute, PeerChoice, RouteChoice};
use crate::base::error::Error;
use crate::base::settings::DeviceRouteSetting;
use crate::fault::roster::Roster;
use crate::memory::buffer::MemoryKind;
use crate::memory::stream::{Allocation, DeviceResult, Stream};
use crate::transport::monitor::Monitor;

pub(crate) struct CudaTeam {
    pub(crate) roster: Arc<Roster>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) setting: DeviceRouteSetting,
    /// How long a stream may wait for a peer's.
    pub(crate) timeout: Mutex<Duration>,
    /// Set before any stream is let go without its data.
    pub(crate) async_error: OnceLock<Error>,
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
    pub(crate) fn new(
        monitor: Arc<Monitor>,
        setting: DeviceRouteSetting,
        timeout: Duration,
    ) -> Self {
        let (roster, timeout) = (monitor.roster.clone(), Mutex::new(timeout));
        let (async_error, report, allocated, pads) = Default::default();
        Self { roster, monitor, setting, timeout, async_error, report, allocated, pads }
    }

    /// The rank in the team of the one with this local rank.
    pub(super) fn rank_of(&self, local_rank: usize) -> usize {
        self.monitor.control.hosts.local_ranks(self.roster.rank)[local_rank]
    }

    pub(super) fn usage(&self, kind: MemoryKind, bytes: usize) -> Usage {
        let total = &self.allocated[usize::from(kind != MemoryKind::Device)];
        total.fetch_add(bytes, Relaxed);
        Usage(total.clone(), bytes)
    }

    /// Allocates memory that counts in the report for as long as it lives.
    pub(crate) fn allocate(
        &self,
        stream: &dyn Stream,
        kind: MemoryKind,
        bytes: usize,
    ) -> DeviceResult<Allocation> {
        Ok(stream.allocate(kind, bytes)?.keeping(self.usage(kind, bytes)))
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
        Some(DeviceReport { device_memory, pinned_memory, ..report })
    }

    /// Calls whose work was queued have ended, so their callers may never ask again.
    pub(super) fn set_async_error(&self, cause: &Error) {
        if self.async_error.set(cause.at("GPU work is cut short, and its results are void")).is_ok()
        {
            self.async_error.get().inspect(|cause| log::error!("{cause}"));
        }
    }

    pub(super) fn watch(&self, pad: &Arc<SignalPad>) {
        self.pads.lock().push(Arc::downgrade(pad));
    }

    /// Whether the device has done all that peers' streams wait for. Calls end before that.
    pub(crate) fn is_flushed(&self) -> bool {
        self.pads.lock().iter().filter_map(Weak::upgrade).all(|pad| pad.is_flushed())
    }
}
