//! Abstract Unix sockets, which reach exactly the processes that can share memory with this one.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};

use crate::base::fork::PrivateFd;
use crate::base::id::ProcessId;

/// The largest packet. Only a piece of a table, or the text of an error, comes near it.
pub(crate) const MAX_PACKET: usize = 64 << 10;

/// A socket's name is this, and its process's id in hexadecimal.
pub(super) const NAME_PREFIX: &str = "ucc_rs/";

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) enum Received {
    Packet { len: usize, fd: Option<OwnedFd> },
    Nothing,
    Closed,
}

/// Where abstract sockets are visible. Only processes of one domain try each other's.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Domain {
    /// The kernel's boot id, or without `/proc` the host's name.
    pub(crate) machine: String,
    /// The inode of the network namespace, or without `/proc` zero.
    pub(crate) namespace: u64,
}

impl Domain {
    /// That of the sockets which this thread opens.
    pub(super) fn current() -> Result<Self> {
        let machine = match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
            Ok(boot_id) => boot_id,
            Err(error) => match Errno::from_io_error(&error) {
                // A passing shortage must not set this process apart from its host.
                Some(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(errno),
                _ => rustix::system::uname().nodename().to_string_lossy().into_owned(),
            },
        };
        let namespace = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |file| file.st_ino);
        Ok(Self { machine, namespace })
    }
}

fn open(id: ProcessId) -> Result<(PrivateFd, SocketAddrUnix)> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    let name = SocketAddrUnix::new_abstract_name(format!("{NAME_PREFIX}{id:032x}").as_bytes())?;
    Ok((PrivateFd::new(socket), name))
}

/// rustix's `socket_peercred` cannot hold the pid 0, which a peer outside our PID namespace has.
pub(super) fn peer_credentials(socket: &PrivateFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `peer`.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    (status == 0).then_some(peer)
}

fn is_same_user(socket: &PrivateFd) -> bool {
    peer_credentials(socket).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

pub(super) fn listen(id: ProcessId) -> Result<PrivateFd> {
    let (socket, name) = open(id)?;
    net::bind(&socket, &name)?;
    net::listen(&socket, 4096)?;
    Ok(socket)
}

/// Connects to a process, if it is on this host and runs as this user.
pub(super) fn connect(id: ProcessId) -> Result<Option<PrivateFd>> {
    let (socket, name) = open(id)?;
    match net::connect(&socket, &name) {
        Ok(()) => Ok(Some(socket).filter(is_same_user)),
        Err(Errno::CONNREFUSED | Errno::NOENT | Errno::ACCESS | Errno::PERM) => Ok(None),
        Err(errno) => Err(errno),
    }
}

/// The next waiting connection from this user. Those of other users are closed.
pub(super) fn accept(listener: &PrivateFd) -> Result<Option<PrivateFd>> {
    loop {
        match net::accept_with(listener, FLAGS).map(PrivateFd::new) {
            Ok(socket) if is_same_user(&socket) => return Ok(Some(socket)),
            Ok(_) | Err(Errno::CONNABORTED | Errno::INTR) => {}
            Err(Errno::AGAIN) => return Ok(None),
            Err(errno) => return Err(errno),
        }
    }
}

pub(super) fn send(socket: impl AsFd, bytes: &[u8], fd: Option<BorrowedFd<'_>>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

pub(super) fn receive(socket: impl AsFd, bytes: &mut [u8]) -> Received {
    loop {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let slices = &mut [IoSliceMut::new(bytes)];
        return match net::recvmsg(&socket, slices, &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A peer that closes with packets unread is reported as a reset, once, and ahead of
            // the packets that it sent before closing.
            Err(Errno::INTR | Errno::CONNRESET) => continue,
            Err(Errno::AGAIN) => Received::Nothing,
            Ok(message) if message.bytes > 0 => {
                let fd = control.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                    _ => None,
                });
                Received::Packet { len: message.bytes, fd }
            }
            Ok(_) | Err(_) => Received::Closed,
        };
    }
}
