//! How many file descriptors the connections to other hosts take.

use rustix::process::{Resource, getrlimit};

use crate::base::error::{Error, Result};
use crate::progress::reactor::Reactor;

/// Starting UCX and libucc, and the first connections of a small team, take fewer than this.
const TO_START: usize = 64;

/// Over TCP, UCX has up to this many sockets to each peer. RDMA needs none.
const PER_TCP_PEER: usize = 2;

fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Fails unless the process has the descriptors for a team's reductions, in which a rank has two
/// more peers each time the size doubles. UCX does not say so when it lacks them.
pub(super) fn require(reactor: &Reactor, size: usize) -> Result<()> {
    let doublings = size.div_ceil(16).next_power_of_two().ilog2() as usize;
    let count = TO_START + 2 * PER_TCP_PEER * doublings;
    let action = format!("open the {count} descriptors that a group of {size} needs to start");
    reactor.require_descriptors(count).map_err(|errno| Error::os(&action, errno))
}

/// A value of `ulimit -n` under which each of `size` ranks can talk to all others over TCP.
pub(crate) fn enough_for(size: usize) -> usize {
    (2 * (PER_TCP_PEER * size + 2 * TO_START)).next_power_of_two()
}

/// Most programs never talk to all ranks, so this is no reason to refuse a team.
pub(super) fn warn_if_too_few_for_tcp(size: usize) {
    let (limit, enough) = (limit(), enough_for(size));
    if limit < PER_TCP_PEER * size + TO_START {
        log::warn!(
            "an all_to_all among {size} ranks over TCP may need more file descriptors than \
             `ulimit -n` allows (now {limit}). Raise it to {enough}."
        );
    }
}

/// What liveness connections may take in each direction, since a job must also run without them.
#[derive(Clone, Copy)]
pub(super) struct LivenessBudget {
    /// The peers for which UCX itself may need sockets.
    pub(super) tcp_peers: usize,
}

impl LivenessBudget {
    fn sockets(self, limit: usize) -> usize {
        let spare = limit.saturating_sub(PER_TCP_PEER * self.tcp_peers + 2 * TO_START);
        (limit / 8).min(spare / 2)
    }

    /// Whether there may be one more socket besides `open`. None takes the last descriptors.
    pub(super) fn has_room(self, reactor: &Reactor, open: usize) -> bool {
        let limit = limit();
        open < self.sockets(limit)
            && reactor.next_descriptor().is_ok_and(|next| next + TO_START < limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn liveness_connections_leave_ucx_what_an_all_to_all_needs() {
        for (limit, size) in [(1024, 8), (1024, 400), (1024, 5000), (4096, 1900), (1 << 20, 16384)]
        {
            let taken = 2 * LivenessBudget { tcp_peers: size }.sockets(limit);
            assert!(taken == 0 || taken + 2 * size + 128 <= limit, "{limit}, {size}");
        }
        assert_eq!(LivenessBudget { tcp_peers: 0 }.sockets(1024), 128);
    }
}
