//! Holds open the connections of the processes that watch this one.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd};

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::FIRST_KEY;
use super::address::Address;
use crate::base::fork::PrivateFd;
use crate::base::id::random;
use crate::progress::reactor::Reactor;
use crate::transport::ucx::descriptors::LivenessBudget;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The only thing that a caller ever sends: that it has lost its endpoint to the listener.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct LossReport {
    /// The listener's.
    pub(super) token: [u8; 8],
    /// The caller's name.
    pub(super) from: [u8; 8],
    pub(super) generation: u32,
}

pub(super) struct Listener {
    pub(super) address: Address,
    socket: PrivateFd,
    /// By their keys in the reactor.
    accepted: HashMap<u64, PrivateFd>,
    /// Whether connections may be waiting for a descriptor. The kernel closes those too.
    pub(super) has_backlog: bool,
}

pub(super) fn open_socket(ip: IpAddr) -> Result<PrivateFd> {
    let family = if ip.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    net::socket_with(family, SocketType::STREAM, FLAGS, None).map(PrivateFd::new)
}

fn listen(ip: IpAddr, port: u16) -> Result<PrivateFd> {
    let socket = open_socket(ip)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if ip.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, &SocketAddr::new(ip, port))?;
    net::listen(&socket, 4096)?;
    Ok(socket)
}

impl Listener {
    /// Listens on every interface, at the first free one of `ports`.
    pub(super) fn new(
        reactor: &Reactor,
        ips: &[IpAddr],
        ports: RangeInclusive<u16>,
    ) -> Result<Self> {
        let has_ipv6 = ips.iter().any(IpAddr::is_ipv6);
        let any =
            if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let mut attempts = ports.map(|port| listen(any, port));
        let socket = attempts.find(|attempt| !matches!(attempt, Err(Errno::ADDRINUSE)));
        let socket = socket.ok_or(Errno::ADDRINUSE)??;
        let port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        reactor.add(&socket, FIRST_KEY, EventFlags::IN | EventFlags::ET)?;
        let address = Address::new(random()?, port, ips);
        Ok(Self { address, socket, accepted: HashMap::new(), has_backlog: false })
    }

    pub(super) fn accept(&mut self, reactor: &Reactor, budget: LivenessBudget) {
        self.has_backlog = loop {
            if !budget.has_room(reactor, self.accepted.len()) {
                break true;
            }
            let socket = match net::accept_with(&self.socket, FLAGS) {
                Ok(socket) => PrivateFd::new(socket),
                Err(errno) => break errno != Errno::AGAIN,
            };
            let key = FIRST_KEY + 1 + socket.as_fd().as_raw_fd() as u64;
            _ = net::send(&socket, &self.address.name, SendFlags::NOSIGNAL);
            // It is kept whatever fails, since closing it would suggest a death.
            _ = reactor.add(&socket, key, EventFlags::IN | EventFlags::ET);
            self.accepted.insert(key, socket);
        };
    }

    /// Accepts connections, or closes one whose caller has closed it or sent anything.
    pub(super) fn serve(
        &mut self,
        key: u64,
        reactor: &Reactor,
        budget: LivenessBudget,
    ) -> Option<LossReport> {
        if key == FIRST_KEY {
            self.accept(reactor, budget);
            return None;
        }
        let mut bytes = [0; 2 * size_of::<LossReport>()];
        let len = match net::recv(self.accepted.get(&key)?, &mut bytes, RecvFlags::empty()) {
            Err(Errno::AGAIN) => return None,
            outcome => outcome.map_or(0, |(len, _)| len),
        };
        self.accepted.remove(&key);
        let report = postcard::from_bytes::<LossReport>(&bytes[..len]).ok();
        report.filter(|report| report.token == self.address.token)
    }
}

impl Drop for Listener {
    /// Any byte after the name tells a watcher that this is no crash.
    fn drop(&mut self) {
        for socket in self.accepted.values() {
            _ = net::send(socket, &[0], SendFlags::NOSIGNAL);
        }
    }
}
