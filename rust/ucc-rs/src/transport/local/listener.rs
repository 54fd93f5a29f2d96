//! Makes and accepts this process's connections to the other processes of its host.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;
use rustix::io::{self, Errno};
use serde::{Deserialize, Serialize};

use super::connection::{Connection, Packet};
use super::socket::{self, Domain, Received};
use crate::base::error::{Error, Result};
use crate::base::fork::PrivateFd;
use crate::base::id::{ProcessId, TeamId, random};
use crate::progress::reactor::{Reactor, WAKE_ONLY};

/// How long a process that connects may take to present the token.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// The reactor's key for the listening socket. Higher keys are connections.
const LISTENING: u64 = WAKE_ONLY + 1;

/// All that is needed to connect to a process. Only the members of its teams learn it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) id: ProcessId,
    /// Proves that the caller is one, since anyone on the host can list the sockets.
    pub(crate) token: u128,
}

/// What the connections report to the context.
pub(crate) enum Incoming {
    Connected,
    Disconnected(ProcessId),
    Message {
        team_id: TeamId,
        from: usize,
        message: Vec<u8>,
        fd: Option<OwnedFd>,
    },
    /// A request of `ucc-rs status`.
    Inspection(Arc<Connection>, Vec<u8>),
}

/// The connections by key, each with the time at which it was made.
type Peers = HashMap<u64, (Instant, Arc<Connection>)>;

pub(crate) struct Listener {
    pub(crate) address: Address,
    pub(crate) domain: Domain,
    reactor: Arc<Reactor>,
    socket: PrivateFd,
    next_key: AtomicU64,
    peers: Mutex<Peers>,
    /// The processes whose connections have closed. None comes back under the same id.
    lost: Mutex<HashSet<ProcessId>>,
    /// Why waiting connections cannot be accepted, while that is so.
    accept_error: Mutex<Option<Errno>>,
}

impl Listener {
    pub(crate) fn new(reactor: Arc<Reactor>) -> io::Result<Self> {
        let address = Address { id: random()?, token: random()? };
        let domain = Domain::current()?;
        let socket = socket::listen(address.id)?;
        // Edge-triggered, so that a failing accept does not spin.
        reactor.add(&socket, LISTENING, EventFlags::IN | EventFlags::ET)?;
        let (peers, lost, accept_error) = Default::default();
        let next_key = AtomicU64::new(LISTENING + 1);
        Ok(Self { address, domain, reactor, socket, next_key, peers, lost, accept_error })
    }

    /// Whether a process was connected to this one, and has closed its socket.
    pub(crate) fn has_lost(&self, id: ProcessId) -> bool {
        self.lost.lock().contains(&id)
    }

    pub(crate) fn lost(&self) -> Vec<ProcessId> {
        self.lost.lock().iter().copied().collect()
    }

    /// How many processes of this host are known to take part in the job, this one included.
    pub(crate) fn processes(&self) -> usize {
        1 + self.peers.lock().values().filter(|(_, peer)| peer.id.get().is_some()).count()
    }

    /// The connection to a process, once it is made.
    pub(crate) fn peer(&self, id: ProcessId) -> Result<Option<Arc<Connection>>> {
        match (Self::find(&self.peers.lock(), id), *self.accept_error.lock()) {
            (None, Some(errno)) => Err(Error::os("accept a connection", errno)),
            (peer, _) => Ok(peer),
        }
    }

    fn find(peers: &Peers, id: ProcessId) -> Option<Arc<Connection>> {
        peers.values().map(|(_, peer)| peer).find(|peer| peer.id.get() == Some(&id)).cloned()
    }

