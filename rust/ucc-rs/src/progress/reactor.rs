//! The `epoll` set that the progress thread sleeps in.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::base::fork::PrivateFd;

/// The key of a descriptor whose only purpose is to end the sleep.
pub(crate) const WAKE_ONLY: u64 = 0;

/// The delay of [`Reactor::wake_later`]. A caller that posts and then waits needs a few tens of
/// microseconds in between. Trades a later start in the background against a needless wake-up.
const WAKE_DELAY: Duration = Duration::from_micros(250);

/// One request to [`Reactor::wake_later`], with the time at which the timer fires for it.
pub(super) struct DelayedWake(Instant);

pub(crate) struct Reactor {
    epoll: PrivateFd,
    wakeup: PrivateFd,
    timer: PrivateFd,
    /// When the timer fires, and how many requests rely on that.
    requests: Mutex<(Instant, usize)>,
}

impl Reactor {
    pub(crate) fn new() -> io::Result<Self> {
        let epoll = PrivateFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let wakeup = PrivateFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let timer =
            PrivateFd::new(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?);
        let reactor = Self { epoll, wakeup, timer, requests: Mutex::new((Instant::now(), 0)) };
        // Edge-triggered, so that the counters are never read.
        for fd in [&reactor.wakeup, &reactor.timer] {
            reactor.add(fd, WAKE_ONLY, EventFlags::IN | EventFlags::ET)?;
        }
        Ok(reactor)
    }

    /// Wakes the progress thread.
    pub(crate) fn wake(&self) {
        _ = io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    /// Wakes it within [`WAKE_DELAY`], unless this is cancelled first.
    pub(super) fn wake_later(&self) -> DelayedWake {
        let (due, count) = &mut *self.requests.lock();
        let now = Instant::now();
        if *count == 0 || *due <= now {
            (*due, *count) = (now + WAKE_DELAY, 0);
            self.set_timer(WAKE_DELAY);
        }
        *count += 1;
        DelayedWake(*due)
    }

    pub(super) fn cancel(&self, request: DelayedWake) {
        let (due, count) = &mut *self.requests.lock();
        if request.0 == *due {
            *count -= 1;
            if *count == 0 {
                self.set_timer(Duration::ZERO);
            }
        }
    }

    /// Zero stops it.
    fn set_timer(&self, delay: Duration) {
        let it_value = Timespec::try_from(delay).unwrap_or_default();
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn is_woken(reactor: &Reactor, limit: Duration) -> bool {
        let (mut events, limit) =
            (Vec::<Event>::with_capacity(4), Timespec::try_from(limit).unwrap());
        epoll::wait(&reactor.epoll, spare_capacity(&mut events), Some(&limit)).unwrap() > 0
    }

    #[test]
    fn a_delayed_wake_comes_whichever_others_are_cancelled() {
        let (reactor, long) = (Reactor::new().unwrap(), Duration::from_secs(20));
        let (first, second) = (reactor.wake_later(), reactor.wake_later());
        reactor.cancel(first);
        assert!(is_woken(&reactor, long));

        // The second has fired, so cancelling it must not stop the third.
        std::thread::sleep(WAKE_DELAY);
        let _third = reactor.wake_later();
        reactor.cancel(second);
        assert!(is_woken(&reactor, long));
    }

    #[test]
    fn a_cancelled_wake_does_not_come() {
        let reactor = Reactor::new().unwrap();
        reactor.cancel(reactor.wake_later());
        assert!(!is_woken(&reactor, 20 * WAKE_DELAY));
    }
}
