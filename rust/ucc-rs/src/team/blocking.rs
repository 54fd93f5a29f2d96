//! Calls that return when they have ended.
//!
//! Most short ones end within a microsecond, which is about what a request, its queue and its
//! clocks cost. So a call that finds its lane idle starts on the caller's stack, and joins the
//! queue only if its peers keep it waiting.

use std::future::{Future, ready};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::MutexGuard;

use super::Team;
use super::collectives::Collectives;
use super::dispatch::Ended;
use crate::base::error::{Result, panic_error};
use crate::call::Step;
use crate::call::owner::{NoOwner, Outcome};
use crate::memory::buffer::Buffer;
use crate::memory::intra_op::{self, ThreadPool};
use crate::order::Posted;
use crate::progress::lane::{Driver, Mode};
use crate::progress::request::{Completion, Request};
use crate::progress::task::Task;

/// How long a call waits before it asks [`BlockingCaller::is_interrupted`] again.
const WAIT_SLICE: Duration = Duration::from_millis(100);

/// The thread that makes a blocking call, and the threads that it lends.
pub trait BlockingCaller: ThreadPool {
    /// Whether it has stopped waiting, as after Ctrl-C. The team is then aborted.
    fn is_interrupted(&self) -> bool;
}

/// A collective that [`Team::try_run`] has run.
pub struct Finished {
    /// Its number in the team.
    pub sequence: u64,
    /// How it ended.
    pub result: Result<()>,
}

impl Team {
    /// Runs a collective of one step, which errors will call `name`, after those posted before it.
    #[inline]
    pub fn run(&self, name: &'static str, step: &Step<'_>) -> Result<()> {
        if let Some(finished) = self.try_run(name, step, None, None) {
            return finished.result;
        }
        // SAFETY: this function returns only once the call has ended.
        let plan = Box::new(NoOwner(Some(unsafe { step.clone().detach() })));
        self.finish(&self.post(name, plan, None, Mode::Blocking), None).map(drop)
    }

    /// The same for a call of the program that is valid and can start at once on one host.
    /// Otherwise it does nothing. `timeout` overrides the team's.
    pub fn try_run(
        &self,
        name: &'static str,
        step: &Step<'_>,
        timeout: Option<Duration>,
        caller: Option<&dyn BlockingCaller>,
    ) -> Option<Finished> {
        let (lane, state) = (&self.core.collectives, &*self.core.state);
        let mut driver = self.is_open().then(|| lane.lock())?;
        let lowered = step.lower(state.roster.rank, state.roster.size());
        let (mut dispatcher, call) = driver.skip_queue(&lowered)?;
        let (sequence, bytes) = (call.sequence, lowered.bytes());
        // Until its first round has been published, nothing else is done.
        let at_once = catch_unwind(AssertUnwindSafe(|| {
            let is_short = bytes < intra_op::SHORTEST_CALL;
            let algorithm = is_short.then(|| dispatcher.cpu.head_start(&lowered, call)).flatten();
            driver.count_skipped(name, bytes);
            algorithm.is_some_and(|algorithm| {
                let looks = if driver.is_cpu_shared() { 0 } else { lane.wait_policy.looks() };
                dispatcher.cpu.finish_at_once(algorithm, &lowered, looks)
            })
        }));
        let result = match at_once {
            Ok(true) => {
                driver.end_skipped(dispatcher);
                Ok(())
            }
            Ok(false) => {
                let task = dispatcher.run(state, &lowered, call);
                self.run_task(driver, (name, bytes), task, timeout, caller)
            }
            Err(panic) => {
                let cause = panic_error(panic);
                driver.fail(cause.clone());
                Err(cause.at(name))
            }
        };
        Some(Finished { sequence, result })
    }

