//! Learns that a process of another host has ended, from a TCP connection that its kernel closes.
//!
//! UCX cannot be relied on for that. RDMA has no such connection, so a death shows only at the next
//! keepalive, and UCX's own sockets stay open in a forked child. These connections carry no data,
//! and one that cannot be made fails nothing.

pub(super) mod address;
mod listener;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use self::address::Address;
use self::listener::Listener;
use self::watch::Watch;
use super::descriptors::LivenessBudget;
use crate::base::id::ProcessId;
use crate::progress::reactor::Reactor;

/// The reactor's keys from here up are the listener's, and from [`FIRST_WATCH_KEY`] the watches'.
pub(crate) const FIRST_KEY: u64 = 1 << 63;
const FIRST_WATCH_KEY: u64 = FIRST_KEY + (1 << 62);

/// What has been learnt about a watched process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    /// It has ended with no warning.
    Died,
    /// It has shut its network down in good order.
    Left,
    /// It has lost its endpoint of this generation to this process.
    LostEndpoint(u32),
}

pub(super) struct Liveness {
    reactor: Arc<Reactor>,
    budget: LivenessBudget,
    /// `None` if this process cannot listen. It then still watches others.
    listener: Option<Listener>,
    own_ips: Vec<IpAddr>,
    watches: Vec<(ProcessId, Watch)>,
    index_of: HashMap<ProcessId, usize>,
    /// How many sockets the watches have, or more: it is recounted at each tick.
    sockets: usize,
}

impl Liveness {
    /// `local_ranks` is how many ranks share this host's ports.
    pub(super) fn new(reactor: Arc<Reactor>, budget: LivenessBudget, local_ranks: usize) -> Self {
        let own_ips = address::own_ips();
        let range = std::env::var("UCX_TCP_PORT_RANGE").unwrap_or_default();
        let listener = Listener::new(&reactor, &own_ips, address::ports(&range, local_ranks))
            .inspect_err(|errno| log::info!("no port for liveness connections: {errno}"))
            .ok();
        let (watches, index_of, sockets) = Default::default();
        Self { reactor, budget, listener, own_ips, watches, index_of, sockets }
    }

    pub(super) fn address(&self) -> Option<Address> {
        self.listener.as_ref().map(|listener| listener.address.clone())
    }

    /// Starts to watch a process, unless that has been done. It never blocks.
    pub(super) fn watch(&mut self, process: ProcessId, address: Address) {
        let index = self.watches.len();
        if *self.index_of.entry(process).or_insert(index) == index {
            let address = address.seen_from(&self.own_ips);
            self.watches.push((process, Watch::new(address, FIRST_WATCH_KEY + index as u64)));
            self.start(index);
        }
    }

    /// False if the budget has no room for it yet.
    fn start(&mut self, index: usize) -> bool {
        let (_, watch) = &mut self.watches[index];
        let has_room = self.budget.has_room(&self.reactor, self.sockets);
        if has_room {
            watch.start(&self.reactor);
            self.sockets += watch.sockets();
        }
        has_room
    }

    /// Tells a process that the endpoint to it is lost. Its own may look healthy until it is used.
    pub(super) fn report_loss(&mut self, process: ProcessId, generation: u32) {
        if let (Some(listener), Some(&index)) = (&self.listener, self.index_of.get(&process)) {
            self.watches[index].1.report_loss(&self.reactor, listener.address.name, generation);
        }
    }

    /// Sends the reports that have not arrived again, without waiting for TCP to retry.
    pub(super) fn repeat_reports(&mut self) {
        self.watches.iter_mut().for_each(|(_, watch)| watch.send_report(&self.reactor));
    }

    /// Whether a new team should still wait for some report to be read.
    pub(super) fn awaits_reports(&mut self, now: Instant) -> bool {
        // Every report's wait begins with the first call, so that the waits do not add up.
        self.watches.iter_mut().fold(false, |any, (_, watch)| any | watch.awaits_report(now))
    }

    /// Handles a socket that the reactor found ready.
    pub(super) fn serve(&mut self, key: u64, now: Instant) -> Option<(ProcessId, Finding)> {
        if let Some(index) = key.checked_sub(FIRST_WATCH_KEY) {
            self.watches.get_mut(index as usize)?.1.poll(now);
            return None;
        }
        let report = self.listener.as_mut()?.serve(key, &self.reactor, self.budget)?;
        let (process, _) = self.watches.iter().find(|(_, watch)| watch.name() == report.from)?;
        Some((*process, Finding::LostEndpoint(report.generation)))
    }

    /// Runs the timers, and gives the processes that have ended, each once.
    pub(super) fn tick(&mut self, now: Instant) -> Vec<(ProcessId, Finding)> {
        if let Some(listener) = self.listener.as_mut().filter(|listener| listener.has_backlog) {
            listener.accept(&self.reactor, self.budget);
        }
        let tick = |(process, watch): &mut (ProcessId, Watch)| {
            Some((*process, watch.tick(&self.reactor, now)?))
        };
        let findings = self.watches.iter_mut().filter_map(tick).collect();
        self.sockets = self.watches.iter().map(|(_, watch)| watch.sockets()).sum();
        for index in 0..self.watches.len() {
            if !self.watches[index].1.has_started && !self.start(index) {
                break;
            }
        }
        findings
    }
}
