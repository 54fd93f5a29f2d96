//! The way to other hosts: one UCX worker, which all teams of a process share.
//!
//! Whichever thread drives a lane drives the worker too. The progress thread listens to UCX's
//! descriptor only while some lane asks it to, or while no other thread has polled the worker.
//! If it always listened, each message of a blocking call would wake it for nothing.

pub(crate) mod config;
pub(crate) mod device_link;
pub(crate) mod frames;
pub(crate) mod operation;
pub(crate) mod report;
mod tag;
pub(crate) mod tagged;
pub(crate) mod team;
mod worker;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::task::Poll;

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;

use self::config::UcpContext;
use self::operation::Operation;
use self::tag::{Tag, TagKind};
use self::worker::Worker;
use crate::base::error::{Error, Result};
use crate::base::id::TeamId;
use crate::memory::bounce::BounceBuffer;
use crate::progress::reactor::{Reactor, WAKE_ONLY};

pub(crate) struct Network {
    reactor: Weak<Reactor>,
    pub(crate) address: Vec<u8>,
    pub(crate) is_tcp_only: bool,
    /// `None` once shut down.
    state: Mutex<Option<State>>,
}

struct State {
    worker: Worker,
    /// Control messages and frames that are still being received, oldest first.
    arriving: VecDeque<(Tag, Operation)>,
    /// The frames that have come for each team, with their senders.
    frames: HashMap<TeamId, VecDeque<(usize, BounceBuffer)>>,
    events: Events,
    /// How many lanes rely on the progress thread to notice what happens.
    doorbells: usize,
    /// Whether a lane has driven the worker since the progress thread last looked.
    was_driven: bool,
}

/// Only the progress thread acts on these, because any other thread in here holds a lane's lock.
#[derive(Default)]
pub(crate) struct Events {
    pub(crate) control_messages: Vec<(TeamId, usize, Vec<u8>)>,
    pub(crate) has_loss: bool,
}

impl Network {
    pub(crate) fn open(reactor: &Arc<Reactor>) -> Result<Self> {
        let (context, _, is_tcp_only) = UcpContext::open()?;
        let mut worker = Worker::new(context)?;
        let address = worker.address()?;
        let added = reactor.add(worker.descriptor()?, WAKE_ONLY, EventFlags::ONESHOT);
        added.map_err(|errno| Error::os("listen to UCX", errno))?;
        let (arriving, frames, events, doorbells, was_driven) = Default::default();
        let state =
            Mutex::new(Some(State { worker, arriving, frames, events, doorbells, was_driven }));
        Ok(Self { reactor: Arc::downgrade(reactor), address, is_tcp_only, state })
    }

    fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.state.lock().as_mut().map(action)
    }

    /// Starts to keep the frames that come for a team.
    pub(crate) fn add_team(&self, team_id: TeamId) {
        self.with(|state| _ = state.frames.entry(team_id).or_default());
    }

    /// Drops all that has come for a team.
    pub(crate) fn remove_team(&self, team_id: TeamId) {
        self.with(|state| {
            state.frames.remove(&team_id);
            let pattern = Tag { kind: TagKind::Control, team_id, from: 0 }.pack();
            while let Some((_, operation)) = state.worker.probe(pattern, tag::TEAM_ID_MASK) {
                state.worker.abandon(operation);
            }
        });
    }

    /// Moves data, for a lane.
    pub(crate) fn drive(&self) {
        let needs_background = self.with(|state| {
            state.was_driven = true;
            // What has just completed may belong to a lane whose driver sleeps.
            state.progress() && state.doorbells > 0 || state.events.is_pending()
        });
        if needs_background == Some(true) {
            self.reactor.upgrade().inspect(|reactor| reactor.wake());
        }
    }

    /// Counts a lane as relying on the progress thread, or stops counting it.
    fn set_doorbell(&self, was_set: bool, wanted: bool) {
        self.with(|state| {
            state.doorbells = state.doorbells + usize::from(wanted) - usize::from(was_set);
            if wanted || state.doorbells == 0 {
                self.listen(state, wanted);
            }
        });
    }

    fn listen(&self, state: &mut State, wanted: bool) {
        let Some(reactor) = self.reactor.upgrade() else { return };
        if wanted && !state.worker.arm() {
            reactor.wake();
        } else if let Ok(descriptor) = state.worker.descriptor() {
            reactor.wake_once_on(descriptor, wanted);
        }
    }

    /// The progress thread's turn. Returns the events, and whether anything moved.
    pub(crate) fn serve(&self) -> (Events, bool) {
        let serve = |state: &mut State| {
            let moved = state.progress();
            (std::mem::take(&mut state.events), moved)
        };
        self.with(serve).unwrap_or_default()
    }

    /// The progress thread is about to sleep. False means that it is not listening to the
    /// network, and must come back soon.
    pub(crate) fn prepare_to_sleep(&self) -> bool {
        let prepare = |state: &mut State| {
            let listens = !std::mem::take(&mut state.was_driven) || state.doorbells > 0;
            if listens {
                self.listen(state, true);
            }
            listens
        };
        self.with(prepare).unwrap_or(true)
    }

    pub(crate) fn clean_up(&self) {
        self.with(|state| state.worker.clean_up());
    }

    pub(crate) fn shut_down(&self) {
        let state = self.state.lock().take();
        if let Some(State { mut worker, arriving, .. }) = state {
            arriving.into_iter().for_each(|(_, operation)| worker.abandon(operation));
        }
        BounceBuffer::free_pool();
    }
}

impl Events {
    fn is_pending(&self) -> bool {
        self.has_loss || !self.control_messages.is_empty()
    }
}

impl State {
    fn progress(&mut self) -> bool {
        let moved = self.worker.progress();
        self.events.has_loss |= self.worker.take_loss();
        while let Some((tag, operation)) = self.worker.probe(tag::UNEXPECTED, tag::UNEXPECTED) {
            self.arriving.push_back((Tag::unpack(tag), operation));
        }
        // A message that is only half here holds up its own sender's later ones, and no others.
        let mut incomplete = Vec::new();
        for _ in 0..self.arriving.len() {
            let Some((tag, mut operation)) = self.arriving.pop_front() else { break };
            let sender = (tag.team_id, tag.from);
            let is_next = !incomplete.contains(&sender);
            match if is_next { self.worker.test(&mut operation) } else { Poll::Pending } {
                Poll::Ready(true) => self.deliver(tag, operation.into_bounce()),
                // The sender was lost. An empty frame tells the reader to ignore its later ones.
                Poll::Ready(false) => {
                    self.deliver(Tag { kind: TagKind::Frame, ..tag }, BounceBuffer::new(0))
                }
                Poll::Pending => {
                    incomplete.push(sender);
                    self.arriving.push_back((tag, operation));
                }
            }
        }
        moved
    }

    fn deliver(&mut self, Tag { kind, team_id, from }: Tag, bounce: BounceBuffer) {
        if kind == TagKind::Frame {
            self.frames.entry(team_id).and_modify(|frames| frames.push_back((from, bounce)));
        } else {
            self.events.control_messages.push((team_id, from, bounce.buffer().to_vec()));
        }
    }
}
