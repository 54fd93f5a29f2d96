//! Work that must not run under a lane's lock: copying a whole tensor, which takes long, and calling
//! a device's driver, which may block until the device is idle.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};

use super::reactor::Reactor;
use crate::base::signals::block_signals;

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static SCOPE: Cell<ScopeState> = const { Cell::new(ScopeState::Outside) };
    /// The queue whose jobs this thread runs when its [`CallerScope`] ends.
    static CLAIMED: RefCell<Option<Arc<Offload>>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ScopeState {
    Outside,
    Inside,
    HasJobs,
}

/// Marks a thread of the user's that drives a lane. Dropping it runs the jobs that the lane has left
/// to that thread, so it must outlive the lane's lock.
pub(super) struct CallerScope(ScopeState);

impl CallerScope {
    #[inline]
    pub(super) fn enter() -> Self {
        Self(SCOPE.replace(ScopeState::Inside))
    }

    #[inline]
    pub(super) fn has_jobs(&self) -> bool {
        SCOPE.get() == ScopeState::HasJobs
    }
}

impl Drop for CallerScope {
    #[inline]
    fn drop(&mut self) {
        if SCOPE.replace(self.0) == ScopeState::HasJobs {
            CLAIMED.take().inspect(|offload| offload.serve());
        }
    }
}

/// Runs jobs one after another. The thread lives only while there are any, since starting one
/// costs little beside such a job.
#[derive(Default)]
pub(crate) struct Offload {
    state: Mutex<State>,
    went_idle: Condvar,
    /// Woken after each job, so that the job's lane is polled.
    reactor: Weak<Reactor>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    is_busy: bool,
    thread: Option<JoinHandle<()>>,
}

impl Offload {
    pub(crate) fn new(reactor: Weak<Reactor>) -> Self {
        Self { reactor, ..Self::default() }
    }

    /// As [`Offload::submit`], but a thread that posts or waits runs the job itself, once it has
    /// unlocked its lane.
    pub(crate) fn submit_to_caller(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        if SCOPE.get() != ScopeState::Inside {
            return self.submit(job);
        }
        let mut state = self.state.lock();
        state.jobs.push_back(Box::new(job));
        if !std::mem::replace(&mut state.is_busy, true) {
            CLAIMED.set(Some(self.clone()));
            SCOPE.set(ScopeState::HasJobs);
        }
    }

    pub(crate) fn submit(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        state.jobs.push_back(Box::new(job));
        if std::mem::replace(&mut state.is_busy, true) {
            return;
        }
        let offload = self.clone();
        let started = thread::Builder::new().name("ucc_rs-staging".to_owned()).spawn(move || {
            block_signals();
            offload.serve();
        });
        state.thread = started.ok();
        // With no thread, run the job here: delaying other calls is better than failing this one.
        if state.thread.is_none() {
            drop(state);
            self.serve();
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        !self.state.lock().is_busy
    }

    /// Returns when all jobs have run, and the thread has ended.
    pub(crate) fn join(&self) {
        let mut state = self.state.lock();
        self.went_idle.wait_while(&mut state, |state| state.is_busy);
        let thread = state.thread.take();
        drop(state);
        _ = thread.map(JoinHandle::join);
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        while let Some(job) = state.jobs.pop_front() {
            drop(state);
            // A job that panics drops its call, and dropping a call ends it with an error.
            _ = catch_unwind(AssertUnwindSafe(job));
            self.reactor.upgrade().inspect(|reactor| reactor.wake());
            state = self.state.lock();
        }
        state.is_busy = false;
        self.went_idle.notify_all();
    }
}
