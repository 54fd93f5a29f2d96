//! Chooses the route of a collective in which some rank has device memory.
//!
//! Ranks on the CPU start such a call as any other, and learn of the device from its first round.
//! All then agree on the route through a short reduction of their own.

mod over_channels;
mod staged;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use self::over_channels::OverChannels;
use crate::base::dtype::DType;
use crate::base::error::{Error, ErrorKind};
use crate::base::settings::DeviceRouteSetting;
use crate::call::signature::Signature;
use crate::call::{Collective, Step};
use crate::memory::buffer::{MemoryKind, Scratch};
use crate::memory::stream::{Allocation, Event, Stream};
use crate::progress::task::until;
use crate::reduce::op::ReduceOp;
use crate::team::health::Health;
use crate::transport::LaneKind;
use crate::transport::cuda::channel::DeviceChannels;
use crate::transport::cuda::direct;
use crate::transport::cuda::report::DeviceRoute;
use crate::transport::shm::team::ShmTeam;

/// The route of a team's collectives on host memory, during one call.
pub(crate) trait HostRoute: Send {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Whether the route is shared memory alone.
    fn is_shared_memory(&self) -> bool;

    /// Takes the first round of `step`, and in it tells every rank that this one has a device.
    fn announce(&mut self, step: &Step<'_>) -> impl Future<Output = Result<(), Error>> + Send;

    fn run(&mut self, step: &Step<'_>) -> impl Future<Output = Result<(), Error>> + Send;
}

pub(super) enum Stop {
    Team(Error),
    Device(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Team(error)
    }
}

impl From<String> for Stop {
    fn from(reason: String) -> Self {
        Self::Device(reason)
    }
}

impl Stop {
    fn explain(self, health: &Health) -> Error {
        match self {
            Self::Team(error) => error,
            Self::Device(reason) => {
                Error::new(ErrorKind::System, reason).at(health.roster.label(health.roster.rank))
            }
        }
    }
}

fn longest_part(step: &Step<'_>) -> usize {
    let (inputs, outputs) = step.collective.buffers();
    inputs.iter().chain(outputs).map(|part| part.len()).max().unwrap_or(0)
}

/// Whether a step with equal parts is more than one staged chunk. Between hosts, a shorter one is
/// staged whole and unannounced, which spares the CPU's short calls a round.
pub(crate) fn is_long(step: &Step<'_>, size: usize) -> bool {
    longest_part(step) > staged::chunk_bytes(&step.collective, size)
}

/// The greatest of each word over all ranks.
async fn greatest<const N: usize>(
    route: &mut impl HostRoute,
    words: [usize; N],
) -> Result<[usize; N], Error> {
    let memory = Scratch::new(words.iter().flat_map(|&word| (word as u64).to_ne_bytes()).collect());
    let (input, output, op) = (memory.buffer(), memory.buffer(), ReduceOp::Max);
    route.run(&Step::new(Collective::AllReduce { input, output, op }, DType::U64)).await?;
    Ok(std::array::from_fn(|nth| u64::from_ne_bytes(output.part(8 * nth, 8).read()) as usize))
}

/// What rules the device channels out for one call. Ranks report the last that any of them has.
#[derive(Clone, Copy)]
enum Obstacle {
    NotAskedFor = 1,
    Arithmetic,
    OtherDevice,
    OnHost,
    Forced,
}

impl Obstacle {
    const ALL: [Self; 5] =
        [Self::NotAskedFor, Self::Arithmetic, Self::OtherDevice, Self::OnHost, Self::Forced];

    fn explain(self, who: &str) -> String {
        let reason = match self {
            Self::NotAskedFor => direct::NOT_ASKED_FOR,
            Self::Arithmetic => "the device has no arithmetic for this dtype and op",
            Self::OtherDevice => "the tensor is not on the first device that the group used",
            Self::OnHost => "the tensor is on the CPU",
            Self::Forced => "UCC_RS_DEVICE_ROUTE is staged",
        };
        format!("on {who}, {reason}")
    }
}

/// Tells all ranks the longest part of any, and the reason for staging if there is one.
async fn survey(
    route: &mut impl HostRoute,
    health: &Health,
    step: &Step<'_>,
    mine: Option<Obstacle>,
) -> Result<(usize, Option<String>), Error> {
    let size = route.size();
    let code = mine.map_or(0, |obstacle| obstacle as usize * size + size - 1 - route.rank());
    let [longest, code] = greatest(route, [longest_part(step), code]).await?;
    let obstacle = Obstacle::ALL.into_iter().find(|&obstacle| obstacle as usize == code / size);
    let who = || health.roster.label(size - 1 - code % size);
    Ok((longest, obstacle.map(|obstacle| obstacle.explain(&who()))))
}

/// The part of a rank whose buffers are on the host, once it has heard of another's device.
pub(crate) async fn run_beside_devices(
    route: &mut impl HostRoute,
    health: &Health,
    step: &Step<'_>,
) -> Result<(), Error> {
    let (longest, _) = survey(route, health, step, Some(Obstacle::OnHost)).await?;
    staged::run_on_host(route, step, longest).await.map_err(|stop| stop.explain(health))
}

/// What a team keeps for its collectives on devices.
pub(crate) struct DeviceCollectives {
    health: Arc<Health>,
    device_channels: DeviceChannels,
    /// Once every pair is tested: the worst route and the size of a chunk, or why a pair has none.
    tested: Option<Result<(DeviceRoute, usize), String>>,
    /// By stream.
    pinned: BTreeMap<usize, Allocation>,
}

impl DeviceCollectives {
    pub(crate) fn new(health: Arc<Health>, shm: Arc<ShmTeam>) -> Self {
        let device_channels = DeviceChannels::new(health.clone(), shm, LaneKind::Collectives);
        Self { health, device_channels, tested: None, pinned: BTreeMap::new() }
    }

    /// Runs a checked step whose buffers are on the device of `stream`.
    pub(crate) async fn run(
        &mut self,
        route: &mut impl HostRoute,
        stream: &Arc<dyn Stream>,
        step: &Step<'_>,
    ) -> Result<(), Error> {
        self.attempt(route, stream, step).await.map_err(|stop| stop.explain(&self.health))
    }

    async fn attempt(
        &mut self,
        route: &mut impl HostRoute,
        stream: &Arc<dyn Stream>,
        step: &Step<'_>,
    ) -> Result<(), Stop> {
        let (rank, size) = (route.rank(), route.size());
        if let Collective::Barrier = step.collective {
            let event = Event::on(stream)?;
            until(|| event.is_complete()).await?;
            return Ok(route.run(step).await?);
        }
        let is_even = !Signature::of(step, 0, rank).is_uneven();
        let (longest, chosen) = if !route.is_shared_memory() && is_even && !is_long(step, size) {
            (longest_part(step), Err("a short call is staged between hosts".to_owned()))
        } else {
            route.announce(step).await?;
            let obstacle = self.obstacle(&**stream, step);
            match survey(route, &self.health, step, obstacle).await? {
                (longest, Some(reason)) => (longest, Err(reason)),
                (longest, None) => (longest, self.test_pairs(route, stream).await?),
            }
        };
        let (devices, bytes) = (&self.health.devices, step.collective.bytes());
        match chosen {
            Ok((route, chunk)) => {
                if size > 1 {
                    devices.note_collective(route, "every pair passed its self-test", bytes);
                }
                Ok(OverChannels {
                    device_channels: &mut self.device_channels,
                    stream,
                    rank,
                    size,
                    chunk,
                }
                .run(step)
                .await?)
            }
            Err(reason) => {
                devices.note_collective(DeviceRoute::Staged, &reason, bytes);
                let pinned = match self.pinned.entry(stream.id()) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        let bytes = staged::pinned_bytes(size);
                        entry.insert(devices.allocate(&**stream, MemoryKind::Pinned, bytes)?)
                    }
                };
                staged::run(route, stream, pinned.buffer(), step, longest).await
            }
        }
    }

