//! The parts of a team that both of its lanes use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::cuda::team::CudaTeam;
use super::monitor::Monitor;
use crate::base::counter::TrafficCounter;
use crate::fault::roster::Roster;
use crate::progress::offload::Offload;

pub(crate) struct TeamState {
    pub(crate) roster: Arc<Roster>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) cuda: Arc<CudaTeam>,
    pub(crate) offload: Arc<Offload>,
    /// All that the lane of messages needs of a device's driver.
    pub(crate) device_jobs: Arc<Offload>,
    pub(crate) stats: Stats,
}

#[derive(Default)]
pub(crate) struct Stats {
    /// What each lane has sent through shared memory.
    pub(crate) shm_collectives: TrafficCounter,
    pub(crate) shm_messages: TrafficCounter,
    /// The calls that ran on shared tensors, with no staging copy.
    pub(crate) zero_copy: TrafficCounter,
    /// Which lane has the latest call, for the answer to a status query.
    pub(crate) was_last_call_a_message: AtomicBool,
    /// The nanoseconds for which the program has waited for sends and receives.
    pub(crate) message_wait: AtomicU64,
}

impl Stats {
    pub(crate) fn message_seconds(&self) -> f64 {
        self.message_wait.load(Relaxed) as f64 * 1e-9
    }
}
