//! Runs a team's collectives, one after another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::blame::{self, Awaited};
use super::health::Health;
use super::roster::Call;
use crate::algorithm::{self, Rounds};
use crate::buffer::Scratch;
use crate::context::Pending;
use crate::progress::{Completion, Driver, Poller, Progress, Task};
use crate::shm::{Board, Host, Topic};
use crate::signature::{self, Disagreement, Signature};
use crate::{Error, ErrorKind, Outcome, Plan, Step};

use super::describe::Traffic;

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

/// A step of the first call in the queue. It has the board, and gives it back when it ends.
struct Running {
    task: Task<(Board, Result<(), Error>)>,
    is_last: bool,
    blocked_since: Option<Instant>,
}

pub(super) struct Collectives {
    health: Arc<Health>,
    /// `None` once the team has failed or closed.
    host: Option<Arc<Host>>,
    board: Option<Board>,
    running: Option<Running>,
    queue: VecDeque<Posted>,
    poller: Poller,
    pub(super) posted: u64,
    pub(super) last_call: Option<(Instant, Call)>,
    pub(super) traffic: Traffic,
}

impl Collectives {
    pub(super) fn new(health: Arc<Health>, host: Arc<Host>) -> Self {
        Self {
            health,
            board: Some(Board::new(host.clone())),
            host: Some(host),
            running: None,
            queue: VecDeque::new(),
            poller: Poller::new(),
            posted: 0,
            last_call: None,
            traffic: Traffic::default(),
        }
    }

    /// Queues a call, or with no plan a refusal, and returns its sequence number.
    pub(super) fn push(
        &mut self,
        name: &'static str,
        plan: Option<Box<dyn Plan>>,
        timeout: Duration,
        completion: Arc<Completion>,
    ) -> u64 {
        self.posted += 1;
        let posted = Posted { name, sequence: self.posted, timeout, plan, completion };
        self.last_call = Some((Instant::now(), posted.call()));
        self.queue.push_back(posted);
        self.posted
    }

    pub(super) fn shared_bytes(&self) -> usize {
        self.host.as_ref().map_or(0, |host| host.layout.fixed_bytes())
    }

    /// Starts the first call's next step, unless its memory is not ready.
    fn start(&mut self) -> Option<Running> {
        let roster = &self.health.roster;
        let head = self.queue.front_mut()?;
        if head.plan.as_mut().is_some_and(|plan| !plan.is_ready()) {
            return None;
        }
        let checked = |step: Step| step.check(roster.rank, roster.size()).map(|()| step);
        let step = match head.plan.as_mut().map(|plan| plan.next_step().and_then(checked)) {
            Some(Err(reason)) => {
                head.end(Err(Error::new(ErrorKind::Invalid, reason).at(roster.place(head.call()))));
                None
            }
            step => step.and_then(Result::ok),
        };
        if let Some(step) = &step {
            self.traffic.count(step.collective.bytes());
        }
        let is_last = step.as_ref().is_none_or(|step| step.remaining == 0);
        let (mut board, health, sequence) =
            (self.board.take()?, self.health.clone(), head.sequence);
        let task = Box::pin(async move {
            let result = run(&mut board, &health, step.as_ref(), sequence).await;
            (board, result)
        });
        Some(Running { task, is_last, blocked_since: None })
    }

    /// Ends the first call, all of whose steps have succeeded.
    fn complete(&mut self) {
        let Some(mut head) = self.queue.pop_front() else { return };
        self.health.finished.store(head.sequence, Relaxed);
        *self.health.last_agreed.lock() = Some(head.call());
        let finished = head.plan.as_mut().map_or(Ok(()), |plan| plan.finish());
        let place = || self.health.roster.place(head.call());
        let outcome = finished.map_err(|reason| Error::new(ErrorKind::System, reason).at(place()));
        head.end(outcome.map(|()| None));
    }

    fn advance(&mut self) -> Result<Progress, Error> {
        if let Some(cause) = self.health.failure() {
            return Err(cause.clone());
        }
        let Some(mut running) = self.running.take().or_else(|| self.start()) else {
            return Ok(if self.is_idle() { Progress::Idle } else { Progress::Polling });
        };
        let absentees = self.health.absentees();
        let progress = match self.poller.poll(&mut running.task) {
            Ok((board, result)) => {
                self.board = Some(board);
                result?;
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
            if let Some(absentee) = absentees.iter().find(|a| !a.has_finished(sequence)) {
                return Err(self.health.explain(absentee));
            }
            if running.blocked_since.get_or_insert_with(Instant::now).elapsed() >= timeout
                && let Some(cause) = self.health.timed_out(timeout, Awaited::Collective(sequence))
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
    }

    fn fail(&mut self, cause: Error) {
        let cause = self.health.fail(cause);
        (self.running, self.board, self.host) = (None, None, None);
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

/// Runs one step, or with none, the round in which this rank owns up to a refusal.
async fn run(
    board: &mut Board,
    health: &Health,
    step: Option<&Step>,
    sequence: u64,
) -> Result<(), Error> {
    let roster = &health.roster;
    let agreed = if let Some(step) = step {
        board.sign(Signature::of(step, sequence, roster.rank));
        algorithm::run(board, step).await
    } else {
        board.sign(Signature::refusal(sequence));
        algorithm::barrier(board).await
    };
    match agreed {
        Ok(()) => Ok(()),
        Err(Disagreement::Signatures(signatures)) => Err(blame::mismatch(roster, &signatures)),
        Err(Disagreement::Counts) => {
            let step = step.expect("refusals have no counts");
            Err(blame::uneven_counts(roster, &Box::pin(share_counts(board, step)).await))
        }
    }
}

/// Every rank's element counts, so that all can name the same pair.
async fn share_counts(board: &mut Board, step: &Step) -> Vec<Vec<(usize, usize)>> {
    let encode = |bytes: usize| ((bytes / step.dtype.size()) as u64).to_le_bytes();
    let sizes = signature::pair_sizes(&step.collective);
    let mine = Scratch::new(sizes.flat_map(|(out, back)| [out, back]).flat_map(encode).collect());
    let (row, size) = (mine.buffer().len(), board.size());
    let all = Scratch::zeroed(row * size);
    let row_of = |rank: usize| all.buffer().part(rank * row, row);
    // No signature is checked here, so this cannot fail.
    _ = algorithm::share(board, mine.buffer(), row_of).await;
    let word = |rank, index: usize| u64::from_le_bytes(row_of(rank).part(8 * index, 8).read());
    let pair =
        |rank, peer: usize| (word(rank, 2 * peer) as usize, word(rank, 2 * peer + 1) as usize);
    (0..size).map(|rank| (0..size).map(|peer| pair(rank, peer)).collect()).collect()
}
