//! What a team's detector can tell another team, which is still forming, about its members.

use std::time::Instant;

use super::control::LossReason;
use super::detector::Detector;

impl Detector {
    /// The ranks that were lost without leaving the team. Each comes with whether its death is
    /// certain, which it is not if only the connection to it broke.
    pub(crate) fn deaths(&self, now: Instant) -> Vec<(usize, bool)> {
        let death = |rank| match self.losses[&rank].reason {
            LossReason::Died => Some((rank, true)),
            LossReason::Unreachable(_) => Some((rank, false)),
            LossReason::Left(_) => None,
        };
        self.lost_ranks(now).into_iter().filter_map(death).collect()
    }
}
