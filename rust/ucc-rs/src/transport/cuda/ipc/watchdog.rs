//! The thread that ends the waits of streams after a failure, and frees a ring after its last use.
//!
//! A call ends when its work is queued, so no lane watches that work. Nor could one: a thread that
//! holds a lane may itself be inside the driver, behind the stream that is stuck.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Once, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::signal_pad::{SignalPad, Word};
use crate::base::signals::block_signals;
use crate::fault::detector::FaultEvent;
use crate::fault::timing::WATCHDOG_TICK;
use crate::fault::verdict::{Awaited, Wait};
use crate::memory::stream::DeviceResult;
use crate::transport::cuda::driver::{Gpu, IpcHandle};
use crate::transport::cuda::team::{CudaTeam, Usage};

/// Set when the process exits, after which the driver may be half gone.
static IS_EXITING: Mutex<bool> = Mutex::new(false);

/// The CUDA resources of one ring.
pub(super) struct IpcResources {
    pub(super) gpu: Gpu,
    pub(super) pad: Arc<SignalPad>,
    pub(super) ring: u64,
    /// The peers' rings.
    imported: Mutex<Vec<(usize, u64)>>,
    /// The ranks whose pages the GPU has mapped.
    registered: Mutex<Vec<usize>>,
    is_retired: AtomicBool,
    _usage: Usage,
}

impl IpcResources {
    pub(super) fn new(gpu: Gpu, pad: Arc<SignalPad>, ring: u64, usage: Usage) -> Self {
        let (imported, registered) = Default::default();
        Self { gpu, pad, ring, imported, registered, is_retired: false.into(), _usage: usage }
    }

    pub(super) fn register(&self, owner: usize) -> DeviceResult<u64> {
        // SAFETY: the signal pad keeps the page mapped, and is dropped only after `unmap_peers`.
        let address = unsafe { self.gpu.register(self.pad.page(owner)) }?;
        self.registered.lock().push(owner);
        Ok(address)
    }

    pub(super) fn import(&self, peer: usize, handle: IpcHandle) -> DeviceResult<u64> {
        // Pairs with `is_ring_in_use`: either the peer sees this, or this rank sees its withdrawal.
        self.pad.write_remote(peer, Word::Importing, 1);
        let imported = match self.pad.read_local(peer, Word::Withdrawn) {
            0 => self.gpu.import(handle),
            _ => Err("the peer has left the group".to_owned()),
        };
        imported
            .inspect(|&address| self.imported.lock().push((peer, address)))
            .inspect_err(|_| self.pad.write_remote(peer, Word::Importing, 0))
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

    fn is_ring_in_use(&self) -> bool {
        let is_user =
            |peer| self.pad.read_local(peer, Word::Importing) != 0 && !self.has_hung_up(peer);
        self.pad.peers().any(is_user)
    }

    /// Satisfies every wait. A peer's GPU may still store a lower value, so this is repeated.
    fn release_streams(&self) {
        for peer in self.pad.peers() {
            self.pad
                .pending_waits(peer)
                .for_each(|(word, value)| self.pad.write_local(peer, word, value));
        }
    }

    fn unmap_peers(&self) {
        for (peer, address) in self.imported.lock().drain(..) {
            clean_up(|| self.gpu.close(address));
            self.pad.write_remote(peer, Word::Importing, 0);
        }
        for owner in self.registered.lock().drain(..) {
            clean_up(|| self.gpu.unregister(self.pad.page(owner)));
        }
    }

    /// For a ring that no stream and no peer has seen.
    pub(super) fn free_all(&self) {
        self.unmap_peers();
        clean_up(|| self.gpu.free(self.ring));
    }
}

fn clean_up(action: impl FnOnce() -> DeviceResult) {
    let is_exiting = IS_EXITING.lock();
    if !*is_exiting && let Err(reason) = action() {
        log::debug!("freeing a ring: {reason}");
    }
}

extern "C" fn at_exit() {
    IS_EXITING.try_lock_for(Duration::from_secs(1)).into_iter().for_each(|mut flag| *flag = true);
}

pub(super) fn start(cuda: Weak<CudaTeam>, resources: Arc<IpcResources>) -> DeviceResult<Thread> {
    static HOOK: Once = Once::new();
    // SAFETY: the function lives as long as the process, since this library is never unloaded.
    HOOK.call_once(|| _ = unsafe { libc::atexit(at_exit) });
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
                    cuda.set_async_error(&cause);
                    cuda.monitor.fail(cause);
                    continue;
                }
            }
            Some((cuda, Some(cause))) if pad.peers().any(|peer| resources.awaits(peer)) => {
                cuda.set_async_error(cause);
                resources.release_streams();
            }
            Some(_) => {}
            None => resources.release_streams(),
        }
        thread::park_timeout(WATCHDOG_TICK);
    }
    resources.unmap_peers();
    while resources.is_ring_in_use() {
        thread::sleep(WATCHDOG_TICK);
    }
    resources.free_all();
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
