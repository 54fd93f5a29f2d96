//! Processes, their store and their network, on virtual time.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;

use super::rank;
use crate::base::error::{Error, Result};
use crate::context::directory::Directory;
use crate::team::TeamSpec;
use crate::team::bootstrap::pieces::Assembly;
use crate::team::bootstrap::tables::{Agreed, Processes};
use crate::transport::control::Piece;

pub(super) const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Halt {
    Stop,
    Kill,
}

/// What a process has used in forming its latest team.
#[derive(Clone, Default)]
pub(super) struct Counts {
    pub(super) keys: BTreeSet<String>,
    pub(super) writes: usize,
    pub(super) reads: usize,
    /// Keys and values.
    pub(super) bytes_written: usize,
    pub(super) bytes_read: usize,
    pub(super) largest_value: usize,
    pub(super) sockets_tried: BTreeSet<usize>,
    pub(super) ucx_links: usize,
    pub(super) has_opened_ucx: bool,
    pub(super) bytes_sent: usize,
    pub(super) bytes_received: usize,
    /// Its writes, sends and tries of sockets: all that others can notice.
    pub(super) actions: usize,
    pub(super) ended: Duration,
}

pub(super) enum Message {
    /// A table that the ranks share, where real ones would each hold a copy.
    Shared(Arc<dyn Any + Send + Sync>),
    Piece(Piece),
    GaveUp(Error),
    /// Stands for the sender's segment.
    Segment,
    Connected,
    /// The sender has ended.
    Closed,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) shared: BTreeMap<usize, VecDeque<Arc<dyn Any + Send + Sync>>>,
    pub(super) pieces: BTreeMap<usize, Assembly>,
    pub(super) segments: BTreeSet<usize>,
    pub(super) closed: BTreeSet<usize>,
    pub(super) failure: Option<Error>,
    pub(super) has_news: bool,
}

/// Its id is its index.
#[derive(Default)]
pub(super) struct Node {
    pub(super) host: usize,
    /// Processes of one host that differ in this cannot connect.
    pub(super) user: usize,
    /// `None` if it never comes.
    pub(super) arrival: Option<Duration>,
    /// What becomes of it after this many actions.
    pub(super) fault: Option<(usize, Halt)>,
    pub(super) halted: Option<(Duration, Halt)>,
    pub(super) lacks_ucx: bool,
    /// Nothing passes between it and other hosts, except through the store.
    pub(super) is_cut_off: bool,
    pub(super) ucx_settings: String,
    pub(super) directory: Directory,
    /// Entered in `directory` when that is next used, which spares the largest test the time.
    pub(super) learnt: Option<Arc<Processes>>,
    pub(super) sockets: BTreeSet<usize>,
    /// Those that have a socket or an endpoint to it.
    pub(super) watchers: BTreeSet<usize>,
    pub(super) inbox: Inbox,
    /// When its uplink has sent all that it was given.
    pub(super) sent_by: Duration,
    pub(super) wakes_at: Duration,
    pub(super) counts: Counts,
}

/// The process to wake, and perhaps a sender and its message.
type Event = (usize, Option<(usize, Message)>);

#[derive(Default)]
pub(super) struct Cluster {
    pub(super) now: Duration,
    pub(super) nodes: Vec<Node>,
    pub(super) store: HashMap<String, Vec<u8>>,
    pub(super) rng: Rng,
    pub(super) address_bytes: usize,
    /// Whether tables are encoded and cut into pieces, as between real processes.
    pub(super) encodes: bool,
    /// Whether some of what ranks read and receive is damaged.
    pub(super) damages: bool,
    /// Whether all processes are in a live team.
    pub(super) has_live_team: bool,
    pub(super) stall_time: Option<Duration>,
    pub(super) warnings: Vec<String>,
    /// The ranks that were asked for their stacks, at each asking.
    pub(super) stacks_shown: Vec<Vec<usize>>,
    /// The sizes of the shared tables, by address.
    pub(super) sizes: HashMap<usize, (Weak<dyn Any + Send + Sync>, usize)>,
    /// By time, and then by age.
    events: BTreeMap<(Duration, u64), Event>,
    event_count: u64,
}

/// `None` for a process that never came, or was halted.
pub(super) type Outcome = Option<Result<Agreed>>;

impl Cluster {
    /// Process `n` runs on host `hosts[n]`, and arrives within `spread`.
    pub(super) fn new(hosts: impl IntoIterator<Item = usize>, spread: Duration, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let node =
            |host| Node { host, arrival: Some(spread.mul_f64(rng.f64())), ..Node::default() };
        let nodes = hosts.into_iter().map(node).collect();
        Self { nodes, rng, address_bytes: 1500, encodes: true, ..Self::default() }
    }

    pub(super) fn schedule(&mut self, at: Duration, to: usize, message: Option<(usize, Message)>) {
        self.event_count += 1;
        self.events.insert((at, self.event_count), (to, message));
    }

