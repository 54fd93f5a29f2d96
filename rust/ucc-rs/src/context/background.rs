//! The thread that drives the calls that nobody is waiting for, and hears from the peers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hub::{Hub, Listening};
use crate::lending::Sweeper;
use crate::progress::{Lane, Progress};

/// The longest sleep, which bounds how late a timeout is noticed.
const TICK: Duration = Duration::from_millis(100);

/// The sleep while some call waits for something that cannot wake this thread.
const SHORT_TICK: Duration = Duration::from_millis(1);

/// The sleep while other threads use the network, and this one does not listen to it.
const DEAF_TICK: Duration = Duration::from_millis(10);

/// How long the thread drives calls before it looks at its sockets again.
const SHIFT: Duration = Duration::from_micros(500);

pub(super) fn run(hub: &Hub) {
    block_signals();
    let mut listening = Listening::new();
    let mut tidied = Instant::now();
    let sweeper = Sweeper::new();
    while !hub.is_stopped() {
        let has_moved = hub.serve_network();
        let lanes = hub.lanes();
        let progress = match drive(&lanes) {
            Progress::Advanced => Progress::Advanced,
            _ => lanes.iter().map(|lane| lane.rest()).max().unwrap_or(Progress::Idle),
        };
        drop(lanes);
        let sleep = match progress {
            Progress::Advanced => Duration::ZERO,
            _ if has_moved => Duration::ZERO,
            Progress::Polling => SHORT_TICK,
            _ if hub.network().is_some_and(|network| !network.prepare_to_sleep()) => DEAF_TICK,
            Progress::Blocked | Progress::Idle => TICK,
        };
        hub.listen(sleep, &mut listening);
        if tidied.elapsed() >= TICK {
            hub.tidy(&mut listening);
            sweeper.sweep();
            tidied = Instant::now();
        }
    }
}

/// Drives the lanes for one shift, or until they have all been stuck for a moment.
fn drive(lanes: &[Arc<Lane>]) -> Progress {
    let mut busy: Vec<&Lane> = lanes.iter().map(|lane| &**lane).collect();
    let start = Instant::now();
    let mut advanced = None;
    loop {
        let mut progress = Progress::Idle;
        busy.retain(|lane| {
            let own = lane.drive_unattended();
            progress = progress.max(own);
            own != Progress::Idle
        });
        let now = Instant::now();
        if progress == Progress::Advanced {
            advanced = Some(now);
        }
        // A peer's answer to what was just written is usually microseconds away.
        let (Some(lane), Some(since)) = (busy.first(), advanced) else { return Progress::Blocked };
        if now - start >= SHIFT {
            return Progress::Advanced;
        }
        if progress != Progress::Advanced && !lane.patience().in_background().bide(now - since) {
            return Progress::Blocked;
        }
    }
}

/// Leaves signals to the application's threads.
pub(crate) fn block_signals() {
    // SAFETY: the set is initialised by `sigfillset` before any other use.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigfillset(&mut set);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(&mut set, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}
