//! Calls that return when they have ended.
//!
//! Most short ones end within a microsecond, which is about what a request, its queue and its
//! clocks cost. So a call that finds its lane idle starts on the caller's stack, and joins the
//! queue only if its peers keep it waiting.

use std::future::{Future, ready};
use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::Team;
use super::dispatch::Ended;
use crate::base::error::Result;
use crate::call::Step;
use crate::call::owner::{NoOwner, Outcome};
use crate::memory::buffer::Buffer;
use crate::order::Posted;
use crate::progress::lane::Mode;
use crate::progress::request::{Completion, Request};
use crate::progress::task::Task;

fn finish(request: Request) -> Outcome {
    request.wait(Duration::MAX);
    request.outcome().cloned().expect("a wait with no limit returns when the call has ended")
}

impl Team {
    /// Runs a collective of one step, which errors will call `name`, after those posted before it.
    pub fn run(&self, name: &'static str, step: &Step<'_>) -> Result<()> {
        self.admit(name)?;
        let (lane, state) = (&self.core.collectives, &*self.core.state);
        let mut driver = lane.lock();
        let Some((mut dispatcher, call)) = driver.skip_queue(name, step) else {
            drop(driver);
            // SAFETY: this function returns only once the call has ended.
            let plan = Box::new(NoOwner(Some(unsafe { step.clone().detach() })));
            return finish(self.post(name, plan, None, Mode::Blocking)).map(drop);
        };
        if let Some(slots) = dispatcher.one_host() {
            slots.spin_for(lane.wait_policy.spins());
        }
        let mut task = pin!(dispatcher.run(state, Some(step), call));
        let polled = catch_unwind(AssertUnwindSafe(|| {
            let mut context = Context::from_waker(Waker::noop());
            for _ in 0..lane.wait_policy.spins() {
                if let Poll::Ready(ended) = task.as_mut().poll(&mut context) {
                    return Some(ended);
                }
                spin_loop();
            }
            None
        }));
        let rest: Task<Ended> = match polled {
            Ok(Some((dispatcher, Ok(())))) => {
                driver.end_skipped(name, dispatcher);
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
        let (completion, timeout) = (Arc::<Completion>::default(), *self.timeout.lock());
        driver.adopt(Posted::new(name, Some(Box::new(NoOwner(None))), timeout, &completion), rest);
        drop(driver);
        let outcome = finish(Request::new(lane.clone(), completion));
        drop(lane.lock());
        outcome.map(drop)
    }

    /// As [`Team::send`], and returns when `data` may be used again.
    pub fn run_send(&self, data: Buffer<'_>, peer: usize, tag: u32) -> Result<()> {
        self.admit("send")?;
        if self.core.messages.lock().send_at_once(data, peer, tag) {
            return Ok(());
        }
        let owner = Box::new(NoOwner(None));
        // SAFETY: this function returns only once the call has ended.
        finish(unsafe { self.send(data, peer, tag, owner, Mode::Blocking) }).map(drop)
    }

    /// As [`Team::recv`], and returns the sender's rank when `data` holds the message.
    pub fn run_recv(&self, data: Buffer<'_>, peer: Option<usize>, tag: u32) -> Result<usize> {
        self.admit("recv")?;
        let lane = &self.core.messages;
        if let Some(peer) = peer
            && lane.lock().receive_at_once(data, peer, tag, lane.wait_policy.spins())
        {
            return Ok(peer);
        }
        // SAFETY: this function returns only once the call has ended.
        let sender =
            finish(unsafe { self.recv(data, peer, tag, Box::new(NoOwner(None)), Mode::Blocking) })?;
        Ok(sender.expect("a receive that succeeds has a sender"))
    }
}
