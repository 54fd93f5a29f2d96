//! The thread that ends the waits of streams after a failure, and gives a lane's mappings and
//! exported memory back after their last use.
//!
//! A call ends when its work is queued, so no lane watches that work. Nor could one: the progress
//! thread may itself be inside the driver for a collective, behind the stream that is stuck.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Instant;

use parking_lot::Mutex;

use super::signal_pad::{SignalPad, Word};
use crate::base::signals::block_signals;
use crate::fault::detector::FaultEvent;
use crate::fault::timing::{IPC_CLOSE_GRACE, WATCHDOG_TICK};
use crate::fault::verdict::{Awaited, Wait};
use crate::memory::loan::Retained;
use crate::memory::stream::DeviceResult;
use crate::transport::cuda::driver::{Gpu, IpcHandle};
use crate::transport::cuda::release::unless_exiting;
use crate::transport::cuda::team::CudaTeam;

const VOID: &str = "GPU work is cut short, and its results are void";

/// The CUDA resources of one lane.
pub(super) struct IpcResources {
    pub(super) gpu: Gpu,
    pub(super) pad: Arc<SignalPad>,
    /// This rank's memory that peers may read or write, by its address.
    kept: Mutex<BTreeMap<u64, Retained>>,
    /// The GPU's addresses for the peers' memory.
    imported: Mutex<BTreeMap<(usize, IpcHandle), u64>>,
    /// The GPU's addresses for the ranks' pages.
    registered: Mutex<BTreeMap<usize, u64>>,
    is_retired: AtomicBool,
}

impl IpcResources {
    pub(super) fn new(gpu: Gpu, pad: Arc<SignalPad>) -> Self {
        let (kept, imported, registered, is_retired) = Default::default();
        Self { gpu, pad, kept, imported, registered, is_retired }
    }

    /// Keeps `memory` until no stream of this lane and no peer can use it.
    pub(super) fn keep(&self, key: u64, memory: Retained) {
        self.kept.lock().entry(key).or_insert(memory);
    }

    /// The GPU's address for the page of `owner`, which is mapped on first use.
    pub(super) fn page(&self, owner: usize) -> DeviceResult<u64> {
        let mut registered = self.registered.lock();
        if let Some(&address) = registered.get(&owner) {
            return Ok(address);
        }
        // SAFETY: the signal pad keeps the page mapped, and is dropped only after `unmap_peers`.
        let address = unsafe { self.gpu.register(self.pad.page(owner)) }?;
        Ok(*registered.entry(owner).or_insert(address))
    }

    /// The GPU's address for memory of `peer`, which is opened on first use.
    pub(super) fn import(&self, peer: usize, handle: IpcHandle) -> DeviceResult<u64> {
        let mut imported = self.imported.lock();
        if let Some(&address) = imported.get(&(peer, handle)) {
            return Ok(address);
        }
        // Pairs with `await_importers`: the peer sees this, or this rank sees its withdrawal.
        self.pad.write_remote(peer, Word::Importing, 1);
        if self.pad.read_local(peer, Word::Withdrawn) != 0 {
            return Err("the peer has left the group".to_owned());
        }
        Ok(*imported.entry((peer, handle)).or_insert(self.gpu.import(handle)?))
    }

    /// No more work will be queued.
    pub(super) fn retire(&self) {
        self.pad.peers().for_each(|peer| self.pad.write_remote(peer, Word::Withdrawn, 1));
        self.is_retired.store(true, SeqCst);
    }

    fn is_drained(&self) -> bool {
        let is_set = |word| self.pad.read_local(self.pad.me(), word) != 0;
        self.is_retired.load(SeqCst) && is_set(Word::FirstDrained) && is_set(Word::SecondDrained)
    }

    fn awaits(&self, peer: usize) -> bool {
        self.pad.pending_waits(peer).next().is_some()
    }

    fn has_hung_up(&self, peer: usize) -> bool {
        self.pad.shm.members[peer].peer.as_ref().is_some_and(|peer| peer.has_hung_up())
    }