    /// Polls a call that has skipped the queue while that seems worth it, and then queues it.
    #[inline(never)]
    fn run_task(
        &self,
        mut driver: MutexGuard<'_, Collectives>,
        (name, bytes): (&'static str, usize),
        task: impl Future<Output = Ended> + Send,
        timeout: Option<Duration>,
        caller: Option<&dyn BlockingCaller>,
    ) -> Result<()> {
        let (lane, mut task) = (&self.core.collectives, pin!(task));
        // A long call would keep the lane's lock from other threads.
        let polls = if bytes < intra_op::SHORTEST_CALL { lane.wait_policy.polls() } else { 0 };
        let polled = catch_unwind(AssertUnwindSafe(|| {
            let mut context = Context::from_waker(Waker::noop());
            for _ in 0..polls {
                if let Poll::Ready(ended) = task.as_mut().poll(&mut context) {
                    return Some(ended);
                }
                if driver.is_cpu_shared() {
                    break;
                }
            }
            None
        }));
        let rest: Task<Ended> = match polled {
            Ok(Some((dispatcher, Ok(())))) => {
                driver.end_skipped(dispatcher);
                return Ok(());
            }
            // The lane knows how to fail a team.
            Ok(Some(ended)) => Box::pin(ready(ended)),
            Err(panic) => Box::pin(async { resume_unwind(panic) }),
            Ok(None) => {
                type Borrowed<'a> = Pin<Box<dyn Future<Output = Ended> + Send + 'a>>;
                let rest: Borrowed<'_> = Box::pin(task.as_mut());
                // SAFETY: only the lifetime changes. The lane drops this reference to the task under
                // the lock in which it ends the call, and this function waits for that end and lock.
                unsafe { std::mem::transmute::<Borrowed<'_>, Task<Ended>>(rest) }
            }
        };
        let completion = Arc::<Completion>::default();
        let timeout = timeout.unwrap_or_else(|| *self.timeout.lock());
        let call = Posted::new(name, Some(Box::new(NoOwner(None))), timeout, &completion);
        driver.adopt(call, rest);
        drop(driver);
        let request = Request::new(lane.clone(), completion);
        let finish = || self.finish(&request, caller);
        let may_spread = bytes >= intra_op::SHORTEST_CALL && self.cores > 1;
        let outcome = match caller.filter(|c| may_spread && (2..=self.cores).contains(&c.threads()))
        {
            Some(pool) => intra_op::with_pool(pool, (&self.spreading, name), bytes, finish),
            None => finish(),
        };
        drop(lane.lock());
        outcome.map(drop)
    }

    fn finish(&self, request: &Request, caller: Option<&dyn BlockingCaller>) -> Outcome {
        while !request.wait(caller.map_or(Duration::MAX, |_| WAIT_SLICE)) {
            if caller.is_some_and(BlockingCaller::is_interrupted) {
                self.abort();
            }
        }
        request.outcome().cloned().expect("the call has ended")
    }

    /// Sends a short message on one host, if that needs no waiting. Otherwise it does nothing.
    #[inline]
    pub fn try_send(&self, data: Buffer<'_>, peer: usize, tag: u32) -> bool {
        self.is_open() && self.core.messages.lock().send_at_once(data, peer, tag)
    }

    /// Receives such a message, if it has come, or comes while a caller that `waits` spins.
    #[inline]
    pub fn try_recv(&self, data: Buffer<'_>, peer: usize, tag: u32, waits: bool) -> bool {
        let lane = &self.core.messages;
        let looks = if waits { lane.wait_policy.looks() } else { 0 };
        self.is_open() && lane.lock().receive_at_once(data, peer, tag, looks)
    }

    /// As [`Team::send`], and returns when `data` may be used again.
    pub fn run_send(&self, data: Buffer<'_>, peer: usize, tag: u32) -> Result<()> {
        if self.try_send(data, peer, tag) {
            return Ok(());
        }
        // SAFETY: this function returns only once the call has ended.
        let request =
            unsafe { self.send(data, peer, tag, Box::new(NoOwner(None)), Mode::Blocking) };
        self.finish(&request, None).map(drop)
    }

    /// As [`Team::recv`], and returns the sender's rank when `data` holds the message.
    pub fn run_recv(&self, data: Buffer<'_>, peer: Option<usize>, tag: u32) -> Result<usize> {
        if let Some(peer) = peer.filter(|&peer| self.try_recv(data, peer, tag, true)) {
            return Ok(peer);
        }
        // SAFETY: this function returns only once the call has ended.
        let request =
            unsafe { self.recv(data, peer, tag, Box::new(NoOwner(None)), Mode::Blocking) };
        Ok(self.finish(&request, None)?.expect("a receive that succeeds has a sender"))
    }
}
