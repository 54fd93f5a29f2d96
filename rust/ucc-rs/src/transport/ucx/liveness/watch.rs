//! The connection by which this process watches one other.
//!
//! A firewall may reset an idle connection, so a closed one is made once more before it counts. One
//! that is refused from the start says nothing, since a firewall may do that too.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::Finding;
use super::address::Address;
use super::listener::{LossReport, open_socket};
use crate::base::fork::PrivateFd;
use crate::progress::reactor::Reactor;

/// The wait before connecting again, in which a dying process closes its listener too.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(50);

/// How long connecting again may take. What the process sent through UCX arrives meanwhile. Trades
/// a later error against mistaking a reset on a long link for a death.
pub(super) const RETRY_TIME: Duration = Duration::from_millis(400);

/// How long new teams wait for a report to be read, which is enough to lose one SYN. Trades a later
/// start after a host has vanished against a peer that forms the team on its old endpoint.
pub(super) const REPORT_TIME: Duration = Duration::from_secs(2);

struct Connection {
    socket: PrivateFd,
    ip: IpAddr,
    /// Whether the listener has given the right name.
    is_confirmed: bool,
}

enum Event {
    Confirmed,
    Leaving,
    /// It was established, and has ended.
    Closed,
    Refused,
    /// The address cannot be reached, or is another program's.
    Useless,
}

impl Connection {
    fn open(reactor: &Reactor, key: u64, ip: IpAddr, port: u16) -> Option<Self> {
        let socket = open_socket(ip).ok()?;
        if let Ok(()) | Err(Errno::INPROGRESS) = net::connect(&socket, &SocketAddr::new(ip, port)) {
            reactor.add(&socket, key, EventFlags::IN | EventFlags::ET).ok()?;
            return Some(Self { socket, ip, is_confirmed: false });
        }
        None
    }

    fn next_event(&mut self, name: [u8; 8]) -> Option<Event> {
        let mut bytes = [0; 8];
        Some(match net::recv(&self.socket, &mut bytes, RecvFlags::empty()) {
            Err(Errno::AGAIN) => return None,
            Ok((0, _)) | Err(Errno::CONNRESET | Errno::PIPE) => Event::Closed,
            Ok(_) if self.is_confirmed => Event::Leaving,
            Ok(_) if bytes == name => {
                self.is_confirmed = true;
                Event::Confirmed
            }
            Err(Errno::CONNREFUSED) => Event::Refused,
            Ok(_) | Err(_) => Event::Useless,
        })
    }

    fn is_established(&self) -> bool {
        net::getpeername(&self.socket).is_ok()
    }
}

/// A connection has closed, and it is not yet known why.
struct Suspicion {
    ip: IpAddr,
    /// When it closed, and later when it was made again.
    since: Instant,
    has_retried: bool,
    /// Whether the listener was the process's: it gave its name, or it has stopped listening too. A
    /// proxy accepts connections and closes them, but goes on listening.
    was_the_process: bool,
}

/// What the process has not yet been seen to read.
struct Report {
    message: LossReport,
    /// A report has a connection of its own. Data on the watch's could make that time out.
    connection: Option<Connection>,
    /// When a new team first waited for it.
    awaited_since: Option<Instant>,
}

pub(super) struct Watch {
    address: Address,
    key: u64,
    pub(super) has_started: bool,
    /// One to each address, until one is confirmed.
    connections: Vec<Connection>,
    suspicion: Option<Suspicion>,
    has_left: bool,
    report: Option<Report>,
}

impl Watch {
    pub(super) fn new(address: Address, key: u64) -> Self {
        let (has_started, connections, suspicion, has_left, report) = Default::default();
        Self { address, key, has_started, connections, suspicion, has_left, report }
    }

    pub(super) fn name(&self) -> [u8; 8] {
        self.address.name
    }

    pub(super) fn sockets(&self) -> usize {
        self.connections.len()
    }

