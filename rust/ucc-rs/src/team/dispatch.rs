//! Hands one step of a collective to the CPU's collectives or to the device's.

use std::sync::Arc;

use crate::base::error::Result;
use crate::call::Step;
use crate::call::lower::Lowered;
use crate::call::signature::CallId;
use crate::coll::agree::Verdict;
use crate::coll::cpu::{CpuCall, CpuCollectives};
use crate::coll::device::resources::DeviceResources;
use crate::coll::device::{self, DeviceCollectives};
use crate::coll::hier::Cluster;
use crate::memory::stream::Stream;
use crate::transport::team::TeamState;

/// All that a team's collectives keep between steps. A running step owns it.
pub(super) struct Dispatcher {
    pub(super) cpu: CpuCollectives,
    /// Made by the first step on a device.
    device: Option<Box<DeviceCollectives>>,
}

/// What a step gives: the dispatcher back, and how the step went.
pub(super) type Ended = (Box<Dispatcher>, Result<()>);

impl Dispatcher {
    /// Boxed, since every step moves it twice.
    pub(super) fn new(cpu: CpuCollectives) -> Box<Self> {
        Box::new(Self { cpu, device: None })
    }

    /// Whether the team uses shared memory alone.
    pub(super) fn is_on_one_host(&self) -> bool {
        self.cpu.cluster.is_none()
    }

    /// Whether this rank's collectives go through shared memory at all.
    pub(super) fn uses_shm(&self) -> bool {
        let has_local_peers = |c: &Cluster<_>| c.config.hosts.local_ranks(c.rank).len() > 1;
        self.cpu.cluster.as_deref().is_none_or(has_local_peers)
    }

    /// Runs a checked step on host memory.
    pub(super) async fn run(
        mut self: Box<Self>,
        state: &TeamState,
        step: &Lowered<'_>,
        id: CallId,
    ) -> Ended {
        let mut cpu = cpu_call(&mut self.cpu, state, id);
        let result = match cpu.run(step).await {
            Ok(Verdict::Device) => Box::pin(device::run_on_cpu(&mut cpu, step)).await,
            verdict => verdict.map(drop),
        };
        (self, result)
    }

    /// Runs a checked step whose buffers are on the device of `stream`.
    pub(super) async fn run_on_device(
        mut self: Box<Self>,
        state: &TeamState,
        resources: Arc<DeviceResources>,
        stream: &Arc<dyn Stream>,
        step: &Step<'_>,
        id: CallId,
    ) -> Ended {
        let device = self.device.get_or_insert_with(|| DeviceCollectives::new(resources).into());
        let step = step.lower(state.roster.rank, state.roster.size());
        let result = device.run(&mut cpu_call(&mut self.cpu, state, id), stream, &step).await;
        (self, result)
    }
}

fn cpu_call<'a>(team: &'a mut CpuCollectives, state: &'a TeamState, id: CallId) -> CpuCall<'a> {
    CpuCall { team, roster: &state.roster, zero_copy_traffic: &state.stats.zero_copy, id }
}
