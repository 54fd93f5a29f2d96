//! The switchboard between this process's teams and its peers.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::io::{self, Errno};

use super::fork::PrivateFd;
use super::packet::{Address, Notice, Packet, Pending, Port, ProcessId};
use super::socket::{self, Received};
use super::{Mailbox, Peer, random};
use crate::Error;
use crate::network::Network;
use crate::order::Order;
use crate::progress::Lane;

/// How long a caller may take to show the token.
const GREETING_TIME: Duration = Duration::from_secs(10);

/// UCX does not say so when it lacks descriptors. Starting it and libucc, and a team's first
/// connections, take fewer than this.
const NETWORK_DESCRIPTORS: usize = 64;

/// Keys in the epoll set. Higher keys are peers.
const KICK: u64 = 0;
const NETWORK: u64 = 1;
const LISTENER: u64 = 2;

/// A formed team, as its context sees it.
pub(crate) trait Client: Send + Sync {
    fn lanes(&self) -> [Arc<Lane>; 2];

    /// Lets the collectives go on after a change in their order.
    fn poll_collectives(&self);

    /// Tells rank `asker` where this rank stands.
    fn answer_roll_call(&self, asker: usize, waiting_in: Option<Pending>);

    /// Tells the members that another team of this process has failed.
    fn warn(&self, cause: &Error);

    /// Answers a notice that has just been filed, where it needs an answer.
    fn hear(&self, from: usize, notice: &Notice);

    /// Passes a fault on to other hosts, if one is due.
    fn relay(&self);
}

struct Entry {
    mailbox: Arc<Mailbox>,
    client: Option<Arc<dyn Client>>,
}

pub(crate) struct Hub {
    pub(crate) address: Address,
    /// It is locked after a lane, and never before one.
    pub(crate) order: Arc<Mutex<Order>>,
    epoll: PrivateFd,
    kick: PrivateFd,
    listener: PrivateFd,
    stopped: AtomicBool,
    next_key: AtomicU64,
    next_port: AtomicU32,
    peers: Mutex<HashMap<u64, (Instant, Arc<Peer>)>>,
    teams: Mutex<BTreeMap<Port, Entry>>,
    /// Why waiting callers cannot be accepted, while that is so.
    accept_error: Mutex<Option<Errno>>,
    network: OnceLock<Arc<Network>>,
    opening_network: Mutex<()>,
}

