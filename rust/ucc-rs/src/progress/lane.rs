//! A queue of calls that one thread at a time drives.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::Patience;
use crate::context::{Generation, Hub, Pending};
use crate::{Error, ErrorKind, Mode};

/// What one poll achieved, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    /// No call is pending.
    Idle,
    /// Waiting for a peer, which rings the bell if that is set.
    Blocked,
    /// Waiting for something that rings no bell.
    Polling,
    /// Some work was done, and more may be possible at once.
    Advanced,
}

/// The calls of a lane, and the logic that carries them out.
pub(crate) trait Driver: Send {
    /// Does a bounded amount of work.
    fn poll(&mut self) -> Progress;

    fn is_idle(&self) -> bool;

    /// Whether nobody is held up if the pending calls lie until they are asked about, or until the
    /// background thread's next round.
    fn can_lie(&self) -> bool {
        self.is_idle()
    }

    /// Asks the peers to wake the background thread when they write, or stops asking.
    fn set_bell(&mut self, wanted: bool);

    /// Fails the team and every pending call.
    fn fail(&mut self, cause: Error);

    /// The calls that have not ended, the oldest first.
    fn pending(&self) -> Vec<Pending>;

    /// The first of those, without the cost of naming all.
    fn oldest(&self) -> Option<Pending>;
}

pub(crate) struct Lane<D: ?Sized = dyn Driver> {
    hub: Weak<Hub>,
    patience: Patience,
    pub(super) generation: Generation,
    /// The threads in [`Lane::attend`]. The last to leave hands the lane to the background thread.
    waiters: AtomicUsize,
    driver: Mutex<D>,
}

impl<D: Driver> Lane<D> {
    pub(crate) fn new(driver: D, hub: Weak<Hub>, patience: Patience) -> Self {
        let (generation, waiters) = (Generation::current(), AtomicUsize::new(0));
        Self { hub, patience, generation, waiters, driver: Mutex::new(driver) }
    }
}

impl<D: Driver + ?Sized> Lane<D> {
    pub(crate) fn patience(&self) -> Patience {
        self.patience
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, D> {
        self.driver.lock()
    }

    pub(crate) fn pending(&self) -> Vec<Pending> {
        self.lock().pending()
    }

    /// Adds a call to the driver, and starts it.
    pub(crate) fn post<T>(&self, mode: Mode, add: impl FnOnce(&mut D) -> T) -> T {
        let mut driver = self.lock();
        let added = add(&mut driver);
        poll(&mut *driver);
        if mode == Mode::Background && !driver.can_lie() {
            self.hand_over(driver);
        }
        added
    }

    /// Drives the lane until `is_done`, or until it is time to sleep or to give up.
    pub(super) fn attend(&self, is_done: impl Fn() -> bool, deadline: Option<Instant>) {
        self.waiters.fetch_add(1, SeqCst);
        let mut blocked_since = None;
        while !is_done() {
            let progress = self.driver.try_lock().map(|mut driver| {
                driver.set_bell(false);
                poll(&mut *driver)
            });
            if is_done() {
                break;
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                break;
            }
            if progress == Some(Progress::Advanced) {
                blocked_since = None;
            } else if !self.patience.bide(now - *blocked_since.get_or_insert(now)) {
                break;
            }
        }
        if self.waiters.fetch_sub(1, SeqCst) == 1 {
            self.hand_over(self.lock());
        }
    }

    /// Drives the lane one step, unless another thread is doing so.
    pub(super) fn nudge(&self) {
        if let Some(driver) = self.driver.try_lock() {
            self.hand_over(driver);
        }
    }

    /// Leaves what is pending to the background thread, which is woken only if it has work now.
    fn hand_over(&self, mut driver: MutexGuard<'_, D>) {
        if driver.is_idle() || self.waiters.load(SeqCst) > 0 {
            return;
        }
        let progress = rest(&mut *driver);
        let has_work = progress >= Progress::Polling && !driver.is_idle();
        drop(driver);
        if has_work && let Some(hub) = self.hub.upgrade() {
            hub.kick();
        }
    }

    /// One step by the background thread. To it, a lane that has a waiter is idle.
    pub(crate) fn drive_unattended(&self) -> Progress {
        self.if_unattended(|driver| {
            driver.set_bell(false);
            poll(driver)
        })
    }

    /// The background thread's last step before it sleeps.
    pub(crate) fn rest(&self) -> Progress {
        self.if_unattended(|driver| if driver.is_idle() { Progress::Idle } else { rest(driver) })
    }

    fn if_unattended(&self, step: impl FnOnce(&mut D) -> Progress) -> Progress {
        if self.waiters.load(SeqCst) > 0 {
            return Progress::Idle;
        }
        let mut driver = self.lock();
        let progress = step(&mut driver);
        // A thread that wants to post goes first.
        MutexGuard::unlock_fair(driver);
        progress
    }
}

/// Sets the bell and looks once more, so that nothing written in between is slept through.
fn rest(driver: &mut (impl Driver + ?Sized)) -> Progress {
    driver.set_bell(true);
    let progress = poll(driver);
    if driver.is_idle() {
        driver.set_bell(false);
    }
    progress
}

/// Unwinding means that memory ran out, or a bug. The calls must still end.
fn poll(driver: &mut (impl Driver + ?Sized)) -> Progress {
    catch_unwind(AssertUnwindSafe(|| driver.poll())).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        let message = format!("internal error in ucc_rs: {text}. Please report it.");
        let bug = Error::new(ErrorKind::System, message);
        driver.fail(panic.downcast_ref::<Error>().cloned().unwrap_or(bug));
        Progress::Idle
    })
}
