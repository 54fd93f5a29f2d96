//! The staging thread, for whole-tensor work, which would take too long under a lane's lock.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};

use super::reactor::Reactor;
use crate::base::signals::block_signals;

type Job = Box<dyn FnOnce() + Send>;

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
