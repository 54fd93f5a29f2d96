//! A simulated rank: its threads and futures as the shim has them, around a real [`Order`].

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::program::{Label, Op};
use crate::call::origin::{CallbackId, Caller};
use crate::order::callbacks::CallbackWait;
use crate::order::membership::CallRef;
use crate::order::release::Executor;
use crate::order::vote::VoteMessage;
use crate::order::*;

/// One group's released calls, and the messages that it has yet to deliver.
#[derive(Default)]
pub(super) struct Lane {
    pub(super) calls: VecDeque<Posted>,
    released: u64,
    pub(super) send_slot: RefCell<Vec<(usize, VoteMessage)>>,
}

impl Executor for Lane {
    fn release(&mut self, call: Posted) {
        self.released += 1;
        call.completion.set_sequence(self.released);
        self.calls.push_back(call);
    }

    fn released(&self) -> u64 {
        self.released
    }

    fn is_drained(&self) -> bool {
        self.calls.is_empty()
    }

    fn call(&self, sequence: u64) -> Option<&Posted> {
        self.calls.iter().find(|call| call.completion.sequence() == sequence)
    }

    fn send(&self, rank: usize, message: VoteMessage) {
        self.send_slot.borrow_mut().push((rank, message));
    }
}

/// The program, or a callback. An inline callback is on top of the frame that attached it.
#[derive(Clone)]
struct Frame {
    caller: Caller,
    ops: VecDeque<Op>,
    /// The future that it completes when it has returned.
    future: Option<Label>,
    is_waiting: bool,
}

pub(super) struct Rank {
    index: usize,
    pub(super) order: Order,
    pub(super) groups: Vec<(Arc<Membership>, Lane)>,
    threads: Vec<Vec<Frame>>,
    last_id: CallbackId,
    /// The call at the root of each call's or callback's future, and who posted that.
    roots: HashMap<Label, (CallRef, Caller)>,
    has_future: HashSet<Label>,
    complete: HashSet<Label>,
    /// The callbacks that wait for each future, and those that wait for a call to end.
    attached: HashMap<Label, Vec<Frame>>,
    completions: Vec<(Label, Frame)>,
    started: Arc<Mutex<Vec<Frame>>>,
}

