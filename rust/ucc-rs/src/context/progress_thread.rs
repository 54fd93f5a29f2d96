//! The thread that drives the calls that nobody is waiting for, and receives control messages.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Context;
use super::inspector::Inspector;
use super::team_table::TeamTable;
use crate::base::signals::block_signals;
use crate::fault::timing::PROGRESS_TICK;
use crate::memory::shared_heap::Sweeper;
use crate::progress::lane::{Lane, Progress};
use crate::progress::wait_policy::WaitPolicy;
use crate::transport::control::Delivery;
use crate::transport::local::listener::Incoming;
use crate::transport::local::socket::MAX_PACKET;
use crate::transport::ucx::{Network, Wakeup, liveness};

/// The sleep while some call waits for something that cannot wake this thread.
const SHORT_TICK: Duration = Duration::from_millis(1);

/// The sleep while a call waits for a network that must be polled, and that has moved data within
/// the last tick. Trades the processor's time against that network's latency.
const POLL_INTERVAL: Duration = Duration::from_micros(20);

/// How long the thread polls a device without sleeping, if nothing moves. A copy takes tens of
/// microseconds, so any sleep would cost bandwidth. Trades a core against a millisecond's delay
/// behind a kernel that runs for longer than this.
const DEVICE_SPIN: Duration = Duration::from_millis(500);

/// The sleep while this thread does not listen to the network, and no call needs it to.
const BUSY_NETWORK_TICK: Duration = Duration::from_millis(10);

/// The sleep while a survey or a reading of stacks is under way.
const INSPECTION_TICK: Duration = Duration::from_millis(5);

/// How long the thread drives calls before it looks at its sockets again.
const TIME_SLICE: Duration = Duration::from_micros(500);

pub(super) fn run(context: &Context) {
    block_signals();
    let Context { reactor, listener, teams, network, is_stopped, .. } = context;
    let (mut events, mut packet) = (Vec::with_capacity(64), vec![0; MAX_PACKET]);
    let (mut cleaned, sweeper) = (Instant::now(), Sweeper::new());
    let (mut last_moved, mut device_wait_began) = (cleaned, cleaned);
    let inspector = RefCell::new(Inspector::new(context));
    let report = |incoming| match incoming {
        Incoming::Inspection(client, request) => {
            inspector.borrow_mut().answer_client(client, &request)
        }
        Incoming::Connected => teams.deliver_to_all(|| Delivery::Connected),
        Incoming::Disconnected(id) => teams.deliver_to_all(|| Delivery::Disconnected(id)),
        Incoming::Message { team_id, from, message, fd } => {
            teams.deliver(team_id, from, &message, fd)
        }
    };
    while !is_stopped.load(Relaxed) {
        let has_moved = network.get().is_some_and(|network| serve_network(network, teams));
        teams.serve(&mut inspector.borrow_mut());
        inspector.borrow_mut().poll(Instant::now());
        let lanes = teams.lanes();
        let (progress, has_advanced) = drive(&lanes);
        let progress = match progress {
            Progress::Advanced => Progress::Advanced,
            _ => lanes.iter().map(|lane| lane.arm()).max().unwrap_or(Progress::Idle),
        };
        let may_spin = || lanes.iter().all(|lane| lane.wait_policy != WaitPolicy::SLEEP);
        let spins = progress == Progress::AwaitingDevice && may_spin();
        drop(lanes);
        let sleep = if has_moved || progress == Progress::Advanced {
            last_moved = Instant::now();
            Duration::ZERO
        } else if spins && device_wait_began.elapsed() < DEVICE_SPIN {
            std::thread::yield_now();
            Duration::ZERO
        } else if progress >= Progress::Polling {
            SHORT_TICK
        } else {
            match network.get().map_or(Wakeup::Armed, |network| network.prepare_to_sleep()) {
                Wakeup::Armed => PROGRESS_TICK,
                Wakeup::Unarmed => BUSY_NETWORK_TICK,
                Wakeup::MustPoll if last_moved.elapsed() >= PROGRESS_TICK => SHORT_TICK,
                Wakeup::MustPoll => {
                    // The reactor sleeps only for whole milliseconds.
                    std::thread::sleep(POLL_INTERVAL);
                    Duration::ZERO
                }
            }
        };
        let sleep = if inspector.borrow().is_busy() { sleep.min(INSPECTION_TICK) } else { sleep };
        for key in reactor.wait(sleep, &mut events) {
            match network.get().filter(|_| key >= liveness::FIRST_KEY) {
                Some(network) => network.serve_liveness(key),
                None => listener.serve(key, &mut packet, &report),
            }
        }
        if has_advanced || progress != Progress::AwaitingDevice {
            device_wait_began = Instant::now();
        }
        if cleaned.elapsed() >= PROGRESS_TICK {
            listener.clean_up(&mut packet, &report);
            network.get().inspect(|network| network.clean_up());
            sweeper.sweep();
            cleaned = Instant::now();
        }
    }
}

/// Drives the network and delivers what has come from other hosts. True if anything moved.
fn serve_network(network: &Network, teams: &TeamTable) -> bool {
    let (events, moved) = network.serve();
    for (team_id, from, message) in events.control_messages {
        teams.deliver(team_id, from, &message, None);
    }
    if events.has_loss {
        teams.deliver_to_all(|| Delivery::EndpointLost);
    }
    moved
}

/// Drives the lanes for one time slice, or until they have all been stuck for a moment. Also tells
/// whether any has advanced.
fn drive(lanes: &[Arc<Lane>]) -> (Progress, bool) {
    let mut busy: Vec<&Lane> = lanes.iter().map(|lane| &**lane).collect();
    let start = Instant::now();
    let mut advanced = None;
    loop {
        let mut progress = Progress::Idle;
        busy.retain(|lane| {
            let own = lane.poll_in_background();
            progress = progress.max(own);
            own != Progress::Idle
        });
        let now = Instant::now();
        if progress == Progress::Advanced {
            advanced = Some(now);
        }
        // A peer's answer to what was just written is usually microseconds away.
        let (Some(lane), Some(since)) = (busy.first(), advanced) else {
            return (Progress::Blocked, advanced.is_some());
        };
        if now - start >= TIME_SLICE {
            return (Progress::Advanced, true);
        }
        if progress != Progress::Advanced && !lane.wait_policy.in_background().idle(now - since) {
            return (Progress::Blocked, true);
        }
    }
}
