//! Runs a team's collectives, one after another.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use super::arrivals::ArrivalCounter;
use super::dispatch::{Dispatcher, Ended};
use super::queue::{CallQueue, call_of};
use crate::base::dtype::DType;
use crate::base::error::{Error, ErrorKind, Result};
use crate::call::lower::Lowered;
use crate::call::origin::Origin;
use crate::call::owner::{NoOwner, Plan};
use crate::call::signature::CallId;
use crate::call::{Collective, Step};
use crate::coll::device::resources::DeviceResources;
use crate::fault::roster::CallName;
use crate::fault::verdict::{Awaited, Wait};
use crate::memory::stream::Stream;
use crate::order::Posted;
use crate::progress::lane::{Driver, Needs, Pending, Progress};
use crate::progress::request::Completion;
use crate::progress::sleep_word::SleepWord;
use crate::progress::task::{Poller, Task};
use crate::status::stragglers::Stragglers;
use crate::transport::LaneKind;
use crate::transport::shm::team::ShmTeam;
use crate::transport::team::TeamState;
use crate::transport::ucx::team::NetworkDoorbell;

/// A step of the first call in the queue. It has the dispatcher, and gives it back when it ends.
struct Running {
    task: Task<Ended>,
    is_last: bool,
    /// The first poll sends before it spends a system call on looking for what has come.
    has_started: bool,
    blocked_since: Option<Instant>,
}

