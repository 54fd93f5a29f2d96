//! Connections from `ucc-rs status` to the processes of its user. They need no token, and can only
//! ask questions.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::connection::{Connection, Packet, encode};
use super::socket::{self, MAX_PACKET, NAME_PREFIX, Received};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::fork::PrivateFd;
use crate::base::id::ProcessId;

const SOCKET_TABLE: &str = "/proc/net/unix";

pub(crate) struct Inspected {
    pub(crate) id: ProcessId,
    /// Zero if it is in another PID namespace.
    pub(crate) pid: u32,
    socket: PrivateFd,
    partial: Vec<u8>,
}

impl Inspected {
    /// Connects to each of this user's processes on this host.
    pub(crate) fn all() -> Result<Vec<Self>> {
        let table = std::fs::read(SOCKET_TABLE).map_err(|error| {
            Error::new(
                ErrorKind::System,
                format!("cannot read {SOCKET_TABLE}: {error}. Mount /proc."),
            )
        })?;
        let table = String::from_utf8_lossy(&table);
        let names =
            table.lines().filter_map(|line| line.rsplit_once(" @")?.1.strip_prefix(NAME_PREFIX));
        let ids =
            BTreeSet::from_iter(names.filter_map(|id| ProcessId::from_str_radix(id, 16).ok()));
        let connect = |id| match socket::connect(id) {
            Ok(socket) => socket.map(|socket| {
                let pid = socket::peer_credentials(&socket).map_or(0, |peer| peer.pid as u32);
                Ok(Self { id, pid, socket, partial: Vec::new() })
            }),
            // It has accepted nobody for long, and may be another user's.
            Err(Errno::AGAIN) => None,
            Err(errno) => Some(Err(Error::os("connect to a rank", errno))),
        };
        ids.into_iter().filter_map(connect).collect()
    }

    /// A failure shows in [`Self::receive`].
    pub(crate) fn send(&self, request: Vec<u8>) {
        _ = socket::send(&self.socket, &encode(&Packet::Inspect(request)), None);
    }

    /// The next response, if it has come whole. It is empty if the process has hung up.
    pub(crate) fn receive(&mut self) -> Option<Vec<u8>> {
        let mut bytes = vec![0; MAX_PACKET];
        loop {
            let packet = match socket::receive(&self.socket, &mut bytes) {
                Received::Packet { len, .. } => postcard::from_bytes(&bytes[..len]).ok(),
                Received::Nothing => return None,
                Received::Closed => None,
            };
            match packet {
                Some(Packet::Inspect(piece)) if !piece.is_empty() => self.partial.extend(piece),
                Some(Packet::Inspect(_)) => return Some(std::mem::take(&mut self.partial)),
                _ => return Some(Vec::new()),
            }
        }
    }
}

/// Sleeps for `limit`, or until one of them has sent something.
pub(crate) fn await_any<'a>(processes: impl Iterator<Item = &'a Inspected>, limit: Duration) {
    let mut sockets =
        Vec::from_iter(processes.map(|each| PollFd::new(&each.socket, PollFlags::IN)));
    _ = poll(&mut sockets, Timespec::try_from(limit).ok().as_ref());
}

impl Connection {
    /// Sends a response, in pieces of which the last is empty.
    pub(crate) fn respond(&self, response: &[u8]) {
        for piece in response.chunks(MAX_PACKET / 2).chain([&[][..]]) {
            self.send(&Packet::Inspect(piece.to_vec()));
        }
    }
}
