//! Runs a step in which some rank has device memory: over device channels, or else staged.
//!
//! Ranks on the CPU start such a step as any other, and learn of the device from the agreement.
//! All ranks then choose between the two routes through a short all-reduce on the CPU.

mod over_channels;
pub(crate) mod resources;
mod staged;

use std::sync::Arc;

use zerocopy::IntoBytes;

use self::over_channels::OverChannels;
use self::resources::DeviceResources;
use super::agree::Verdict;
use super::cpu::CpuCall;
use crate::base::dtype::DType;
use crate::base::error::{Error, Result};
use crate::base::settings::DeviceRouteSetting;
use crate::call::lower::{Kind, Lowered};
use crate::call::{Collective, Step};
use crate::fault::roster::Roster;
use crate::memory::buffer::Scratch;
use crate::memory::stream::{Event, Stream};
use crate::progress::task::until;
use crate::reduce::op::ReduceOp;
use crate::transport::cuda::channel::DeviceChannels;
use crate::transport::cuda::report::{DeviceRoute, FORCED, NOT_ASKED_FOR};
use crate::transport::cuda::team::CudaTeam;

/// No chunk over a device channel is larger.
const MAX_CHUNK: usize = 32 << 20;

const NO_ARITHMETIC: &str = "the device has no arithmetic for this dtype and op";
const OTHER_DEVICE: &str = "the tensor is not on the first device that the group used";
const ON_CPU: &str = "the tensor is on the CPU";

/// Why a step is staged. If the ranks have different reasons, all report the one listed last.
const STAGING_REASONS: [&str; 5] = [NOT_ASKED_FOR, NO_ARITHMETIC, OTHER_DEVICE, ON_CPU, FORCED];

#[derive(Clone)]
enum Choice {
    /// With the bytes of a chunk that every channel of the team carries.
    Channels(usize),
    /// With the reason.
    Staged(String),
}

/// What a team keeps for its collectives on devices.
pub(crate) struct DeviceCollectives {
    cuda: Arc<CudaTeam>,
    resources: Arc<DeviceResources>,
    /// `None` unless all pairs have passed their self-tests.
    channels: Option<DeviceChannels>,
    /// What the self-tests of all pairs allow, once they have run.
    tested: Option<Choice>,
}

impl DeviceCollectives {
    pub(crate) fn new(resources: Arc<DeviceResources>) -> Self {
        Self { cuda: resources.cuda.clone(), resources, channels: None, tested: None }
    }

    /// Runs a checked step whose buffers are on the device of `stream`.
    pub(crate) async fn run(
        &mut self,
        cpu: &mut CpuCall<'_>,
        stream: &Arc<dyn Stream>,
        step: &Lowered<'_>,
    ) -> Result<()> {
        let (selected, failed) = (cpu.select(step).device, device_error(cpu.roster));
        if step.kind == Kind::Barrier {
            let event = Event::on(stream).map_err(failed)?;
            until(|| event.is_complete()).await.map_err(failed)?;
            return run_on_host_buffers(cpu, step).await;
        }
        let spans_hosts = self.cuda.monitor.control.hosts.count() > 1;
        let (longest, choice) = if selected.is_announced {
            cpu.announce_device(step).await?;
            let is_served = self.resources.is_home(&**stream);
            let reason = match self.cuda.setting {
                DeviceRouteSetting::Staged => Some(FORCED),
                _ if !is_served => Some(OTHER_DEVICE),
                _ if !selected.has_arithmetic => Some(NO_ARITHMETIC),
                DeviceRouteSetting::Auto if spans_hosts => Some(NOT_ASKED_FOR),
                _ => None,
            };
            match exchange_reasons(cpu, step, reason).await? {
                (longest, Some(reason)) => {
                    // A rank's setting never changes.
                    if [FORCED, NOT_ASKED_FOR].iter().any(|setting| reason.ends_with(setting)) {
                        self.resources.discard_channels();
                    }
                    (longest, Choice::Staged(reason))
                }
                (longest, None) => (longest, self.test_channels(cpu, stream).await?),
            }
        } else {
            (step.shape().longest, Choice::Staged("a short call is staged between hosts".into()))
        };
        match choice {
            Choice::Channels(chunk_bytes) => {
                let route = if spans_hosts { DeviceRoute::Direct } else { DeviceRoute::CudaIpc };
                if step.size > 1 {
                    self.cuda.record_collective(
                        route,
                        "every pair passed its self-test",
                        step.bytes(),
                    );
                }
                let channels = self.channels.as_mut().expect("they have passed their self-tests");
                let mut over = OverChannels { channels, stream, step, chunk_bytes };
                over.run(selected.is_two_shot).await.map_err(failed)
            }
            Choice::Staged(reason) => {
                self.cuda.record_collective(DeviceRoute::Staged, &reason, step.bytes());
                let pinned = self.resources.pinned(&**stream).map_err(failed)?;
                staged::run(cpu, stream, pinned.buffer(), step, longest).await
            }
        }
    }