/// A step, and its stream if its memory is on a device.
type NextStep = (Step<'static>, Option<Arc<dyn Stream>>);

/// Long work of the first call in the queue, for which another thread has its plan.
enum Offloaded {
    Step(Receiver<(Box<dyn Plan>, Result<NextStep, String>)>),
    /// That thread also ends the call.
    Finish,
}

pub(super) struct Collectives {
    state: Arc<TeamState>,
    /// `None` once the team has failed or closed.
    shm: Option<Arc<ShmTeam>>,
    /// Goes with `shm`.
    pub(super) devices: Option<Arc<DeviceResources>>,
    doorbell: Option<NetworkDoorbell>,
    dispatcher: Option<Box<Dispatcher>>,
    running: Option<Running>,
    /// An error of libucc, which stands only if no member turns out to be lost.
    deferred_error: Option<(Instant, Error)>,
    offloaded: Option<Offloaded>,
    pub(super) queue: CallQueue,
    poller: Poller,
    /// Whether any collective goes through shared memory.
    uses_shm: bool,
    arrivals: ArrivalCounter,
}

impl Collectives {
    pub(super) fn new(
        state: Arc<TeamState>,
        queue: CallQueue,
        shm: Arc<ShmTeam>,
        dispatcher: Box<Dispatcher>,
    ) -> Self {
        Self {
            doorbell: state.monitor.control.ucx.as_deref().map(NetworkDoorbell::new),
            devices: Some(Arc::new(DeviceResources::new(state.cuda.clone(), shm.clone()))),
            arrivals: ArrivalCounter::new(state.roster.size()),
            state,
            uses_shm: dispatcher.uses_shm(),
            dispatcher: Some(dispatcher),
            shm: Some(shm),
            running: None,
            deferred_error: None,
            offloaded: None,
            queue,
            poller: Poller::new(),
        }
    }

    /// Gives the dispatcher and the next number, if a valid step can start at once on one host.
    /// Before it unlocks the lane, the caller calls [`Self::count_skipped`], and then
    /// [`Self::end_skipped`] or [`Self::adopt`].
    #[inline(always)]
    pub(super) fn skip_queue(&mut self, step: &Lowered<'_>) -> Option<(Box<Dispatcher>, CallId)> {
        let is_plain = self.queue.can_be_skipped()
            && self.state.monitor.is_healthy()
            && step.remaining == 0
            && step.check().is_ok();
        let dispatcher =
            self.dispatcher.take_if(|dispatcher| is_plain && dispatcher.is_on_one_host())?;
        Some((dispatcher, CallId { sequence: self.queue.numbered() + 1, origin: Origin::Program }))
    }

    /// The accounts of the call that skips the queue. They can wait until its data is on the way.
    #[inline]
    pub(super) fn count_skipped(&mut self, name: &'static str, bytes: usize) {
        let sequence = self.queue.number(name);
        self.state.stats.shm_collectives.count_alone(bytes);
        self.state.monitor.record_started(CallName::Collective { name, sequence });
    }

    /// That call has succeeded.
    #[inline(always)]
    pub(super) fn end_skipped(&mut self, mut dispatcher: Box<Dispatcher>) {
        self.arrivals.end_call(&mut dispatcher.cpu);
        self.dispatcher = Some(dispatcher);
        self.state.monitor.record_completed(self.queue.numbered());
    }

    /// Takes over that call.
    pub(super) fn adopt(&mut self, call: Posted, task: Task<Ended>) {
        self.queue.push_numbered(call);
        self.running =
            Some(Running { task, is_last: true, has_started: true, blocked_since: None });
    }

    /// Queues the barrier that ends the bootstrap. It is call 0, so the user's calls count from 1.
    pub(super) fn push_first(&mut self, timeout: Duration, completion: &Arc<Completion>) {
        let plan = Box::new(NoOwner(Some(Step::new(Collective::Barrier, DType::U8))));
        let call = Posted::new("init_process_group", Some(plan), timeout, completion);
        self.queue.push_numbered(call);
    }

    /// The last call that this rank has done its part to start, for the answer to a status query.
    pub(super) fn entered(&self) -> u64 {
        match (&self.offloaded, self.queue.calls.front()) {
            (Some(_), Some(head)) => head.completion.sequence() - 1,
            _ => self.queue.entered(),
        }
    }

    pub(super) fn stragglers(&self) -> &Stragglers {
        &self.arrivals.stragglers
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.shm.as_ref().map_or(0, |shm| shm.layout.fixed_bytes())
    }

    /// Asks the first call for its next step, and starts that. `None` if there is none to run yet.
    fn start(&mut self) -> Result<Option<Running>> {
        let Some(head) = self.queue.calls.front_mut() else { return Ok(None) };
        let step = match &self.offloaded {
            Some(Offloaded::Finish) => return Ok(None),
            Some(Offloaded::Step(answer)) => {
                let Ok((plan, step)) = answer.try_recv() else { return Ok(None) };
                (head.plan, self.offloaded) = (Some(plan), None);
                Some(step)
            }
            None => {
                if let Some(mut plan) = head.plan.take_if(|plan| plan.has_long_work()) {
                    let (sender, answer) = channel();
                    self.offloaded = Some(Offloaded::Step(answer));
                    self.state.offload.submit(move || {
                        let step = next_step(&mut *plan);
                        _ = sender.send((plan, step));
                    });
                    return Ok(None);
                }
                head.plan.as_mut().map(|plan| next_step(&mut **plan))
            }
        };
        let step = step.transpose().map_err(|reason| self.state.roster.system_error(reason))?;
        Ok(self.start_step(step))
    }

    fn start_step(&mut self, next: Option<NextStep>) -> Option<Running> {
        let (mut step, stream) = next.map_or((None, None), |(step, stream)| (Some(step), stream));
        let roster = &self.state.roster;
        let head = self.queue.calls.front_mut()?;
        let call = CallId { sequence: head.completion.sequence(), origin: head.origin };
        if let Some(Err(reason)) = step.as_ref().map(|step| step.check(roster.rank, roster.size()))
        {
            let call = roster.call_on_group(call_of(head));
            head.end(Err(Error::new(ErrorKind::Invalid, reason).at(call)));
            step = None;
        }
        if let (Some(step), None, true, 1..) = (&step, &stream, self.uses_shm, call.sequence) {
            self.state
                .stats
                .shm_collectives
                .count_alone(step.lower(roster.rank, roster.size()).bytes());
        }
        let is_last = step.as_ref().is_none_or(|step| step.remaining == 0);
        let (mut dispatcher, state) = (self.dispatcher.take()?, self.state.clone());
        self.arrivals.start_step(&mut dispatcher.cpu, call.sequence);
        // Two tasks, so that a call on the CPU does not allocate room for the device's future.
        let task: Task<Ended> = match stream.and_then(|stream| Some((stream, step.take()?))) {
            Some((stream, step)) => {
                let devices = self.devices.clone()?;
                Box::pin(async move {
                    dispatcher.run_on_device(&state, devices, &stream, &step, call).await
                })
            }
            None => Box::pin(async move {
                let (rank, size) = (state.roster.rank, state.roster.size());
                let lowered = step.as_ref().map(|step| step.lower(rank, size));
                dispatcher.run(&state, &lowered.unwrap_or(Lowered::refusal(rank, size)), call).await
            }),
        };
        Some(Running { task, is_last, has_started: false, blocked_since: None })
    }

    /// Ends the first call, all of whose steps have succeeded.
    fn complete(&mut self) {
        let Some(head) = self.queue.calls.front_mut() else { return };
        self.dispatcher
            .iter_mut()
            .for_each(|dispatcher| self.arrivals.end_call(&mut dispatcher.cpu));
        self.state.monitor.record_started(call_of(head));
        self.state.monitor.record_completed(head.completion.sequence());
        let long = head.plan.take_if(|plan| plan.has_long_work());
        if let Some(plan) = long {
            let call = Posted::new(head.name, Some(plan), head.timeout, &head.completion);
            let state = self.state.clone();
            self.offloaded = Some(Offloaded::Finish);
            self.state.offload.submit(move || finish(call, &state));
        } else if let Some(call) = self.queue.calls.pop_front() {
            finish(call, &self.state);
        }
    }
}

impl Driver for Collectives {
    fn advance(&mut self) -> Result<Progress> {
        if let Some(cause) = self.state.monitor.failure() {
            return Err(cause.clone());
        }
        if let Some(Offloaded::Finish) = self.offloaded
            && self.queue.calls[0].completion.has_ended()
        {
            self.offloaded = None;
            self.queue.calls.pop_front();
        }
        self.queue.poll()?;
        if let Some((since, error)) = &self.deferred_error {
            let (head, monitor) = (&self.queue.calls[0], &self.state.monitor);
            let on = Awaited::DeferredError(head.completion.sequence(), error);
            let wait = Wait { on, since: *since, timeout: head.timeout };
            monitor.check([wait], &monitor.lost_ranks(), Instant::now())?;
            return Ok(Progress::Blocked);
        }
        if self.running.is_none() {
            self.running = self.start()?;
        }
        let Some(mut running) = self.running.take() else {
            return Ok(if self.is_idle() { Progress::Idle } else { Progress::Blocked });
        };
        let lost = self.state.monitor.lost_ranks();
        if running.has_started
            && let Some(doorbell) = &self.doorbell
        {
            doorbell.network.drive();
        }
        running.has_started = true;
        let progress = match self.poller.poll(&mut running.task) {
            Break((dispatcher, result)) => {
                self.dispatcher = Some(dispatcher);
                match result {
                    Err(error) if error.kind() == ErrorKind::System && self.doorbell.is_some() => {
                        self.deferred_error = Some((Instant::now(), error));
                        return Ok(Progress::Advanced);
                    }
                    result => result?,
                }
                if running.is_last {
                    self.complete();
                }
                return Ok(Progress::Advanced);
            }
            Continue(progress) => progress,
        };
        if progress == Progress::Advanced {
            running.blocked_since = None;
        } else {
            let (head, now) = (&self.queue.calls[0], Instant::now());
            let on = Awaited::Collective(head.completion.sequence());
            let since = *running.blocked_since.get_or_insert(now);
            self.state.monitor.check([Wait { on, since, timeout: head.timeout }], &lost, now)?;
        }
        self.running = Some(running);
        Ok(progress)
    }

    fn is_idle(&self) -> bool {
        self.queue.calls.is_empty() && !self.queue.has_held_calls
    }

    fn set_doorbell(&mut self, wanted: bool) {
        self.shm.iter().for_each(|shm| shm.set_doorbell(LaneKind::Collectives, wanted));
        self.doorbell.iter_mut().for_each(|doorbell| doorbell.set(wanted));
    }

    fn sleep_word(&self) -> Option<SleepWord> {
        self.shm.as_ref().map(|shm| shm.sleep_word(LaneKind::Collectives))
    }

    fn is_cpu_shared(&self) -> bool {
        self.shm.as_ref().is_some_and(|shm| shm.is_cpu_shared(LaneKind::Collectives))
    }

    fn fail(&mut self, cause: Error) {
        let cause = self.state.monitor.fail(cause);
        (self.running, self.dispatcher, self.shm, self.doorbell) = (None, None, None, None);
        self.devices = None;
        let mut offloaded = self.offloaded.take();
        let (ucx, head) = (&self.state.monitor.control.ucx, self.queue.calls.front_mut());
        if let (Some(ucx), Some(Posted { plan: Some(plan), .. })) = (ucx, head) {
            ucx.retain(&mut **plan);
        }
        for mut call in self.queue.close() {
            let outcome = Err(cause.at(self.state.roster.call_on_group(call_of(&call))));
            match offloaded.take() {
                // The call cannot end while another thread reads its tensors.
                Some(Offloaded::Step(answer)) => self.state.offload.submit(move || {
                    call.plan = answer.recv().ok().map(|(plan, _)| plan);
                    call.end(outcome);
                }),
                _ => call.end(outcome),
            }
        }
    }

    fn pending(&self, count: usize) -> Vec<Pending> {
        let blocked_since = self.running.as_ref().and_then(|running| running.blocked_since);
        let mut calls = self.queue.pending(count, blocked_since);
        if let (Some(_), Some(head)) = (&self.offloaded, calls.first_mut()) {
            (head.note, head.needs) = (Pending::STAGING.to_owned(), Needs::ThisRank);
        }
        calls
    }
}

fn next_step(plan: &mut dyn Plan) -> Result<NextStep, String> {
    let stream = plan.stream();
    // SAFETY: until the step and its task are dropped, no method of the plan is called but `end`,
    // and that only for a step that will never run.
    plan.next_step().map(|step| (unsafe { step.detach() }, stream))
}

fn finish(mut call: Posted, state: &TeamState) {
    let finished = call.plan.as_mut().map_or(Ok(()), |plan| plan.finish());
    let prefix = || state.roster.call_on_group(call_of(&call));
    let outcome = finished.map_err(|reason| Error::new(ErrorKind::System, reason).at(prefix()));
    call.end(outcome.map(|()| None));
}
