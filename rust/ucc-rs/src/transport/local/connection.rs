//! The connection to another process of this host, which all teams share.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, Weak};

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::peer_heap::PeerHeap;
use super::socket::{self, Received};
use crate::base::error::{Error, Result};
use crate::base::fork::PrivateFd;
use crate::base::id::{ProcessId, TeamId};
use crate::progress::reactor::Reactor;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Packet {
    /// Wake up: a flag that you wait for has changed.
    Doorbell,
    /// The first packet of a connection: who calls, and the token of the process that is called.
    Hello { caller: ProcessId, token: u128 },
    /// An encoded control message for this process's team `team_id`, from its rank `from`.
    Team { team_id: TeamId, from: usize, message: Vec<u8> },
    /// Comes with the descriptor of the sender's heap of shared tensors.
    Heap,
    /// A request of `ucc-rs status`, or a piece of the response.
    Inspect(Vec<u8>),
}

#[derive(Default)]
pub(crate) struct Connection {
    /// Unset until the peer has shown this process's token.
    pub(super) id: OnceLock<ProcessId>,
    state: Mutex<Socket>,
    pub(crate) heap: PeerHeap,
    has_our_heap: AtomicBool,
    /// The reactor that watches the socket, and its key there.
    reactor: Weak<Reactor>,
    key: u64,
}

#[derive(Default)]
struct Socket {
    socket: Option<PrivateFd>,
    /// Packets that the socket had no room for, as happens when the peer is stopped.
    backlog: VecDeque<Vec<u8>>,
    /// Whether the reactor reports when the socket has room again.
    awaits_room: bool,
}

pub(super) fn encode(packet: &Packet) -> Vec<u8> {
    postcard::to_stdvec(packet).expect("packets hold only plain data")
}

impl Connection {
    pub(super) fn new(socket: PrivateFd, reactor: Weak<Reactor>, key: u64) -> Self {
        let state = Mutex::new(Socket { socket: Some(socket), ..Socket::default() });
        Self { state, reactor, key, ..Self::default() }
    }

    /// Whether the peer has closed its end, even if the progress thread has not noticed.
    pub(crate) fn has_hung_up(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        self.state.lock().socket.as_ref().is_none_or(|socket| {
            let mut asked = [PollFd::new(socket, PollFlags::RDHUP)];
            poll(&mut asked, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
        })
    }

    /// Wakes the peer's progress thread. If the socket is full, its packets wake that already.
    pub(crate) fn notify(&self) {
        _ = self.send_now(&Packet::Doorbell, None);
    }

    /// Sends a packet, now or as soon as there is room. It never blocks.
    pub(crate) fn send(&self, packet: &Packet) {
        self.state.lock().backlog.push_back(encode(packet));
        self.flush();
    }

    /// Passes a descriptor, ahead of any backlog. False means that it must be tried again.
    pub(crate) fn pass(&self, packet: &Packet, fd: BorrowedFd<'_>) -> Result<bool> {
        match self.send_now(packet, Some(fd)) {
            // A peer that has died is noticed by the wait for its answer.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => Ok(true),
            Err(Errno::AGAIN | Errno::TOOMANYREFS) => Ok(false),
            Err(errno) => Err(Error::os("pass shared memory", errno)),
        }
    }

    /// Passes the file of this process's heap, unless the peer has it. False as in [`Self::pass`].
    pub(crate) fn share_heap(&self, file: BorrowedFd<'_>) -> Result<bool> {
        if !self.has_our_heap.load(Ordering::Relaxed) && self.pass(&Packet::Heap, file)? {
            self.has_our_heap.store(true, Ordering::Relaxed);
        }
        Ok(self.has_our_heap.load(Ordering::Relaxed))
    }

    fn send_now(&self, packet: &Packet, fd: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        socket::send(self.state.lock().socket.as_ref().ok_or(Errno::PIPE)?, &encode(packet), fd)
    }

    pub(super) fn flush(&self) {
        let Socket { socket, backlog, awaits_room } = &mut *self.state.lock();
        let mut is_full = false;
        while let Some(bytes) = backlog.front() {
            let sent = socket.as_ref().map(|socket| socket::send(socket, bytes, None));
            if let Some(Err(errno @ (Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM))) = sent {
                is_full = errno == Errno::AGAIN;
                break;
            }
            backlog.pop_front();
        }
        // A large team's tables fill the socket a hundred times over, and cannot wait for ticks.
        if std::mem::replace(awaits_room, is_full) != is_full
            && let (Some(socket), Some(reactor)) = (socket, self.reactor.upgrade())
        {
            let room = if is_full { EventFlags::OUT } else { EventFlags::empty() };
            reactor.remove(&*socket);
            _ = reactor.add(socket, self.key, EventFlags::IN | room);
        }
    }

    pub(super) fn receive(&self, bytes: &mut [u8]) -> Received {
        let state = self.state.lock();
        state.socket.as_ref().map_or(Received::Closed, |socket| socket::receive(socket, bytes))
    }

    /// Closes this end, and returns the socket for the caller to stop watching.
    pub(super) fn close(&self) -> Option<PrivateFd> {
        self.state.lock().socket.take()
    }
}
