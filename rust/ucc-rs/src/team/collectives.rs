//! Runs a team's collectives, one after another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::blame::Awaited;
use super::health::Health;
use super::roster::Call;
use super::route::Route;
use super::{Meter, STRANDED_TIME};
use crate::context::{Absentee, Pending};
use crate::device::DeviceCollectives;
use crate::network::NetBell;
use crate::progress::{Completion, Driver, Poller, Progress, Task};
use crate::shm::{Host, Topic};
use crate::{Collective, DType, Error, ErrorKind, Outcome, Owner, Plan, Step, Stream};

/// libucc can fail on a broken connection before the team knows whose it was. Its error is held
/// back for this long, and stands only if no member turns out to have gone.
const INQUEST_TIME: Duration = Duration::from_millis(1500);

struct Posted {
    name: &'static str,
    sequence: u64,
    timeout: Duration,
    /// `None` once this rank has refused the call. What is left to do is to tell the others.
    plan: Option<Box<dyn Plan>>,
    completion: Arc<Completion>,
}

impl Posted {
    fn call(&self) -> Call {
        Call::Collective { name: self.name, sequence: self.sequence }
    }

    fn end(&mut self, outcome: Outcome) {
        if let Some(plan) = self.plan.take() {
            self.completion.end(plan, outcome);
        }
    }
}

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

pub(super) struct Collectives {
    health: Arc<Health>,
    /// `None` once the team has failed or closed.
    host: Option<Arc<Host>>,
    bell: Option<NetBell>,
    route: Option<Route>,
    /// Made by the first call on a device. A running step takes it, as it does the route.
    devices: Arc<Mutex<Option<Box<DeviceCollectives>>>>,
    running: Option<Running>,
    /// See [`INQUEST_TIME`].
    inquest: Option<(Instant, Error)>,
    queue: VecDeque<Posted>,
    poller: Poller,
    pub(super) posted: u64,
    pub(super) last_call: Option<Call>,
    /// `None` if no collective goes through shared memory.
    shm_meter: Option<Arc<Meter>>,
}

impl Collectives {
    pub(super) fn new(
        health: Arc<Health>,
        host: Arc<Host>,
        route: Route,
        shm_meter: Arc<Meter>,
    ) -> Self {
        let uses_shm = match &route {
            Route::OneHost(_) => true,
            Route::Cluster(cluster) => cluster.board.is_some() && host.neighbours.len() > 1,
        };
        Self {
            bell: health.contacts.links.as_deref().map(NetBell::new),
            health,
            route: Some(route),
            host: Some(host),
            devices: Arc::default(),
            running: None,
            inquest: None,
            queue: VecDeque::new(),
            poller: Poller::new(),
            posted: 0,
            last_call: None,
            shm_meter: uses_shm.then_some(shm_meter),
        }
    }

    /// Queues a call, or with no plan a refusal.
    pub(super) fn push(
        &mut self,
        name: &'static str,
        plan: Option<Box<dyn Plan>>,
        timeout: Duration,
        completion: Arc<Completion>,
    ) {
        let sequence = self.number(name);
        self.queue.push_back(Posted { name, sequence, timeout, plan, completion });
    }

    fn number(&mut self, name: &'static str) -> u64 {
        self.posted += 1;
        self.last_call = Some(Call::Collective { name, sequence: self.posted });
        self.health.note_call(false);
        self.posted
    }

    /// Gives the caller the route and a sequence number, if a valid step can start at once on one
    /// host. Before it unlocks the lane, the caller calls [`Self::end_skipped`] or [`Self::adopt`].
    pub(super) fn skip_queue(&mut self, name: &'static str, step: &Step) -> Option<(Route, u64)> {
        let roster = &self.health.roster;
        let is_plain = self.is_idle()
            && self.health.is_calm()
            && step.remaining == 0
            && step.check(roster.rank, roster.size()).is_ok();
        let route = self.route.take_if(|route| is_plain && matches!(route, Route::OneHost(_)))?;
        self.shm_meter.iter().for_each(|meter| meter.count(step.collective.bytes()));
        Some((route, self.number(name)))
    }

    /// The call that skipped the queue has succeeded.
    pub(super) fn end_skipped(&mut self, name: &'static str, route: Route) {
        self.route = Some(route);
        self.note_success(name, self.posted);
    }

    /// Takes over the call that skipped the queue.
    pub(super) fn adopt(
        &mut self,
        name: &'static str,
        plan: Box<dyn Plan>,
        timeout: Duration,
        completion: Arc<Completion>,
        task: Task<Ended>,
    ) {
        let (sequence, plan) = (self.posted, Some(plan));
        self.queue.push_back(Posted { name, sequence, timeout, plan, completion });
        self.running =
            Some(Running { task, is_last: true, has_started: true, blocked_since: None });
    }

    fn note_success(&self, name: &'static str, sequence: u64) {
        self.health.finished.store(sequence, Relaxed);
        *self.health.last_agreed.lock() = Some(Call::Collective { name, sequence });
    }

    /// Queues the barrier that ends the forming. It is call 0, so that the user's count from 1.
    pub(super) fn push_first(&mut self, timeout: Duration, completion: Arc<Completion>) {
        let plan: Option<Box<dyn Plan>> = Some(Box::new(Handshake));
        self.queue.push_back(Posted {
            name: "init_process_group",
            sequence: 0,
            timeout,
            plan,
            completion,
        });
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.host.as_ref().map_or(0, |host| host.layout.fixed_bytes())
    }