    /// Waits until no peer has this rank's memory open. Freeing it earlier is undefined.
    fn await_importers(&self) {
        let importers =
            || self.pad.peers().filter(|&p| self.pad.read_local(p, Word::Importing) != 0);
        let mut last_connected = Instant::now();
        while importers().next().is_some() && last_connected.elapsed() < IPC_CLOSE_GRACE {
            thread::sleep(WATCHDOG_TICK);
            if importers().any(|peer| !self.has_hung_up(peer)) {
                last_connected = Instant::now();
            }
        }
    }

    /// Satisfies every wait. A peer's GPU may still store a lower value, so this is repeated.
    fn release_streams(&self) {
        for peer in self.pad.peers() {
            self.pad
                .pending_waits(peer)
                .for_each(|(word, value)| self.pad.write_local(peer, word, value));
        }
    }

    pub(super) fn unmap_peers(&self) {
        for address in std::mem::take(&mut *self.imported.lock()).into_values() {
            clean_up(|| self.gpu.close(address));
        }
        self.pad.peers().for_each(|peer| self.pad.write_remote(peer, Word::Importing, 0));
        for owner in std::mem::take(&mut *self.registered.lock()).into_keys() {
            clean_up(|| self.gpu.unregister(self.pad.page(owner)));
        }
    }
}

fn clean_up(action: impl FnOnce() -> DeviceResult) {
    unless_exiting(|| action().unwrap_or_else(|reason| log::debug!("closing CUDA IPC: {reason}")));
}

pub(super) fn start(cuda: Weak<CudaTeam>, resources: Arc<IpcResources>) -> DeviceResult<Thread> {
    let watchdog = thread::Builder::new().name("ucc_rs-gpu".to_owned());
    let watchdog = watchdog.spawn(move || run(&cuda, &resources));
    Ok(watchdog.map_err(|error| format!("a thread cannot be started: {error}"))?.thread().clone())
}

fn run(cuda: &Weak<CudaTeam>, resources: &IpcResources) {
    block_signals();
    let (pad, mut stalls) = (&resources.pad, vec![None; resources.pad.shm.members.len()]);
    while !resources.is_drained() {
        // Closing counts as a failure too, and a rank closes only when nothing waits.
        match cuda.upgrade().as_deref().map(|cuda| (cuda, cuda.monitor.failure())) {
            Some((cuda, None)) => {
                let (lost, now) = (cuda.monitor.lost_ranks(), Instant::now());
                let wait = |peer: usize| wait_on(peer, &mut stalls[peer], cuda, resources, now);
                let peers = pad.peers().filter(|&peer| pad.read_local(peer, Word::Hello) != 0);
                if let Err(cause) = cuda.monitor.check(Vec::from_iter(peers.map(wait)), &lost, now)
                {
                    cuda.set_async_error(cause.at(VOID));
                    cuda.monitor.fail(cause);
                    continue;
                }
            }
            Some((cuda, Some(cause))) if pad.peers().any(|peer| resources.awaits(peer)) => {
                cuda.set_async_error(cause.at(VOID));
                resources.release_streams();
            }
            Some(_) => {}
            None => resources.release_streams(),
        }
        thread::park_timeout(WATCHDOG_TICK);
    }
    resources.unmap_peers();
    resources.await_importers();
    resources.kept.lock().clear();
}

/// What the streams need of `peer`. `stall` has its two counters, and since when they have stood
/// still with a stream waiting.
fn wait_on(
    peer: usize,
    stall: &mut Option<([u32; 2], Instant)>,
    cuda: &CudaTeam,
    resources: &IpcResources,
    now: Instant,
) -> Wait<'static> {
    let (rank, timeout) = (cuda.rank_of(peer), *cuda.timeout.lock());
    if !resources.awaits(peer) {
        *stall = None;
        return Wait { on: Awaited::PeerFailure(rank), since: now, timeout };
    }
    // The progress thread would report this, unless it is held up by this very stream.
    if resources.has_hung_up(peer) {
        cuda.monitor.handle(FaultEvent::HungUp(rank));
    }
    let counters = [Word::Filled, Word::Freed].map(|word| resources.pad.read_local(peer, word));
    stall.take_if(|(before, _)| *before != counters);
    Wait { on: Awaited::Peer(Some(rank)), since: stall.get_or_insert((counters, now)).1, timeout }
}
