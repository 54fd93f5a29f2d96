//! A queue of calls that one thread at a time drives.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::offload::CallerScope;
use super::preemptions::Preemptions;
use super::reactor::{DelayedWake, Reactor};
use super::sleep_word::SleepWord;
use super::wait_policy::WaitPolicy;
use crate::base::error::{Error, Result, panic_error};
use crate::base::fork::ForkGuard;

/// If more than this lies between two polls of a blocked lane, another thread has had the core.
/// That time has cost nothing, so it does not count towards going to sleep.
const LONGEST_POLL: Duration = Duration::from_micros(20);

/// Who drives a call that has just been posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The caller waits for it next, so the progress thread is left asleep.
    Blocking,
    /// The progress thread, until somebody waits.
    Background,
}

/// A call that has not ended.
pub(crate) struct Pending {
    pub(crate) name: String,
    /// What it does or waits behind, to follow its name and its group.
    pub(crate) note: String,
    pub(crate) needs: Needs,
    pub(crate) posted: Instant,
    /// When its data last moved. `None` while it is not its turn, or while it moves.
    pub(crate) blocked_since: Option<Instant>,
    /// When the program began to wait for it, or for a call that is queued behind it.
    pub(crate) waited_since: Option<Instant>,
}

/// Who must act for a call to end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Needs {
    /// Each rank must post the collective with this number.
    Everyone(u64),
    /// This rank of the team.
    Peer(usize),
    AnyPeer,
    ThisRank,
}

impl Pending {
    /// Follows the name of a call while the staging thread works on it.
    pub(crate) const STAGING: &str = ", whose tensors it is copying or adding up";
}

/// What one poll achieved, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    /// No call is pending.
    Idle,
    /// Waiting for a peer, which rings the doorbell if that is set.
    Blocked,
    /// Waiting for something that rings no doorbell.
    Polling,
    /// Waiting for a device, which rings no doorbell, while data could flow as soon as it is done.
    AwaitingDevice,
    /// Some work was done, and more may be possible at once.
    Advanced,
}

/// The calls of a lane, and the logic that carries them out.
pub(crate) trait Driver: Send {
    /// Does a bounded amount of work. An error fails the team.
    fn advance(&mut self) -> Result<Progress>;

    fn is_idle(&self) -> bool;

    /// True if no peer waits on the pending calls, so that the progress thread need not be woken.
    fn can_defer(&self) -> bool {
        self.is_idle()
    }

    /// Asks the peers to wake the progress thread when they write, or stops asking.
    fn set_doorbell(&mut self, wanted: bool);

    /// Where a peer on this host wakes a waiting thread. `None` once the team has failed.
    fn sleep_word(&self) -> Option<SleepWord>;

    /// Whether a peer last ran on this thread's CPU. Spinning would then keep it from answering.
    fn is_cpu_shared(&self) -> bool;

    /// Fails the team and every pending call.
    fn fail(&mut self, cause: Error);

    /// Up to `count` calls that have not ended, the oldest first.
    fn pending(&self, count: usize) -> Vec<Pending>;
}

pub(crate) struct Lane<D: ?Sized = dyn Driver> {
    reactor: Weak<Reactor>,
    pub(crate) wait_policy: WaitPolicy,
    pub(super) fork_guard: ForkGuard,
    /// The threads in [`Lane::wait`]. The last to leave hands the lane to the progress thread.
    waiters: AtomicUsize,
    pub(crate) preemptions: Preemptions,
    /// Held by the thread that sleeps on the lane's [`SleepWord`].
    pub(super) sleeper: Mutex<()>,
    /// `None` for a lane that never uses the network. See [`Lane::leave`].
    delayed_wake: Option<Mutex<Option<DelayedWake>>>,
    driver: Mutex<D>,
}

impl<D: Driver> Lane<D> {
    pub(crate) fn new(
        driver: D,
        reactor: Weak<Reactor>,
        wait_policy: WaitPolicy,
        uses_network: bool,
    ) -> Self {
        let (fork_guard, waiters) = (ForkGuard::current(), AtomicUsize::new(0));
        let delayed_wake = uses_network.then(Mutex::default);
        let (preemptions, sleeper, driver) =
            (Preemptions::default(), Mutex::new(()), Mutex::new(driver));
        Self {
            reactor,
            wait_policy,
            fork_guard,
            waiters,
            preemptions,
            sleeper,
            delayed_wake,
            driver,
        }
    }
}