    /// Starts the first call's next step.
    fn start(&mut self) -> Option<Running> {
        let roster = &self.health.roster;
        let head = self.queue.front_mut()?;
        let mut step = head
            .plan
            .as_mut()
            .map(|plan| plan.next_step())
            .transpose()
            .map_err(|reason| {
                let cause = Error::new(ErrorKind::System, reason).at(roster.label(roster.rank));
                self.health.fail(cause);
            })
            .ok()?;
        if let Some(Err(reason)) = step.as_ref().map(|step| step.check(roster.rank, roster.size()))
        {
            head.end(Err(Error::new(ErrorKind::Invalid, reason).at(roster.place(head.call()))));
            step = None;
        }
        if let Some(stream) = head.plan.as_ref().and_then(|plan| plan.stream())
            && let Some(step) = step.take()
        {
            let sequence = head.sequence;
            return self.start_on_device(stream, step, sequence);
        }
        if let (Some(step), Some(meter), 1..) = (&step, &self.shm_meter, head.sequence) {
            meter.count(step.collective.bytes());
        }
        let is_last = step.as_ref().is_none_or(|step| step.remaining == 0);
        let (mut route, health, sequence) =
            (self.route.take()?, self.health.clone(), head.sequence);
        let task = Box::pin(async move {
            let result = route.run(&health, step.as_ref(), sequence).await;
            (route, result)
        });
        Some(Running { task, is_last, has_started: false, blocked_since: None })
    }

    fn start_on_device(
        &mut self,
        stream: Arc<dyn Stream>,
        step: Step,
        sequence: u64,
    ) -> Option<Running> {
        let (mut route, health, host) =
            (self.route.take()?, self.health.clone(), self.host.clone()?);
        let (home, is_last) = (self.devices.clone(), step.remaining == 0);
        let taken = home.lock().take();
        let mut devices =
            taken.unwrap_or_else(|| DeviceCollectives::new(health.clone(), host).into());
        let task = Box::pin(async move {
            let result = devices.run(&mut route.during(&health, sequence), &stream, &step).await;
            *home.lock() = Some(devices);
            (route, result)
        });
        Some(Running { task, is_last, has_started: false, blocked_since: None })
    }

    /// Ends the first call, all of whose steps have succeeded.
    fn complete(&mut self) {
        let Some(mut head) = self.queue.pop_front() else { return };
        self.note_success(head.name, head.sequence);
        let finished = head.plan.as_mut().map_or(Ok(()), |plan| plan.finish());
        let place = || self.health.roster.place(head.call());
        let outcome = finished.map_err(|reason| Error::new(ErrorKind::System, reason).at(place()));
        head.end(outcome.map(|()| None));
    }

    fn advance(&mut self) -> Result<Progress, Error> {
        if let Some(cause) = self.health.failure() {
            return Err(cause.clone());
        }
        if let Some((since, error)) = &self.inquest {
            return match self
                .health
                .absentees()
                .iter()
                .find(|a| !a.has_finished(self.queue[0].sequence))
            {
                Some(absentee) => Err(self.health.explain(absentee)),
                None if since.elapsed() >= INQUEST_TIME => Err(error.clone()),
                None => Ok(Progress::Blocked),
            };
        }
        let Some(mut running) = self.running.take().or_else(|| self.start()) else {
            return Ok(if self.is_idle() { Progress::Idle } else { Progress::Polling });
        };
        let absentees = self.health.absentees();
        if running.has_started
            && let Some(bell) = &self.bell
        {
            bell.network.drive();
        }
        running.has_started = true;
        let progress = match self.poller.poll(&mut running.task) {
            Ok((route, result)) => {
                self.route = Some(route);
                match result {
                    Err(error) if error.kind() == ErrorKind::System && self.bell.is_some() => {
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
            let Posted { sequence, timeout, .. } = self.queue[0];
            let blocked = running.blocked_since.get_or_insert_with(Instant::now).elapsed();
            let is_stranded = self.bell.is_some() && blocked >= STRANDED_TIME;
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
        self.queue.is_empty()
    }

    fn set_bell(&mut self, wanted: bool) {
        self.host.iter().for_each(|host| host.set_bell(Topic::Collectives, wanted));
        self.bell.iter_mut().for_each(|bell| bell.set(wanted));
    }

    fn fail(&mut self, cause: Error) {
        let cause = self.health.fail(cause);
        (self.running, self.route, self.host, self.bell) = (None, None, None, None);
        self.devices.lock().take();
        for mut posted in self.queue.drain(..) {
            posted.end(Err(cause.at(self.health.roster.place(posted.call()))));
        }
    }

    fn pending(&self) -> Vec<Pending> {
        let pending =
            |posted: &Posted| Pending { call: self.health.roster.place(posted.call()), peer: None };
        self.queue.iter().rev().map(pending).collect()
    }
}

/// The plan of the barrier that ends a team's forming.
struct Handshake;

impl Owner for Handshake {
    fn end(self: Box<Self>, _: &Outcome) {}
}

impl Plan for Handshake {
    fn next_step(&mut self) -> Result<Step, String> {
        Ok(Step::new(Collective::Barrier, DType::U8))
    }
}
