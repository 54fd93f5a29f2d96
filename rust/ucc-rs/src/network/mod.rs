//! The way to other hosts: one UCX worker, which all teams of a process share.
//!
//! Whichever thread drives a lane drives the worker too. The background thread listens to UCX's
//! descriptor only while some lane asks it to, or while no other thread has come by for a moment.
//! If it always listened, each message of a blocking call would wake it for nothing.

mod device_link;
mod frames;
mod links;
mod report;
mod setup;
mod tag;
mod worker;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::task::Poll;

pub(crate) use device_link::{DeviceLink, Lent, MemoryType};
pub(crate) use frames::Frames;
pub(crate) use links::{Flight, Links, NetBell, Target};
use parking_lot::Mutex;
pub use report::{NetworkReport, network_report};
use setup::UcpContext;
pub use setup::add_fallback_library_folder;
pub(crate) use setup::settings_to_share;
use tag::{Kind, Tag};
use worker::{Operation, Worker};

use crate::Error;
use crate::context::{Hub, Notice, Port};
use crate::libucc::Library;
use crate::parcel::Parcel;

pub(crate) struct Network {
    hub: Weak<Hub>,
    pub(crate) address: Vec<u8>,
    pub(crate) is_tcp_only: bool,
    /// `None` once shut down.
    state: Mutex<Option<State>>,
}

struct State {
    worker: Worker,
    libucc: Option<Arc<Library>>,
    /// Notices and frames that are still being received, oldest first.
    arriving: VecDeque<(Tag, Operation)>,
    /// The frames that have come for each open port, with their senders.
    frames: HashMap<Port, VecDeque<(usize, Parcel)>>,
    news: News,
    /// How many lanes rely on the background thread to notice what happens.
    bells: usize,
    /// Whether a lane has driven the worker since the background thread last looked.
    was_driven: bool,
}

/// What only the background thread may act on, since others hold a lane's lock.
#[derive(Default)]
pub(crate) struct News {
    pub(crate) notices: Vec<(Port, usize, Notice)>,
    pub(crate) has_loss: bool,
}

impl Network {
    pub(crate) fn open(hub: &Arc<Hub>) -> Result<Self, Error> {
        let (context, _, is_tcp_only) = UcpContext::open()?;
        let mut worker = Worker::new(context)?;
        let address = worker.address()?;
        hub.add_network(worker.descriptor()?)?;
        let state = State {
            worker,
            libucc: None,
            arriving: VecDeque::new(),
            frames: HashMap::new(),
            news: News::default(),
            bells: 0,
            was_driven: false,
        };
        Ok(Self { hub: Arc::downgrade(hub), address, is_tcp_only, state: Mutex::new(Some(state)) })
    }

    fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.state.lock().as_mut().map(action)
    }

    /// This process's libucc, started on first use.
    pub(crate) fn libucc(&self) -> Result<Arc<Library>, Error> {
        if let Some(library) = self.with(|state| state.libucc.clone()).flatten() {
            return Ok(library);
        }
        let missing = |reason: &String| Error::new(crate::ErrorKind::System, reason.as_str());
        let library =
            Library::open(setup::libraries()?.ucc.as_ref().map_err(missing)?, self.is_tcp_only)?;
        Ok(self
            .with(|state| state.libucc.get_or_insert(library.clone()).clone())
            .unwrap_or(library))
    }

    /// Starts to keep the frames that come for a team.
    pub(crate) fn open_port(&self, port: Port) {
        self.with(|state| _ = state.frames.entry(port).or_default());
    }

    /// Drops all that has come for a team.
    pub(crate) fn close_port(&self, port: Port) {
        self.with(|state| {
            state.frames.remove(&port);
            let pattern = Tag { kind: Kind::Notice, port, from: 0 }.pack();
            while let Some((_, operation)) = state.worker.take(pattern, tag::PORT_MASK) {
                state.worker.abandon(operation);
            }
        });
    }

    /// Moves data, for a lane.
    pub(crate) fn drive(&self) {
        let needs_background = self.with(|state| {
            state.was_driven = true;
            // What has just completed may belong to a lane whose driver sleeps.
            state.progress() && state.bells > 0 || state.news.is_pending()
        });
        if needs_background == Some(true) {
            self.hub.upgrade().inspect(|hub| hub.kick());
        }
    }

    /// Counts a lane as relying on the background thread, or stops counting it.
    fn set_bell(&self, was_set: bool, wanted: bool) {
        self.with(|state| {
            state.bells = state.bells + usize::from(wanted) - usize::from(was_set);
            if wanted || state.bells == 0 {
                self.listen(state, wanted);
            }
        });
    }

    fn listen(&self, state: &mut State, wanted: bool) {
        let Some(hub) = self.hub.upgrade() else { return };
        if wanted && !state.worker.arm() {
            hub.kick();
        } else if let Ok(descriptor) = state.worker.descriptor() {
            hub.listen_to_network(descriptor, wanted);
        }
    }

    /// The background thread's turn. Returns the news, and whether anything moved.
    pub(crate) fn serve(&self) -> (News, bool) {
        let serve = |state: &mut State| {
            let moved = state.progress();
            (std::mem::take(&mut state.news), moved)
        };
        self.with(serve).unwrap_or_default()
    }

    /// The background thread is about to sleep. False means that it is not listening to the
    /// network, and must come back soon.
    pub(crate) fn prepare_to_sleep(&self) -> bool {
        let prepare = |state: &mut State| {
            let listens = !std::mem::take(&mut state.was_driven) || state.bells > 0;
            if listens {
                self.listen(state, true);
            }
            listens
        };
        self.with(prepare).unwrap_or(true)
    }

    pub(crate) fn tidy(&self) {
        self.with(|state| state.worker.tidy());
    }

    pub(crate) fn shut_down(&self) {
        let state = self.state.lock().take();
        if let Some(State { mut worker, arriving, .. }) = state {
            arriving.into_iter().for_each(|(_, operation)| worker.abandon(operation));
        }
        Parcel::free_pool();
    }
}

impl News {
    fn is_pending(&self) -> bool {
        self.has_loss || !self.notices.is_empty()
    }
}

impl State {
    fn progress(&mut self) -> bool {
        let moved = self.worker.progress();
        self.news.has_loss |= self.worker.take_news();
        while let Some((tag, operation)) = self.worker.take(tag::UNEXPECTED, tag::UNEXPECTED) {
            self.arriving.push_back((Tag::unpack(tag), operation));
        }
        // A message that is only half here holds up its own sender's later ones, and no others.
        let mut held_up = Vec::new();
        for _ in 0..self.arriving.len() {
            let Some((tag, mut operation)) = self.arriving.pop_front() else { break };
            let sender = (tag.port, tag.from);
            match if held_up.contains(&sender) {
                Poll::Pending
            } else {
                self.worker.test(&mut operation)
            } {
                Poll::Ready(true) => self.sort(tag, operation.into_parcel()),
                // Only the loss of the sender cuts a message short. Nothing may follow the gap.
                Poll::Ready(false) => self.sort(Tag { kind: Kind::Frame, ..tag }, Parcel::new(0)),
                Poll::Pending => {
                    held_up.push(sender);
                    self.arriving.push_back((tag, operation));
                }
            }
        }
        moved
    }

    fn sort(&mut self, Tag { kind, port, from }: Tag, parcel: Parcel) {
        if kind == Kind::Frame {
            self.frames.entry(port).and_modify(|frames| frames.push_back((from, parcel)));
        } else if let Ok(notice) = postcard::from_bytes(&parcel.buffer().to_vec()) {
            self.news.notices.push((port, from, notice));
        }
    }
}