impl<D: Driver + ?Sized> Lane<D> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, D> {
        self.driver.lock()
    }

    /// Adds a call to the driver, and starts it.
    pub(crate) fn post<T>(&self, mode: Mode, add: impl FnOnce(&mut D) -> T) -> T {
        let _scope = CallerScope::enter();
        let mut driver = self.lock();
        let added = add(&mut driver);
        poll(&mut *driver);
        if mode == Mode::Background && !driver.can_defer() {
            self.leave(driver);
        }
        added
    }

    /// Drives the lane until `is_done`, or until it is time to sleep or to give up. A thread that
    /// `has_slept` spins again only if the lane advances.
    pub(super) fn wait(
        &self,
        is_done: impl Fn() -> bool,
        deadline: Option<Instant>,
        has_slept: bool,
    ) {
        loop {
            let scope = CallerScope::enter();
            self.drive(|| is_done() || scope.has_jobs(), &is_done, deadline, has_slept);
            // A job may block, so it runs only now that the progress thread has the lane.
            let has_jobs = scope.has_jobs();
            drop(scope);
            if !has_jobs || is_done() {
                return;
            }
        }
    }

    fn drive(
        &self,
        must_stop: impl Fn() -> bool,
        is_done: impl Fn() -> bool,
        deadline: Option<Instant>,
        mut has_slept: bool,
    ) {
        self.waiters.fetch_add(1, SeqCst);
        self.replace_delayed_wake(None);
        let (mut blocked, mut last_poll) = (Duration::ZERO, None);
        let mut is_cpu_shared = false;
        while !must_stop() {
            let progress = self.driver.try_lock().map(|mut driver| {
                driver.set_doorbell(false);
                let progress = poll(&mut *driver);
                is_cpu_shared = progress == Progress::Blocked && driver.is_cpu_shared();
                progress
            });
            if must_stop() {
                break;
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                break;
            }
            if progress == Some(Progress::Advanced) {
                (blocked, last_poll, has_slept) = (Duration::ZERO, None, false);
                continue;
            }
            let policy = self.wait_policy.adapt(is_cpu_shared, self.preemptions.is_recent(now));
            blocked += (now - last_poll.replace(now).unwrap_or(now)).min(LONGEST_POLL);
            if has_slept || !policy.idle(blocked) {
                break;
            }
            if policy.yields(blocked) {
                self.preemptions.note_yield(now);
            }
        }
        if self.waiters.fetch_sub(1, SeqCst) == 1 {
            if is_done() { self.leave(self.lock()) } else { self.hand_over(self.lock()) }
        }
    }

    /// Polls the lane once, unless another thread is doing so.
    pub(super) fn test(&self) {
        let _scope = CallerScope::enter();
        if let Some(driver) = self.driver.try_lock() {
            self.hand_over(driver);
        }
    }

    /// The caller returns to its program, which often waits next: `dist.send` is a post and a wait.
    /// On the network, a progress thread that was woken at once would compete with that wait for the
    /// core and for the worker, and would read ahead of its receives. So there it is woken later.
    fn leave(&self, driver: MutexGuard<'_, D>) {
        if self.delayed_wake.is_none() {
            self.hand_over(driver);
        } else if !driver.is_idle() && self.waiters.load(SeqCst) == 0 {
            self.replace_delayed_wake(self.reactor.upgrade().map(|reactor| reactor.wake_later()));
        }
    }

    fn replace_delayed_wake(&self, new: Option<DelayedWake>) {
        if let Some(slot) = &self.delayed_wake
            && let Some(old) = std::mem::replace(&mut *slot.lock(), new)
            && let Some(reactor) = self.reactor.upgrade()
        {
            reactor.cancel(old);
        }
    }

    /// Leaves what is pending to the progress thread, which is woken only if it has work now.
    fn hand_over(&self, mut driver: MutexGuard<'_, D>) {
        if driver.is_idle() || self.waiters.load(SeqCst) > 0 {
            return;
        }
        let progress = arm(&mut *driver);
        let has_work = progress >= Progress::Polling && !driver.is_idle();
        drop(driver);
        if has_work && let Some(reactor) = self.reactor.upgrade() {
            reactor.wake();
        }
    }

    /// One poll by the progress thread, which skips a lane that another thread is driving.
    pub(crate) fn poll_in_background(&self) -> Progress {
        self.if_no_waiter(|driver| {
            driver.set_doorbell(false);
            poll(driver)
        })
    }

    /// The progress thread's last poll before it sleeps.
    pub(crate) fn arm(&self) -> Progress {
        self.if_no_waiter(|driver| if driver.is_idle() { Progress::Idle } else { arm(driver) })
    }

    fn if_no_waiter(&self, action: impl FnOnce(&mut D) -> Progress) -> Progress {
        if self.waiters.load(SeqCst) > 0 {
            return Progress::Idle;
        }
        let mut driver = self.lock();
        let progress = action(&mut driver);
        // A thread that wants to post goes first.
        MutexGuard::unlock_fair(driver);
        progress
    }
}

/// Sets the doorbell and polls once more, to catch a write that came just before it was set.
fn arm(driver: &mut (impl Driver + ?Sized)) -> Progress {
    driver.set_doorbell(true);
    let progress = poll(driver);
    if driver.is_idle() {
        driver.set_doorbell(false);
    }
    progress
}

/// Advances a driver. Unwinding means that memory ran out, or a bug, and the calls must still end.
pub(crate) fn poll(driver: &mut (impl Driver + ?Sized)) -> Progress {
    let advanced = catch_unwind(AssertUnwindSafe(|| driver.advance()));
    advanced.unwrap_or_else(|panic| Err(panic_error(panic))).unwrap_or_else(|cause| {
        driver.fail(cause);
        Progress::Idle
    })
}