    /// The first time, tests the channel to every peer, and hears how the others' tests went.
    async fn test_channels(
        &mut self,
        cpu: &mut CpuCall<'_>,
        stream: &Arc<dyn Stream>,
    ) -> Result<Choice> {
        if let Some(tested) = &self.tested {
            return Ok(tested.clone());
        }
        let (rank, size) = (cpu.roster.rank, cpu.roster.size());
        let mut channels = self.resources.take_channels(stream);
        let peers = || (0..size).filter(move |&peer| peer != rank);
        until(|| channels.test()).await.map_err(device_error(cpu.roster))?;

        let capacities = peers().map(|peer| channels.to(peer).map_or(0, |to| to.capacity()));
        let capacity = capacities.fold(MAX_CHUNK, usize::min);
        // Both are inverted, so that MAX finds the least capacity, and the first rank with none.
        let lacking = if capacity == 0 { size - rank } else { 0 };
        let [shortfall, lacking] = all_reduce_max(cpu, [MAX_CHUNK - capacity, lacking]).await?;
        let tested = match (lacking, channels.first_staging_reason()) {
            (0, _) => Choice::Channels(MAX_CHUNK - shortfall),
            (_, Some(reason)) => Choice::Staged(reason.to_owned()),
            _ => {
                Choice::Staged(format!("{} stages to some peer", cpu.roster.label(size - lacking)))
            }
        };
        self.channels = (lacking == 0).then_some(channels);
        Ok(self.tested.insert(tested).clone())
    }
}

/// Runs the side of a rank whose buffers are on the host, after the verdict `Device`.
pub(crate) async fn run_on_cpu(cpu: &mut CpuCall<'_>, step: &Lowered<'_>) -> Result<()> {
    let (longest, _) = exchange_reasons(cpu, step, Some(ON_CPU)).await?;
    staged::run_on_cpu(cpu, step, longest).await
}

/// Tells all ranks the longest buffer of any, and the reason for staging if there is one.
async fn exchange_reasons(
    cpu: &mut CpuCall<'_>,
    step: &Lowered<'_>,
    mine: Option<&str>,
) -> Result<(usize, Option<String>)> {
    let (rank, size) = (step.rank, step.size);
    let longest = step.inputs.iter().chain(step.outputs).map(|part| part.len()).max().unwrap_or(0);
    // The greatest code is that of the last reason, on the lowest rank that has it.
    let index = STAGING_REASONS.iter().position(|&reason| Some(reason) == mine);
    let code = index.map_or(0, |index| index * size + size - rank);
    let [longest, code] = all_reduce_max(cpu, [longest, code]).await?;
    let explain = |code: usize| {
        format!("on {}, {}", cpu.roster.label(size - 1 - code % size), STAGING_REASONS[code / size])
    };
    Ok((longest, code.checked_sub(1).map(explain)))
}

async fn all_reduce_max(cpu: &mut CpuCall<'_>, words: [usize; 2]) -> Result<[usize; 2]> {
    let memory = Scratch::new(words.map(|word| word as u64).as_bytes().to_vec());
    let (input, output, op) = (memory.buffer(), memory.buffer(), ReduceOp::Max);
    let step = Step::new(Collective::AllReduce { input, output, op }, DType::U64);
    run_on_host_buffers(cpu, &step.lower(cpu.roster.rank, cpu.roster.size())).await?;
    Ok(output.read::<[u64; 2]>().map(|word| word as usize))
}

/// Runs a step for which every rank passes host memory.
async fn run_on_host_buffers(cpu: &mut CpuCall<'_>, step: &Lowered<'_>) -> Result<()> {
    cpu.run(step).await.map(|verdict| assert_ne!(verdict, Verdict::Device))
}

fn device_error(roster: &Roster) -> impl Fn(String) -> Error + Copy {
    |reason| roster.system_error(reason)
}
