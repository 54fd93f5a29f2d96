//! The thread that sees to it that no stream waits for ever, and frees a ring after its last use.
//!
//! A call ends when its work is queued, so no lane watches that work. Nor could one: a thread that
//! holds a lane may itself be inside the driver, behind the stream that is stuck.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Once, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::signal_pad::{SignalPad, Word};
use crate::base::error::Error;
use crate::base::signals::block_signals;
use crate::context::message::{Absentee, Going};
use crate::memory::stream::DeviceResult;
use crate::team::blame::Awaited;
use crate::team::health::Health;
use crate::transport::cuda::driver::{Gpu, IpcHandle};
use crate::transport::cuda::report::Usage;

/// Trades the idle cost of the thread against how long a stream stays stuck after a fault.
const TICK: Duration = Duration::from_millis(25);

/// How long a peer's last notices get to arrive once its socket has closed.
const LAST_WORDS_TIME: Duration = Duration::from_millis(300);

/// Set when the process exits, after which the driver may be half gone.
static IS_EXITING: Mutex<bool> = Mutex::new(false);

/// All that a ring has of the driver's.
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
        self.pad.tell(peer, Word::Importing, 1);
        let imported = match self.pad.heard(peer, Word::Withdrawn) {
            0 => self.gpu.import(handle),
            _ => Err("the peer has left the group".to_owned()),
        };
        imported
            .inspect(|&address| self.imported.lock().push((peer, address)))
            .inspect_err(|_| self.pad.tell(peer, Word::Importing, 0))
    }

    /// No more work will be queued.
    pub(super) fn retire(&self) {
        self.pad.peers().for_each(|peer| self.pad.tell(peer, Word::Withdrawn, 1));
        self.is_retired.store(true, SeqCst);
    }

    fn is_drained(&self) -> bool {
        let is_set = |word| self.pad.heard(self.pad.me(), word) != 0;
        self.is_retired.load(SeqCst) && is_set(Word::FirstDrained) && is_set(Word::SecondDrained)
    }

    fn has_hung_up(&self, peer: usize) -> bool {
        self.pad.shm.members[peer].peer.as_ref().is_some_and(|peer| peer.has_hung_up())
    }

    fn is_ring_in_use(&self) -> bool {
        let is_user = |peer| self.pad.heard(peer, Word::Importing) != 0 && !self.has_hung_up(peer);
        self.pad.peers().any(is_user)
    }

    /// Satisfies every wait. A peer's GPU may still store a lower value, so this is repeated.
    fn release_streams(&self) {
        for peer in self.pad.peers() {
            self.pad.pending_waits(peer).for_each(|(word, value)| self.pad.note(peer, word, value));
        }
    }

    fn unmap_peers(&self) {
        for (peer, address) in self.imported.lock().drain(..) {
            clean_up(|| self.gpu.close(address));
            self.pad.tell(peer, Word::Importing, 0);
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

pub(super) fn start(health: Weak<Health>, resources: Arc<IpcResources>) -> DeviceResult<Thread> {
    static HOOK: Once = Once::new();
    // SAFETY: the function lives as long as the process, since this library is never unloaded.
    HOOK.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let watchdog = thread::Builder::new().name("ucc_rs-gpu".to_owned());
    let watchdog = watchdog.spawn(move || run(&health, &resources));
    Ok(watchdog.map_err(|error| format!("a thread cannot be started: {error}"))?.thread().clone())
}

fn run(health: &Weak<Health>, resources: &IpcResources) {
    block_signals();
    let mut watches = Vec::from_iter(resources.pad.peers().map(Watch::new));
    while !resources.is_drained() {
        // Closing counts as a failure too, and a rank closes only when nothing waits.
        match health.upgrade().as_deref().map(|health| (health, health.failure())) {
            Some((health, None)) => {
                if let Some(cause) = watches.iter_mut().find_map(|w| w.fault(health, resources)) {
                    health.devices.set_async_error(&cause);
                    health.fail(cause);
                    continue;
                }
            }
            Some((health, Some(cause))) => {
                if resources
                    .pad
                    .peers()
                    .any(|peer| resources.pad.pending_waits(peer).next().is_some())
                {
                    health.devices.set_async_error(cause);
                    resources.release_streams();
                }
            }
            None => resources.release_streams(),
        }
        thread::park_timeout(TICK);
    }
    resources.unmap_peers();
    while resources.is_ring_in_use() {
        thread::sleep(TICK);
    }
    resources.free_all();
}

/// What the watchdog remembers of one peer.
struct Watch {
    peer: usize,
    /// The peer's two counters, and since when they have stood still with a stream waiting.
    stalled: Option<([u32; 2], Instant)>,
    hung_up: Option<Instant>,
}

impl Watch {
    fn new(peer: usize) -> Self {
        Self { peer, stalled: None, hung_up: None }
    }

    fn fault(&mut self, health: &Health, resources: &IpcResources) -> Option<Error> {
        let (pad, peer) = (&resources.pad, self.peer);
        if pad.heard(peer, Word::Hello) == 0 {
            return None;
        }
        let rank = health.contacts.hosts.local_ranks(health.roster.rank)[peer];
        let absentee = health.absentees().into_iter().find(|absentee| absentee.rank == rank);
        let is_owed = pad.pending_waits(peer).next().is_some();
        if let Some(absentee) = absentee {
            // A rank whose team has failed lets its streams run on, with whatever data they have.
            let has_failed = matches!(&absentee.going, Going::Left(left) if left.cause.is_some());
            return (is_owed || has_failed).then(|| health.explain(&absentee));
        }
        if !is_owed {
            self.stalled = None;
            return None;
        }
        // The progress thread would say so, unless it is held up by this very stream.
        if resources.has_hung_up(peer)
            && self.hung_up.get_or_insert_with(Instant::now).elapsed() >= LAST_WORDS_TIME
        {
            return Some(health.explain(&Absentee { rank, going: Going::Died }));
        }
        let counters = [Word::Filled, Word::Freed].map(|word| pad.heard(peer, word));
        self.stalled.take_if(|(before, _)| *before != counters);
        let (_, since) = self.stalled.get_or_insert_with(|| (counters, Instant::now()));
        let timeout = *health.devices.timeout.lock();
        health.timed_out(
            timeout,
            since.elapsed().checked_sub(timeout)?,
            Awaited::Message(Some(rank)),
        )
    }
}
