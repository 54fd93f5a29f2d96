//! The `epoll` set that the progress thread sleeps in.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io;

use crate::base::fork::PrivateFd;

/// The key of a descriptor whose only purpose is to end the sleep.
pub(crate) const WAKE_ONLY: u64 = 0;

pub(crate) struct Reactor {
    epoll: PrivateFd,
    wakeup: PrivateFd,
}

impl Reactor {
    pub(crate) fn new() -> io::Result<Self> {
        let epoll = PrivateFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let wakeup = PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let reactor = Self { epoll, wakeup };
        // Edge-triggered, so that the counter is never read.
        reactor.add(&reactor.wakeup, WAKE_ONLY, EventFlags::IN | EventFlags::ET)?;
        Ok(reactor)
    }

    /// Wakes the progress thread.
    pub(crate) fn wake(&self) {
        _ = io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    pub(crate) fn add(&self, fd: impl AsFd, key: u64, flags: EventFlags) -> io::Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(key), flags)
    }

    /// Lets a descriptor that was added as [`WAKE_ONLY`] end one sleep, or none.
    pub(crate) fn wake_once_on(&self, fd: impl AsFd, wanted: bool) {
        let mut flags = EventFlags::ONESHOT;
        flags.set(EventFlags::IN, wanted);
        _ = epoll::modify(&self.epoll, fd, EventData::new_u64(WAKE_ONLY), flags);
    }

    pub(crate) fn remove(&self, fd: impl AsFd) {
        _ = epoll::delete(&self.epoll, fd);
    }

    /// Sleeps for at most `limit`, and gives the keys of the descriptors that are ready.
    pub(crate) fn wait(
        &self,
        limit: Duration,
        events: &mut Vec<Event>,
    ) -> impl Iterator<Item = u64> {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        _ = epoll::wait(&self.epoll, spare_capacity(events), Some(&limit));
        events.drain(..).map(|event| event.data.u64()).filter(|&key| key != WAKE_ONLY)
    }

    /// The number that the process's next descriptor would get. At least that many are open.
    pub(crate) fn next_descriptor(&self) -> io::Result<usize> {
        io::fcntl_dupfd_cloexec(&self.wakeup, 0).map(|copy| copy.as_raw_fd() as usize)
    }

    /// Fails unless the process could open `count` more descriptors.
    pub(crate) fn require_descriptors(&self, count: usize) -> io::Result<()> {
        let copies = (0..count).map(|_| io::fcntl_dupfd_cloexec(&self.wakeup, 0));
        copies.collect::<io::Result<Vec<_>>>().map(drop)
    }
}
