//! Virtual time, and the sockets and connections between simulated processes.
//!
//! What one process sends to another arrives in order. Nothing else is ordered: not even the news
//! that a connection has broken, which may overtake the last messages on it.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::fault::control::ControlMessage;

/// Virtual time, in nanoseconds.
pub(super) type Time = u64;
pub(super) const MS: Time = 1_000_000;

pub(super) enum Payload {
    /// For the team with this index.
    Control(usize, ControlMessage),
    /// A message, or part of a collective, with this tag.
    Data(usize),
    /// UCX's answer to a new connection.
    Accept,
    HungUp,
    SocketClosed,
    ConnectionLost,
    /// A process wakes itself.
    Wake,
}

pub(super) struct Packet {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) payload: Payload,
}

/// One direction between two processes.
#[derive(Clone, Copy, Default)]
struct Path {
    last_arrival: Time,
    /// The sender has begun to connect.
    is_dialled: bool,
    /// The receiver has answered. Until then, what was sent dies with its sender.
    is_established: bool,
}

pub(super) struct Network {
    pub(super) now: Time,
    pub(super) rng: Rng,
    /// Each process's host.
    hosts: Vec<usize>,
    /// The most that a packet takes between hosts. On a host it takes a tenth.
    latency: Time,
    paths: Vec<Path>,
    pub(super) is_gone: Vec<bool>,
    /// While this is not empty, it gives each process's side of a partition.
    sides: Vec<bool>,
    held: Vec<Packet>,
    /// The packets under way, by their time of arrival and then in the order of sending.
    queue: BTreeMap<(Time, u64), Box<Packet>>,
    sent: u64,
}

impl Network {
    pub(super) fn new(hosts: Vec<usize>, latency: Time, rng: Rng) -> Self {
        let size = hosts.len();
        Self {
            now: 0,
            rng,
            hosts,
            latency,
            paths: vec![Path::default(); size * size],
            is_gone: vec![false; size],
            sides: Vec::new(),
            held: Vec::new(),
            queue: BTreeMap::new(),
            sent: 0,
        }
    }

    fn path(&mut self, from: usize, to: usize) -> &mut Path {
        &mut self.paths[from * self.hosts.len() + to]
    }

    pub(super) fn is_remote(&self, from: usize, to: usize) -> bool {
        self.hosts[from] != self.hosts[to]
    }

    pub(super) fn is_established(&mut self, from: usize, to: usize) -> bool {
        !self.is_remote(from, to) || self.path(from, to).is_established
    }

    pub(super) fn deliver_at(&mut self, at: Time, from: usize, to: usize, payload: Payload) {
        self.sent += 1;
        self.queue.insert((at, self.sent), Box::new(Packet { from, to, payload }));
    }

    fn arrival(&mut self, from: usize, to: usize) -> Time {
        let most = if self.is_remote(from, to) { self.latency } else { self.latency / 10 };
        self.now + self.rng.u64(1..=most)
    }

    pub(super) fn send(&mut self, from: usize, to: usize, payload: Payload) {
        let arrival = self.arrival(from, to);
        let path = self.path(from, to);
        path.last_arrival = path.last_arrival.max(arrival);
        let (at, was_dialled) = (path.last_arrival, std::mem::replace(&mut path.is_dialled, true));
        if !self.is_gone[to] {
            self.deliver_at(at, from, to, payload);
        } else if !was_dialled && self.is_remote(from, to) {
            self.break_connection(from, to, self.now);
        }
    }

    /// Tells `process`, after `at`, that its connection to `peer` has failed, if it has one. An
    /// attempt to connect may also hang.
    pub(super) fn break_connection(&mut self, process: usize, peer: usize, at: Time) {
        let path = *self.path(process, peer);
        if path.is_established || path.is_dialled && self.rng.bool() {
            let at = self.arrival(peer, process) - self.now + at;
            self.deliver_at(at, peer, process, Payload::ConnectionLost);
        }
    }

    /// Ends a process. Only its host and the processes that have connected to it notice.
    pub(super) fn end(&mut self, process: usize) {
        self.is_gone[process] = true;
        for other in (0..self.hosts.len()).filter(|&other| other != process) {
            if self.is_remote(process, other) {
                if !self.is_cut(process, other) {
                    self.break_connection(other, process, self.now);
                }
            } else {
                if self.rng.bool() {
                    self.deliver_at(self.now, process, other, Payload::HungUp);
                }
                self.send(process, other, Payload::SocketClosed);
            }
        }
    }

    pub(super) fn partition(&mut self, sides: Vec<bool>) {
        self.sides = sides;
    }

    pub(super) fn is_cut(&self, from: usize, to: usize) -> bool {
        !self.sides.is_empty() && self.sides[from] != self.sides[to]
    }

    /// Ends a partition, and gives what it has held up.
    pub(super) fn heal(&mut self) -> Vec<Packet> {
        self.sides.clear();
        std::mem::take(&mut self.held)
    }

    /// Moves the time to the next packet that arrives before `limit`, or to `limit`.
    pub(super) fn next(&mut self, limit: Time) -> Option<Packet> {
        while let Some(next) = self.queue.first_entry().filter(|next| next.key().0 < limit) {
            self.now = next.key().0;
            let packet = *next.remove();
            if !self.is_cut(packet.from, packet.to)
                || matches!(packet.payload, Payload::ConnectionLost)
            {
                return Some(packet);
            }
            self.held.push(packet);
        }
        self.now = limit;
        None
    }

    /// The receiver's UCX takes a packet. False if it has died with its sender.
    pub(super) fn accept(&mut self, &Packet { from, to, ref payload }: &Packet) -> bool {
        if !self.is_remote(from, to) || matches!(payload, Payload::ConnectionLost) {
            return true;
        }
        if self.is_gone[from] && !self.path(from, to).is_established {
            return false;
        }
        if !std::mem::replace(&mut self.path(to, from).is_established, true) {
            self.send(to, from, Payload::Accept);
            if self.is_gone[from] {
                self.break_connection(to, from, self.now);
            }
        }
        true
    }
}
