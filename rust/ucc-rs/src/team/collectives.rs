//! Runs a team's collectives, one after another.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use super::absence::STRANDED_TIME;
use super::blame::Awaited;
use super::dispatch::Route;
use super::health::Health;
use super::queue::{CallQueue, call_of};
use super::roster::Call;
use crate::base::counter::TrafficCounter;
use crate::base::dtype::DType;
use crate::base::error::{Error, ErrorKind};
use crate::call::origin::Origin;
use crate::call::owner::{Outcome, Owner, Plan};
use crate::call::signature::CallId;
use crate::call::{Collective, Step};
use crate::context::message::Absentee;
use crate::memory::stream::Stream;
use crate::order::Posted;
use crate::progress::lane::{Driver, PendingCall, Progress};
use crate::progress::request::Completion;
use crate::progress::task::{Poller, Task};
use crate::transport::LaneKind;
use crate::transport::shm::team::ShmTeam;
use crate::transport::ucx::team::NetworkDoorbell;

/// libucc can fail on a broken connection before the team knows whose it was. Its error is held
/// back for this long, and stands only if no member turns out to have gone.
const INQUEST_TIME: Duration = Duration::from_millis(1500);

/// What a step's task gives: the route back, and how the step went.
pub(super) type Ended = (Route, Result<(), Error>);

/// A step of the first call in the queue. It has the route, and gives it back when it ends.
struct Running {
    task: Task<Ended>,
    is_last: bool,
    /// The first poll sends before it spends a system call on looking for what has come.
    has_started: bool,
    blocked_since: Option<Instant>,
}