    /// Whether a process shares this host. If so, [`Listener::peer`] has it now or soon.
    ///
    /// Both sides connect, but only the lower id keeps its socket, so a pair has one socket.
    pub(crate) fn try_connect(&self, address: Address) -> Result<bool> {
        let mut peers = self.peers.lock();
        if Self::find(&peers, address.id).is_some() {
            return Ok(true);
        }
        let failed = |errno| Error::os("connect to another rank", errno);
        let socket = match socket::connect(address.id) {
            Ok(Some(socket)) => socket,
            Ok(None) => return Ok(false),
            // It is there, but has accepted nobody for long. The caller tries again.
            Err(Errno::AGAIN) => return Ok(true),
            Err(errno) => return Err(failed(errno)),
        };
        if self.address.id < address.id {
            let (key, peer) = self.watch(socket).map_err(failed)?;
            peer.id.get_or_init(|| address.id);
            peer.send(&Packet::Hello { caller: self.address.id, token: address.token });
            peers.insert(key, (Instant::now(), peer));
        }
        Ok(true)
    }

    fn watch(&self, socket: PrivateFd) -> io::Result<(u64, Arc<Connection>)> {
        let key = self.next_key.fetch_add(1, Relaxed);
        self.reactor.add(&socket, key, EventFlags::IN)?;
        Ok((key, Arc::new(Connection::new(socket, Arc::downgrade(&self.reactor), key))))
    }

    /// Retries what could not be done at once, and closes connections that have presented no token.
    pub(crate) fn clean_up(&self, bytes: &mut [u8], report: &impl Fn(Incoming)) {
        if self.accept_error.lock().is_some() {
            self.accept();
        }
        let peers = self.peers.lock().clone();
        for (key, (since, peer)) in peers {
            peer.flush();
            if peer.id.get().is_none() && since.elapsed() > HELLO_TIMEOUT {
                self.serve(key, bytes, report);
                if peer.id.get().is_none() {
                    self.disconnect(key, &peer, report);
                }
            }
        }
    }

    fn accept(&self) {
        let accept_all = || {
            while let Some(socket) = socket::accept(&self.socket)? {
                let (key, peer) = self.watch(socket)?;
                self.peers.lock().insert(key, (Instant::now(), peer));
            }
            Ok(())
        };
        let error = accept_all().err();
        *self.accept_error.lock() = error;
    }

    /// Handles a descriptor that the reactor found ready. `bytes` has room for a packet.
    pub(crate) fn serve(&self, key: u64, bytes: &mut [u8], report: &impl Fn(Incoming)) {
        if key == LISTENING {
            return self.accept();
        }
        let Some((_, peer)) = self.peers.lock().get(&key).cloned() else { return };
        peer.flush();
        loop {
            let (len, fd) = match peer.receive(bytes) {
                Received::Packet { len, fd } => (len, fd),
                Received::Nothing => return,
                Received::Closed => return self.disconnect(key, &peer, report),
            };
            match (postcard::from_bytes(&bytes[..len]), peer.id.get()) {
                (Ok(Packet::Hello { caller, token }), None) if token == self.address.token => {
                    peer.id.get_or_init(|| caller);
                    report(Incoming::Connected);
                }
                (Ok(Packet::Inspect(request)), None) => {
                    report(Incoming::Inspection(peer.clone(), request))
                }
                (_, None) => return self.disconnect(key, &peer, report),
                (Ok(Packet::Team { team_id, from, message }), _) => {
                    report(Incoming::Message { team_id, from, message, fd });
                }
                (Ok(Packet::Heap), _) => peer.heap.receive(fd),
                _ => {}
            }
        }
    }

    fn disconnect(&self, key: u64, peer: &Connection, report: &impl Fn(Incoming)) {
        self.lost.lock().extend(peer.id.get());
        self.peers.lock().remove(&key);
        peer.close().into_iter().for_each(|socket| self.reactor.remove(socket));
        peer.id.get().inspect(|&&id| report(Incoming::Disconnected(id)));
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Closed teams may still point at their peers.
        self.peers.get_mut().values().for_each(|(_, peer)| drop(peer.close()));
    }
}