    /// Over a link of 1 GB/s and 20 µs, or a socket that is no faster.
    pub(super) fn transmit(&mut self, from: usize, to: usize, bytes: usize, message: Message) {
        let (sender, receiver) = (&self.nodes[from], &self.nodes[to]);
        if sender.host != receiver.host && (sender.is_cut_off || receiver.is_cut_off) {
            return;
        }
        let sender = &mut self.nodes[from];
        sender.sent_by = sender.sent_by.max(self.now) + Duration::from_nanos(bytes as u64);
        sender.counts.bytes_sent += bytes;
        let at = sender.sent_by + Duration::from_micros(20);
        self.nodes[to].counts.bytes_received += bytes;
        self.schedule(at, to, Some((from, message)));
    }

    /// Counts an action. False if the process is halted, and so does not take it.
    pub(super) fn acts(&mut self, process: usize) -> bool {
        let node = &mut self.nodes[process];
        if let Some((_, halt)) = node.fault.take_if(|(after, _)| *after == node.counts.actions) {
            node.halted = Some((self.now, halt));
            for watcher in node.watchers.clone().into_iter().filter(|_| halt == Halt::Kill) {
                self.transmit(process, watcher, 0, Message::Closed);
            }
        }
        let node = &mut self.nodes[process];
        node.counts.actions += 1;
        node.halted.is_none()
    }

    pub(super) fn is_dead(&self, process: usize) -> bool {
        matches!(self.nodes[process].halted, Some((_, Halt::Kill)))
    }

    /// Forms a team of all processes.
    pub(super) fn form(&mut self) -> Vec<Outcome> {
        self.form_among(&Vec::from_iter(0..self.nodes.len()), |_| {})
    }

    /// Forms a team in which process `members[r]` is rank `r`. The clock starts at zero.
    pub(super) fn form_among(
        &mut self,
        members: &[usize],
        adjust: impl Fn(&mut TeamSpec),
    ) -> Vec<Outcome> {
        (self.now, self.events) = Default::default();
        for node in &mut self.nodes {
            (node.inbox, node.counts, node.sent_by) = Default::default();
        }
        let spec = |rank| {
            let (name, global_ranks, size) = ("dp".to_owned(), Vec::new(), members.len());
            let (timeout, engine, deterministic) = (TIMEOUT, None, None);
            let mut spec =
                TeamSpec { name, rank, size, global_ranks, timeout, engine, deterministic };
            adjust(&mut spec);
            spec
        };
        let specs = Vec::from_iter((0..members.len()).map(spec));
        let cluster = Rc::new(RefCell::new(std::mem::take(self)));
        let mut running = HashMap::<_, (_, Pin<Box<dyn Future<Output = _>>>)>::new();
        for (rank, &process) in members.iter().enumerate() {
            let Some(arrival) = cluster.borrow().nodes[process].arrival else { continue };
            cluster.borrow_mut().nodes[process].wakes_at = arrival;
            cluster.borrow_mut().schedule(arrival, process, None);
            let future = rank::form(cluster.clone(), members, &specs[rank]);
            running.insert(process, (rank, Box::pin(future)));
        }
        let mut outcomes = Vec::from_iter(members.iter().map(|_| None));
        loop {
            let Some(process) = cluster.borrow_mut().next_awake() else { break };
            let Some((rank, future)) = running.get_mut(&process) else { continue };
            let poll = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let mut cluster = cluster.borrow_mut();
            assert!(cluster.now < 10 * TIMEOUT, "rank {rank} hangs");
            if cluster.nodes[process].halted.is_some() {
                running.remove(&process);
            } else if let Poll::Ready(outcome) = poll {
                (outcomes[*rank], cluster.nodes[process].counts.ended) =
                    (Some(outcome), cluster.now);
                running.remove(&process);
            }
        }
        assert!(running.is_empty());
        *self = cluster.take();
        outcomes
    }

    fn next_awake(&mut self) -> Option<usize> {
        loop {
            let ((at, _), (process, message)) = self.events.pop_first()?;
            let Node { inbox, wakes_at, arrival, .. } = &mut self.nodes[process];
            self.now = at;
            inbox.has_news |= message.is_some();
            match message {
                None if at != *wakes_at => continue,
                None | Some((_, Message::Connected)) => {}
                Some((from, Message::Shared(table))) => {
                    inbox.shared.entry(from).or_default().push_back(table);
                }
                Some((from, Message::Piece(piece))) => {
                    inbox.pieces.entry(from).or_default().push(piece);
                }
                Some((_, Message::GaveUp(cause))) => _ = inbox.failure.get_or_insert(cause),
                Some((from, Message::Segment)) => _ = inbox.segments.insert(from),
                Some((from, Message::Closed)) => _ = inbox.closed.insert(from),
            }
            if arrival.is_some_and(|arrival| arrival <= at) {
                return Some(process);
            }
        }
    }
}