impl Hub {
    pub(super) fn new() -> io::Result<Self> {
        let address = Address { id: random()?, token: random()? };
        let hub = Self {
            address,
            order: Arc::default(),
            epoll: PrivateFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            kick: PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
            listener: socket::listen(address.id)?,
            stopped: AtomicBool::new(false),
            next_key: AtomicU64::new(LISTENER + 1),
            next_port: AtomicU32::new(0),
            peers: Mutex::default(),
            teams: Mutex::default(),
            accept_error: Mutex::default(),
            network: OnceLock::new(),
            opening_network: Mutex::default(),
        };
        // Edge-triggered: a kick then needs no read, and a failing accept does not spin.
        let edge = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&hub.epoll, &hub.kick, epoll::EventData::new_u64(KICK), edge)?;
        epoll::add(&hub.epoll, &hub.listener, epoll::EventData::new_u64(LISTENER), edge)?;
        Ok(hub)
    }

    /// Wakes the background thread.
    pub(crate) fn kick(&self) {
        _ = io::write(&self.kick, &1u64.to_ne_bytes());
    }

    pub(super) fn stop(&self) {
        self.stopped.store(true, Relaxed);
        self.kick();
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// Starts to keep the mail of a team that is forming.
    pub(crate) fn open_port(&self, mailbox: Arc<Mailbox>) -> Port {
        let port = self.next_port.fetch_add(1, Relaxed);
        self.teams.lock().insert(port, Entry { mailbox, client: None });
        port
    }

    pub(crate) fn attach(&self, port: Port, client: Arc<dyn Client>) {
        self.teams.lock().entry(port).and_modify(|entry| entry.client = Some(client));
    }

    pub(crate) fn close_port(&self, port: Port) {
        self.teams.lock().remove(&port);
        self.network().inspect(|network| network.close_port(port));
    }

    pub(crate) fn client(&self, port: Port) -> Option<Arc<dyn Client>> {
        self.teams.lock().get(&port)?.client.clone()
    }

    pub(crate) fn clients(&self) -> Vec<Arc<dyn Client>> {
        self.teams.lock().values().filter_map(|entry| entry.client.clone()).collect()
    }

    pub(super) fn lanes(&self) -> Vec<Arc<Lane>> {
        self.clients().iter().flat_map(|client| client.lanes()).collect()
    }

    /// How many processes of this host are known to take part in the job, this one included.
    pub(crate) fn processes(&self) -> usize {
        1 + self.peers.lock().values().filter(|(_, peer)| peer.id.get().is_some()).count()
    }

    /// The connection to a process, once it is made.
    pub(crate) fn peer(&self, id: ProcessId) -> Result<Option<Arc<Peer>>, Error> {
        match (Self::find(&self.peers.lock(), id), *self.accept_error.lock()) {
            (None, Some(errno)) => Err(Error::os("accept a connection", errno)),
            (peer, _) => Ok(peer),
        }
    }

    fn find(peers: &HashMap<u64, (Instant, Arc<Peer>)>, id: ProcessId) -> Option<Arc<Peer>> {
        peers.values().map(|(_, peer)| peer).find(|peer| peer.id.get() == Some(&id)).cloned()
    }

    /// Whether a process shares this host. If so, [`Hub::peer`] has it now or soon.
    ///
    /// Both sides call, but only the call from the lower id is kept, so a pair has one socket.
    pub(crate) fn reach(&self, address: Address) -> Result<bool, Error> {
        let mut peers = self.peers.lock();
        if Self::find(&peers, address.id).is_some() {
            return Ok(true);
        }
        let failed = |errno| Error::os("connect to another rank", errno);
        let Some(socket) = socket::connect(address.id).map_err(failed)? else {
            return Ok(false);
        };
        if self.address.id < address.id {
            let (key, peer) = self.watch(socket).map_err(failed)?;
            peer.id.get_or_init(|| address.id);
            peer.send(&Packet::Hello { caller: self.address.id, token: address.token });
            peers.insert(key, (Instant::now(), peer));
        }
        Ok(true)
    }

    fn watch(&self, socket: PrivateFd) -> io::Result<(u64, Arc<Peer>)> {
        let key = self.next_key.fetch_add(1, Relaxed);
        epoll::add(&self.epoll, &socket, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?;
        Ok((key, Arc::new(Peer::new(socket))))
    }

    /// Sleeps until something arrives or for `limit`, and delivers it.
    pub(super) fn listen(&self, limit: Duration, scratch: &mut Listening) {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        scratch.events.clear();
        _ = epoll::wait(&self.epoll, spare_capacity(&mut scratch.events), Some(&limit));
        for event in &scratch.events {
            match event.data.u64() {
                KICK | NETWORK => {}
                LISTENER => self.accept(),
                key => self.read(key, &mut scratch.packet),
            }
        }
    }

    /// Retries what could not be done at once, and hangs up on callers that stay silent.
    pub(super) fn tidy(&self, scratch: &mut Listening) {
        if self.accept_error.lock().is_some() {
            self.accept();
        }
        self.network().inspect(|network| network.tidy());
        let peers = self.peers.lock().clone();
        for (key, (since, peer)) in peers {
            peer.flush();
            if peer.id.get().is_none() && since.elapsed() > GREETING_TIME {
                self.read(key, &mut scratch.packet);
                if peer.id.get().is_none() {
                    self.hang_up(key, &peer);
                }
            }
        }
    }

    fn accept(&self) {
        let accept_all = || {
            while let Some(socket) = socket::accept(&self.listener)? {
                let (key, peer) = self.watch(socket)?;
                self.peers.lock().insert(key, (Instant::now(), peer));
            }
            Ok(())
        };
        let error = accept_all().err();
        *self.accept_error.lock() = error;
    }

    fn read(&self, key: u64, bytes: &mut [u8]) {
        let Some((_, peer)) = self.peers.lock().get(&key).cloned() else { return };
        loop {
            let (len, fd) = match peer.receive(bytes) {
                Received::Packet { len, fd } => (len, fd),
                Received::Nothing => return,
                Received::Closed => return self.hang_up(key, &peer),
            };
            match (postcard::from_bytes(&bytes[..len]), peer.id.get()) {
                (Ok(Packet::Hello { caller, token }), None) if token == self.address.token => {
                    peer.id.get_or_init(|| caller);
                    self.mailboxes().iter().for_each(|mailbox| mailbox.update(|_| ()));
                }
                (_, None) => return self.hang_up(key, &peer),
                (Ok(Packet::Team { port, from, notice }), _) => {
                    self.deliver(port, from, notice, fd)
                }
                (Ok(Packet::Heap), _) => peer.heap.receive(fd),
                _ => {}
            }
        }
    }

    fn mailboxes(&self) -> Vec<Arc<Mailbox>> {
        self.teams.lock().values().map(|entry| entry.mailbox.clone()).collect()
    }

    fn hang_up(&self, key: u64, peer: &Peer) {
        self.peers.lock().remove(&key);
        if let Some(socket) = peer.close() {
            _ = epoll::delete(&self.epoll, socket);
        }
        if peer.id.get().is_some() {
            self.mailboxes().iter().for_each(|mailbox| mailbox.raise_alarm());
        }
    }

    fn deliver(&self, port: Port, from: usize, notice: Notice, fd: Option<OwnedFd>) {
        let entry = self.teams.lock().get(&port).map(|e| (e.mailbox.clone(), e.client.clone()));
        let Some((mailbox, client)) = entry else { return };
        if !mailbox.file(from, notice.clone(), fd) {
            return;
        }
        match (client, &notice) {
            (Some(client), Notice::RollCall) => {
                client.answer_roll_call(
                    from,
                    self.lanes().iter().find_map(|lane| lane.lock().oldest()),
                );
            }
            (Some(client), _) => client.hear(from, &notice),
            (None, _) => {}
        }
    }

    pub(super) fn network(&self) -> Option<&Arc<Network>> {
        self.network.get()
    }

    /// The network, started if need be, and ready for the team at `port`.
    pub(crate) fn open_network(self: &Arc<Self>, port: Port) -> Result<Arc<Network>, Error> {
        let _only_one = self.opening_network.lock();
        let spare = (0..NETWORK_DESCRIPTORS).map(|_| io::fcntl_dupfd_cloexec(&self.kick, 0));
        drop(
            spare
                .collect::<io::Result<Vec<_>>>()
                .map_err(|e| Error::os("connect to other hosts", e))?,
        );
        let network = match self.network.get() {
            Some(network) => network.clone(),
            None => Arc::new(Network::open(self).map_err(Error::with_memory_limits)?),
        };
        self.network.get_or_init(|| network.clone()).open_port(port);
        self.kick();
        Ok(network)
    }

    pub(crate) fn add_network(&self, descriptor: BorrowedFd<'_>) -> Result<(), Error> {
        let (key, flags) = (epoll::EventData::new_u64(NETWORK), epoll::EventFlags::ONESHOT);
        epoll::add(&self.epoll, descriptor, key, flags)
            .map_err(|errno| Error::os("listen to UCX", errno))
    }

    /// Lets the network's descriptor wake the background thread once, or not at all.
    pub(crate) fn listen_to_network(&self, descriptor: BorrowedFd<'_>, wanted: bool) {
        let mut flags = epoll::EventFlags::ONESHOT;
        flags.set(epoll::EventFlags::IN, wanted);
        _ = epoll::modify(&self.epoll, descriptor, epoll::EventData::new_u64(NETWORK), flags);
    }

    /// Drives the network and delivers what has come from other hosts. True if anything moved.
    pub(super) fn serve_network(&self) -> bool {
        let Some(network) = self.network() else { return false };
        let (news, moved) = network.serve();
        for (port, from, notice) in news.notices {
            self.deliver(port, from, notice, None);
        }
        if news.has_loss {
            self.mailboxes().iter().for_each(|mailbox| mailbox.raise_alarm());
        }
        self.clients().iter().for_each(|client| client.relay());
        moved
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        // Closed teams may still point at their peers.
        self.peers.get_mut().values().for_each(|(_, peer)| drop(peer.close()));
    }
}

/// The background thread's room for what it receives.
pub(super) struct Listening {
    events: Vec<epoll::Event>,
    packet: Vec<u8>,
}

impl Listening {
    pub(super) fn new() -> Self {
        Self { events: Vec::with_capacity(64), packet: vec![0; socket::MAX_PACKET] }
    }
}