    pub(super) fn start(&mut self, reactor: &Reactor) {
        let open = |&ip| Connection::open(reactor, self.key, ip, self.address.port);
        self.connections = self.address.ips.iter().filter_map(open).collect();
        self.has_started = true;
    }

    pub(super) fn report_loss(&mut self, reactor: &Reactor, from: [u8; 8], generation: u32) {
        let message = LossReport { token: self.address.token, from, generation };
        self.report = Some(Report { message, connection: None, awaited_since: None });
        self.send_report(reactor);
    }

    pub(super) fn send_report(&mut self, reactor: &Reactor) {
        let working = self.connections.iter().find(|connection| connection.is_confirmed);
        if let (Some(report), Some(working)) = (&mut self.report, working) {
            report.connection = Connection::open(reactor, self.key, working.ip, self.address.port);
        }
    }

    /// Whether a report is on its way, and a new team should still wait for it.
    pub(super) fn awaits_report(&mut self, now: Instant) -> bool {
        let report = self.report.as_mut().filter(|report| report.connection.is_some());
        report.is_some_and(|report| now - *report.awaited_since.get_or_insert(now) < REPORT_TIME)
    }

    /// The listener gives its name, and closes the connection once it has read the report.
    fn poll_report(&mut self) {
        while let Some(Report { message, connection: slot, .. }) = &mut self.report
            && let Some(connection) = slot
            && let Some(event) = connection.next_event(self.address.name)
        {
            match event {
                Event::Confirmed => {
                    let bytes = postcard::to_stdvec(message).expect("it holds only plain data");
                    _ = net::send(&connection.socket, &bytes, SendFlags::NOSIGNAL);
                }
                Event::Closed if connection.is_confirmed => self.report = None,
                _ => *slot = None,
            }
        }
    }

    /// Reads all that the sockets have.
    pub(super) fn poll(&mut self, now: Instant) {
        self.poll_report();
        for mut connection in std::mem::take(&mut self.connections) {
            let is_open = self.drain(&mut connection, now);
            if connection.is_confirmed {
                self.connections = Vec::from_iter(is_open.then_some(connection));
                return;
            }
            self.connections.extend(is_open.then_some(connection));
        }
    }

    /// Acts on a connection's events. False if it has ended.
    fn drain(&mut self, connection: &mut Connection, now: Instant) -> bool {
        while let Some(event) = connection.next_event(self.address.name) {
            let Connection { ip, is_confirmed: was_the_process, .. } = *connection;
            match (&event, &mut self.suspicion) {
                (Event::Confirmed, _) => self.suspicion = None,
                (Event::Leaving, _) => self.has_left = true,
                (Event::Closed, None) => {
                    self.suspicion =
                        Some(Suspicion { ip, since: now, has_retried: false, was_the_process });
                }
                (Event::Refused, Some(suspicion)) => {
                    suspicion.was_the_process |= suspicion.ip == ip
                }
                _ => {}
            }
            if !matches!(event, Event::Confirmed | Event::Leaving) {
                return false;
            }
        }
        true
    }

    /// Says how the process has ended, once that is certain.
    pub(super) fn tick(&mut self, reactor: &Reactor, now: Instant) -> Option<Finding> {
        self.suspicion.as_ref()?;
        self.poll(now);
        let suspicion = self.suspicion.as_mut()?;
        let waited = now - suspicion.since;
        if !suspicion.has_retried && waited >= RETRY_DELAY {
            (suspicion.has_retried, suspicion.since) = (true, now);
            let again = Connection::open(reactor, self.key, suspicion.ip, self.address.port);
            self.connections.extend(again);
        } else if waited >= RETRY_TIME
            && self.suspicion.take()?.was_the_process
            // A stopped process gives no name, but its kernel still takes connections.
            && !self.connections.iter().any(Connection::is_established)
        {
            (self.connections, self.report) = Default::default();
            return Some(if self.has_left { Finding::Left } else { Finding::Died });
        }
        None
    }
}