/// Long work of the first call in the queue, for which another thread has its plan.
enum Offloaded {
    Step(Receiver<(Box<dyn Plan>, Result<Step<'static>, String>)>),
    /// That thread also ends the call.
    Finish,
}

pub(super) struct Collectives {
    health: Arc<Health>,
    /// `None` once the team has failed or closed.
    shm: Option<Arc<ShmTeam>>,
    doorbell: Option<NetworkDoorbell>,
    route: Option<Route>,
    running: Option<Running>,
    /// See [`INQUEST_TIME`].
    inquest: Option<(Instant, Error)>,
    offloaded: Option<Offloaded>,
    pub(super) queue: CallQueue,
    poller: Poller,
    /// `None` if no collective goes through shared memory.
    shm_traffic: Option<Arc<TrafficCounter>>,
}

impl Collectives {
    pub(super) fn new(
        health: Arc<Health>,
        queue: CallQueue,
        shm: Arc<ShmTeam>,
        route: Route,
        shm_traffic: Arc<TrafficCounter>,
    ) -> Self {
        let uses_shm = route.uses_shm();
        Self {
            doorbell: health.contacts.ucx.as_deref().map(NetworkDoorbell::new),
            health,
            route: Some(route),
            shm: Some(shm),
            running: None,
            inquest: None,
            offloaded: None,
            queue,
            poller: Poller::new(),
            shm_traffic: uses_shm.then_some(shm_traffic),
        }
    }

    /// Gives the caller the route and a sequence number, if a valid step can start at once on one
    /// host. Before it unlocks the lane, the caller calls [`Self::end_skipped`] or [`Self::adopt`].
    pub(super) fn skip_queue(
        &mut self,
        name: &'static str,
        step: &Step<'_>,
    ) -> Option<(Route, CallId)> {
        let roster = &self.health.roster;
        let is_plain = self.queue.can_be_skipped()
            && self.health.is_calm()
            && step.remaining == 0
            && step.check(roster.rank, roster.size()).is_ok();
        let route = self.route.take_if(|route| is_plain && route.one_host().is_some())?;
        let bytes = step.lower(roster.rank, roster.size()).bytes();
        self.shm_traffic.iter().for_each(|traffic| traffic.count(bytes));
        Some((route, CallId { sequence: self.queue.number(name), origin: Origin::Program }))
    }

    /// The call that skipped the queue has succeeded.
    pub(super) fn end_skipped(&mut self, name: &'static str, route: Route) {
        self.route = Some(route);
        self.note_success(name, self.queue.numbered());
    }

    /// Takes over the call that skipped the queue.
    pub(super) fn adopt(&mut self, call: Posted, task: Task<Ended>) {
        self.queue.push_numbered(call);
        self.running =
            Some(Running { task, is_last: true, has_started: true, blocked_since: None });
    }

    fn note_success(&self, name: &'static str, sequence: u64) {
        self.health.finished.store(sequence, Relaxed);
        *self.health.last_agreed.lock() = Some(Call::Collective { name, sequence });
    }

    /// Queues the barrier that ends the forming. It is call 0, so that the user's count from 1.
    pub(super) fn push_first(&mut self, timeout: Duration, completion: &Arc<Completion>) {
        let call =
            Posted::new("init_process_group", Some(Box::new(Handshake)), timeout, completion);
        self.queue.push_numbered(call);
    }

    /// The last call that no peer has to wait for this rank in, for the answer to a roll call.
    pub(super) fn entered(&self) -> u64 {
        match (&self.offloaded, self.queue.calls.front()) {
            (Some(_), Some(head)) => head.completion.sequence() - 1,
            _ => self.queue.entered(),
        }
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.shm.as_ref().map_or(0, |shm| shm.layout.fixed_bytes())
    }

    /// Asks the first call for its next step, and starts that. `None` if there is none to run yet.
    fn start(&mut self) -> Result<Option<Running>, Error> {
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
                    self.health.offload(move || {
                        let step = next_step(&mut *plan);
                        _ = sender.send((plan, step));
                    });
                    return Ok(None);
                }
                head.plan.as_mut().map(|plan| next_step(&mut **plan))
            }
        };
        let roster = &self.health.roster;
        let mine = |reason| Error::new(ErrorKind::System, reason).at(roster.label(roster.rank));
        let step = step.transpose().map_err(mine)?;
        Ok(self.start_step(step))
    }

    fn start_step(&mut self, mut step: Option<Step<'static>>) -> Option<Running> {
        let roster = &self.health.roster;
        let head = self.queue.calls.front_mut()?;
        let call = CallId { sequence: head.completion.sequence(), origin: head.origin };
        if let Some(Err(reason)) = step.as_ref().map(|step| step.check(roster.rank, roster.size()))
        {
            head.end(Err(Error::new(ErrorKind::Invalid, reason).at(roster.place(call_of(head)))));
            step = None;
        }
        if let Some(stream) = head.plan.as_ref().and_then(|plan| plan.stream())
            && let Some(step) = step.take()
        {
            return self.start_on_device(stream, step, call);
        }
        if let (Some(step), Some(traffic), 1..) = (&step, &self.shm_traffic, call.sequence) {
            traffic.count(step.lower(roster.rank, roster.size()).bytes());
        }
        let is_last = step.as_ref().is_none_or(|step| step.remaining == 0);
        let (mut route, health) = (self.route.take()?, self.health.clone());
        let task = Box::pin(async move {
            let result = route.run(&health, step.as_ref(), call).await;
            (route, result)
        });
        Some(Running { task, is_last, has_started: false, blocked_since: None })
    }

    fn start_on_device(
        &mut self,
        stream: Arc<dyn Stream>,
        step: Step<'static>,
        call: CallId,
    ) -> Option<Running> {
        let (mut route, health) = (self.route.take()?, self.health.clone());
        let is_last = step.remaining == 0;
        let task = Box::pin(async move {
            let result = route.run_on_device(&health, &stream, &step, call).await;
            (route, result)
        });
        Some(Running { task, is_last, has_started: false, blocked_since: None })
    }

    /// Ends the first call, all of whose steps have succeeded.
    fn complete(&mut self) {
        let Some(head) = self.queue.calls.front_mut() else { return };
        let (name, sequence) = (head.name, head.completion.sequence());
        let long = head.plan.take_if(|plan| plan.has_long_work());
        let long = long.map(|plan| Posted::new(name, Some(plan), head.timeout, &head.completion));
        self.note_success(name, sequence);
        if let Some(call) = long {
            let health = self.health.clone();
            self.offloaded = Some(Offloaded::Finish);
            self.health.offload(move || finish(call, &health));
        } else if let Some(call) = self.queue.calls.pop_front() {
            finish(call, &self.health);
        }
    }

    fn first_pending(&self, count: usize) -> Vec<PendingCall> {
        let mut names = self.queue.names(count);
        if let (Some(_), Some(head)) = (&self.offloaded, names.first_mut()) {
            *head += PendingCall::STAGING;
        }
        names.into_iter().map(|call| PendingCall { call, peer: None }).collect()
    }

    fn advance(&mut self) -> Result<Progress, Error> {
        if let Some(cause) = self.health.failure() {
            return Err(cause.clone());
        }
        if let Some(Offloaded::Finish) = self.offloaded
            && self.queue.calls[0].completion.has_ended()
        {
            self.offloaded = None;
            self.queue.calls.pop_front();
        }
        self.queue.poll()?;
        if let Some((since, error)) = &self.inquest {
            return match self
                .health
                .absentees()
                .iter()
                .find(|a| !a.has_finished(self.queue.calls[0].completion.sequence()))
            {
                Some(absentee) => Err(self.health.explain(absentee)),
                None if since.elapsed() >= INQUEST_TIME => Err(error.clone()),
                None => Ok(Progress::Blocked),
            };
        }
        if self.running.is_none() {
            self.running = self.start()?;
        }
        let Some(mut running) = self.running.take() else {
            return Ok(if self.is_idle() { Progress::Idle } else { Progress::Blocked });
        };
        let absentees = self.health.absentees();
        if running.has_started
            && let Some(doorbell) = &self.doorbell
        {
            doorbell.network.drive();
        }
        running.has_started = true;
        let progress = match self.poller.poll(&mut running.task) {
            Ok((route, result)) => {
                self.route = Some(route);
                match result {
                    Err(error) if error.kind() == ErrorKind::System && self.doorbell.is_some() => {
                        self.inquest = Some((Instant::now(), error));
                        return Ok(Progress::Advanced);
                    }
                    result => result?,
                }
                if running.is_last {
                    self.complete();
                }
                return Ok(Progress::Advanced);
            }
            Err(progress) => progress,
        };
        if progress == Progress::Advanced {
            running.blocked_since = None;
        } else {
            let head = &self.queue.calls[0];
            let (sequence, timeout) = (head.completion.sequence(), head.timeout);
            let blocked = running.blocked_since.get_or_insert_with(Instant::now).elapsed();
            let is_stranded = self.doorbell.is_some() && blocked >= STRANDED_TIME;
            let is_cause = |absentee: &&Absentee| {
                !absentee.has_finished(sequence) || is_stranded && !absentee.is_blameless()
            };
            if let Some(absentee) = absentees.iter().find(is_cause) {
                return Err(self.health.explain(absentee));
            }
            if let Some(overdue) = blocked.checked_sub(timeout)
                && let Some(cause) =
                    self.health.timed_out(timeout, overdue, Awaited::Collective(sequence))
            {
                return Err(cause);
            }
        }
        self.running = Some(running);
        Ok(progress)
    }
}

