//! What both lanes of a team share about GPUs.

use std::sync::Arc;

use super::report::Devices;
use crate::fault::roster::Roster;
use crate::transport::monitor::Monitor;

pub(crate) struct CudaTeam {
    pub(crate) roster: Arc<Roster>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) devices: Devices,
}

impl CudaTeam {
    /// The rank in the team of the one with this number on the host.
    pub(super) fn rank_of(&self, local_rank: usize) -> usize {
        self.monitor.control.hosts.local_ranks(self.roster.rank)[local_rank]
    }
}