    fn obstacle(&mut self, stream: &dyn Stream, step: &Step<'_>) -> Option<Obstacle> {
        let is_home = self.device_channels.serves(stream);
        match self.health.devices.setting {
            DeviceRouteSetting::Staged => Some(Obstacle::Forced),
            _ if !is_home => Some(Obstacle::OtherDevice),
            _ if !over_channels::supports(step) => Some(Obstacle::Arithmetic),
            DeviceRouteSetting::Auto if self.health.contacts.hosts.count() > 1 => {
                Some(Obstacle::NotAskedFor)
            }
            _ => None,
        }
    }

    /// The first time, tests the device channel to every peer and hears how the others' tests went.
    async fn test_pairs(
        &mut self,
        route: &mut impl HostRoute,
        stream: &Arc<dyn Stream>,
    ) -> Result<Result<(DeviceRoute, usize), String>, Stop> {
        if let Some(tested) = &self.tested {
            return Ok(tested.clone());
        }
        let (rank, size, device_channels) = (route.rank(), route.size(), &mut self.device_channels);
        let peers = || (0..size).filter(move |&peer| peer != rank);
        let test = |device_channels: &mut DeviceChannels, peer| device_channels.test(peer, stream);
        until(|| {
            peers().try_fold(true, |all, peer| test(device_channels, peer).map(|done| done && all))
        })
        .await?;

        const ROOMIEST: usize = 32 << 20;
        let capacities =
            peers().map(|peer| device_channels.to(peer).map_or(0, |channel| channel.capacity()));
        let shortfall = ROOMIEST - capacities.fold(ROOMIEST, usize::min);
        let lacking = if shortfall == ROOMIEST { size - rank } else { 0 };
        let [shortfall, lacking] = greatest(route, [shortfall, lacking]).await?;
        let route = if self.health.contacts.hosts.count() > 1 {
            DeviceRoute::Direct
        } else {
            DeviceRoute::CudaIpc
        };
        let tested = match (lacking, self.device_channels.first_refusal()) {
            (0, _) => Ok((route, ROOMIEST - shortfall)),
            (_, Some(reason)) => Err(reason.to_owned()),
            (_, None) => {
                Err(format!("{} stages to some peer", self.health.roster.label(size - lacking)))
            }
        };
        Ok(self.tested.insert(tested).clone())
    }
}