impl Driver for Collectives {
    fn poll(&mut self) -> Progress {
        self.advance().unwrap_or_else(|cause| {
            self.fail(cause);
            Progress::Idle
        })
    }

    fn is_idle(&self) -> bool {
        self.queue.calls.is_empty() && !self.queue.has_held_calls()
    }

    fn set_doorbell(&mut self, wanted: bool) {
        self.shm.iter().for_each(|shm| shm.set_doorbell(LaneKind::Collectives, wanted));
        self.doorbell.iter_mut().for_each(|doorbell| doorbell.set(wanted));
    }

    fn fail(&mut self, cause: Error) {
        let cause = self.health.fail(cause);
        (self.running, self.route, self.shm, self.doorbell) = (None, None, None, None);
        let mut offloaded = self.offloaded.take();
        for mut call in self.queue.close() {
            let outcome = Err(cause.at(self.health.roster.place(call_of(&call))));
            match offloaded.take() {
                // The call cannot end while another thread reads its tensors.
                Some(Offloaded::Step(answer)) => self.health.offload(move || {
                    call.plan = answer.recv().ok().map(|(plan, _)| plan);
                    call.end(outcome);
                }),
                _ => call.end(outcome),
            }
        }
    }

    fn pending(&self) -> Vec<PendingCall> {
        self.first_pending(usize::MAX)
    }

    fn oldest(&self) -> Option<PendingCall> {
        self.first_pending(1).pop()
    }
}

fn next_step(plan: &mut dyn Plan) -> Result<Step<'static>, String> {
    // SAFETY: the step's task is dropped before its plan is asked again, or ended.
    plan.next_step().map(|step| unsafe { step.detach() })
}

fn finish(mut call: Posted, health: &Health) {
    let finished = call.plan.as_mut().map_or(Ok(()), |plan| plan.finish());
    let place = || health.roster.place(call_of(&call));
    let outcome = finished.map_err(|reason| Error::new(ErrorKind::System, reason).at(place()));
    call.end(outcome.map(|()| None));
}

/// The plan of the barrier that ends a team's forming.
struct Handshake;

impl Owner for Handshake {
    fn end(self: Box<Self>, _: &Outcome) {}
}

impl Plan for Handshake {
    fn next_step(&mut self) -> Result<Step<'_>, String> {
        Ok(Step::new(Collective::Barrier, DType::U8))
    }
}