impl Rank {
    pub(super) fn new(index: usize, groups: Vec<Membership>, program: &[Op]) -> Self {
        let mut order = Order::default();
        let groups = Vec::from_iter(groups.into_iter().map(|g| (Arc::new(g), Lane::default())));
        groups.iter().for_each(|(group, _)| order.open(group.clone()));
        Self {
            index,
            order,
            groups,
            threads: vec![vec![frame(Caller::Program, program, None)]],
            last_id: 0,
            roots: HashMap::new(),
            has_future: HashSet::new(),
            complete: HashSet::new(),
            attached: HashMap::new(),
            completions: Vec::new(),
            started: Arc::default(),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        let has_calls = self
            .groups
            .iter()
            .any(|(group, lane)| !lane.calls.is_empty() || self.order.has_entries(group.id));
        self.threads.is_empty() && !has_calls && self.order.callbacks.is_empty()
    }

    pub(super) fn label_of(&self, call: &Posted) -> Label {
        let is_it = |(root, _): &(CallRef, _)| Arc::ptr_eq(&root.completion, &call.completion);
        self.roots.iter().filter(|(_, root)| is_it(root)).map(|(&label, _)| label).min().unwrap()
    }

    pub(super) fn poll(&mut self, group: usize, now: Instant) {
        let (membership, lane) = &mut self.groups[group];
        if membership.is_active() {
            self.order.poll(membership.id, lane, now);
        }
    }

    /// Tells the order of one future whose call has ended.
    pub(super) fn settle(&mut self, choice: usize, now: Instant) {
        let at = choice % self.completions.len().max(1);
        if self.completions.get(at).is_some_and(|(call, _)| self.has_ended(*call)) {
            let (_, frame) = self.completions.swap_remove(at);
            self.ready(frame, now);
        }
    }

    /// Lets one thread take one step.
    pub(super) fn step(&mut self, choice: usize, now: Instant) {
        self.threads.extend(self.started.lock().drain(..).map(|frame| vec![frame]));
        if self.threads.is_empty() {
            return;
        }
        let mut stack = self.threads.swap_remove(choice % self.threads.len());
        let mut top = stack.pop().unwrap();
        // A call's future is complete while its unseen callbacks run.
        if let Caller::Callback(id) = top.caller
            && !self.order.callbacks[&id].is_tracked
        {
            self.complete.extend(top.future);
        }
        if let Some(op) = top.ops.pop_front() {
            let inline = self.run(op, &mut top, now);
            stack.extend([top].into_iter().chain(inline));
        } else if let Some(future) = top.future.take() {
            self.complete(future, now);
            stack.push(top);
        } else if let Caller::Callback(id) = top.caller {
            self.order.finish(id, now);
        }
        self.threads.extend((!stack.is_empty()).then_some(stack));
    }

    fn has_ended(&self, call: Label) -> bool {
        self.roots.get(&call).is_some_and(|(root, _)| root.completion.has_ended())
    }

    fn ready(&mut self, frame: Frame, now: Instant) {
        let (Caller::Callback(id), started) = (frame.caller, self.started.clone()) else { return };
        self.order.ready(id, Box::new(move || started.lock().push(frame)), now);
    }

    fn complete(&mut self, future: Label, now: Instant) {
        self.complete.insert(future);
        for frame in self.attached.remove(&future).unwrap_or_default() {
            self.ready(frame, now);
        }
    }

    fn reserve(
        &mut self,
        root: Label,
        is_tracked: bool,
        caller: Caller,
        now: Instant,
    ) -> CallbackId {
        self.last_id += 1;
        self.order.reserve(self.last_id, self.roots[&root].0.clone(), is_tracked, caller, now);
        self.last_id
    }

    /// Gives a callback that must run inline.
    fn run(&mut self, op: Op, top: &mut Frame, now: Instant) -> Option<Frame> {
        let caller = top.caller;
        match op {
            Op::Post { call, group, is_foreign } => {
                let as_foreign = Caller::Foreign(self.order.callback_of(caller));
                let poster = if is_foreign { as_foreign } else { caller };
                let ((membership, lane), completion) = (&mut self.groups[group], Arc::default());
                let posted = Posted::new("call", None, Duration::MAX, &completion);
                if poster == Caller::Program && !membership.is_active() {
                    lane.release(posted);
                } else {
                    assert!(self.order.post(membership.id, posted, poster, now).is_ok());
                }
                self.roots
                    .insert(call, (CallRef { group: membership.clone(), completion }, caller));
            }
            Op::GetFuture { call, unseen } => {
                self.has_future.insert(call);
                if self.has_ended(call) {
                    self.complete(call, now);
                    unseen.into_iter().rev().for_each(|op| top.ops.push_front(op));
                } else {
                    let id = self.reserve(call, false, caller, now);
                    self.completions.push((call, frame(Caller::Callback(id), &unseen, Some(call))));
                }
            }
            Op::Then { only_on: Some(rank), .. } if rank != self.index => {}
            Op::Then { callback, parent, body, foreign, .. } => {
                let id = self.reserve(parent, true, caller, now);
                let mut frame = frame(Caller::Callback(id), &body, Some(callback));
                self.roots.insert(callback, self.roots[&parent].clone());
                self.has_future.insert(callback);
                // One that waits for a later call could not run inline on any backend.
                let waits_for_later = body.first().is_some_and(
                    |op| matches!(op, Op::CallbackWait { label, .. } if *label > callback),
                );
                if !self.complete.contains(&parent) {
                    frame.ops.extend(foreign);
                    self.attached.entry(parent).or_default().push(frame);
                } else if waits_for_later {
                    self.ready(frame, now);
                } else {
                    foreign.into_iter().rev().for_each(|op| top.ops.push_front(op));
                    self.order.start(id, now);
                    return Some(frame);
                }
            }
            Op::CallbackWait { label, is_visible } => {
                let is_over = match self.has_future.contains(&label) {
                    true => self.complete.contains(&label),
                    false => self.has_ended(label),
                };
                let root = self.roots.get(&label).filter(|(_, poster)| *poster != caller);
                let awaited = root.filter(|_| is_visible && !is_over).map(|(root, _)| root.clone());
                if let Caller::Callback(id) = caller
                    && std::mem::replace(&mut top.is_waiting, awaited.is_some())
                        != awaited.is_some()
                {
                    let wait = awaited.map(|call| CallbackWait { call, has_limit: false });
                    self.order.set_wait(id, wait, now);
                }
                if !is_over {
                    top.ops.push_front(op);
                }
            }
        }
        None
    }
}

fn frame(caller: Caller, ops: &[Op], future: Option<Label>) -> Frame {
    Frame { caller, ops: ops.iter().cloned().collect(), future, is_waiting: false }
}
