//! The algorithms of a team that spans hosts, made of rounds within each host and steps between them.

mod agreement;
mod all_to_all;
mod leader;
mod pipeline;
mod striped;
#[cfg(all(test, not(loom)))]
mod tests;

use parking_lot::Mutex;

use self::leader::LeaderBased;
use self::striped::Striped;
use super::agree::{Summary, Verdict};
use super::internode::exchanges::Exchanges;
use super::internode::subgroup::Subgroup;
use super::libucc::adapter::Libucc;
use super::select::{ClusterConfig, Hier};
use super::{internode, select};
use crate::base::error::Result;
use crate::call::arrivals::Arrivals;
use crate::call::lower::{Lowered, Shape};
use crate::call::signature::Signature;
use crate::memory::buffer::Buffer;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// The leader's local rank. It sends and receives for its whole host.
const LEADER: usize = 0;

/// One rank's view of a team that uses the network.
pub(crate) struct Cluster<T> {
    pub(crate) transport: T,
    pub(crate) rank: usize,
    pub(crate) config: ClusterConfig,
    /// What the agreements of the last call have heard from the whole team.
    pub(crate) arrivals: Mutex<Arrivals>,
}

impl<T> Cluster<T> {
    pub(crate) fn new(transport: T, rank: usize, config: ClusterConfig) -> Self {
        Self { transport, rank, config, arrivals: Mutex::default() }
    }
}

impl<T: Tagged> Cluster<T> {
    /// Runs a checked step, by `libucc` between hosts if that is given. Any verdict but `Run` means
    /// that the agreement stopped it.
    pub(super) async fn run(
        &self,
        slots: &mut Slots,
        libucc: Option<&mut Libucc>,
        algorithm: Hier,
        step: &Lowered<'_>,
        signature: Signature,
    ) -> Result<Verdict> {
        let (hosts, mine) = (&*self.config.hosts, Summary::of(step, signature));
        if algorithm == Hier::Flat && hosts.is_one_rank_each() {
            let exchanges = Exchanges::new(self.world(), self.alone(slots, mine));
            return self.run_internode(exchanges, libucc, step, step.shape()).await;
        }
        // Boxed, so that the case above does not pay for the room that these need.
        Box::pin(self.run_on_two_levels(slots, libucc, algorithm, step, mine)).await
    }

    async fn run_on_two_levels(
        &self,
        slots: &mut Slots,
        libucc: Option<&mut Libucc>,
        algorithm: Hier,
        step: &Lowered<'_>,
        mine: Summary,
    ) -> Result<Verdict> {
        let (hosts, mut signature) = (&*self.config.hosts, Some(mine.signature));
        if algorithm.agrees_first() {
            match self.agree(slots, mine).await.map_or_else(Verdict::Mismatch, Summary::verdict) {
                Verdict::Run => signature = None,
                verdict => return Ok(verdict),
            }
        }
        match algorithm {
            Hier::Barrier => match self.leaders().filter(|_| libucc.is_some()) {
                Some(leaders) => {
                    self.run_internode(Exchanges::agreed(leaders, 0), libucc, step, step.shape())
                        .await
                }
                None => Ok(Verdict::Run),
            },
            Hier::Flat => {
                self.run_internode(Exchanges::agreed(self.world(), 0), libucc, step, step.shape())
                    .await
            }
            Hier::AllToAll { gathers_to } => {
                self.all_to_all(slots, libucc, gathers_to, step, mine.signature).await
            }
            Hier::Striped { chunks, .. } => {
                let (rank, index) = (hosts.host_of(self.rank), hosts.local_rank(self.rank));
                let members = Vec::from_iter((0..hosts.count()).map(|h| hosts.ranks_of(h)[index]));
                let group = Subgroup { members: &members, rank, ..self.world() };
                let schedule = Striped { step, hosts, chunks };
                self.pipeline(slots, Some(group), libucc, &schedule, signature).await
            }
            Hier::LeaderBased { chunks, .. } => {
                let schedule = LeaderBased { step, hosts, chunks };
                self.pipeline(slots, self.leaders(), libucc, &schedule, signature).await
            }
        }
    }

    pub(super) fn world(&self) -> Subgroup<'_, T> {
        let Self { transport, rank, config, .. } = self;
        Subgroup { transport, class: TagClass::Data, members: &config.hosts.everyone, rank: *rank }
    }

    /// The subgroup of the leaders, if this rank is one.
    fn leaders(&self) -> Option<Subgroup<'_, T>> {
        let (members, rank) = (&self.config.hosts.leaders, self.config.hosts.host_of(self.rank));
        (members[rank] == self.rank).then(|| Subgroup { members, rank, ..self.world() })
    }

    /// Runs a step between hosts, and its agreement if that is still to come. Ours carry it in their
    /// first steps, while libucc is entered only after it.
    async fn run_internode(
        &self,
        mut exchanges: Exchanges<'_, T>,
        libucc: Option<&mut Libucc>,
        step: &Lowered<'_>,
        shape: Shape,
    ) -> Result<Verdict> {
        let mut is_broken_off = false;
        if libucc.is_none() {
            let algorithm = select::internode(shape, &self.config);
            is_broken_off = internode::run(&mut exchanges, algorithm, step).await.is_break();
        }
        let all = match self.conclude(&mut exchanges).await {
            Ok(all) if all.verdict() == Verdict::Run => all,
            Ok(all) => return Ok(all.verdict()),
            Err(mismatch) => return Ok(Verdict::Mismatch(mismatch)),
        };
        assert!(!is_broken_off, "a peer with the same signature sent data of another length");
        if let Some(libucc) = libucc {
            Box::pin(libucc.run(&exchanges.group, step, all.longest as usize)).await?;
        }
        Ok(Verdict::Run)
    }
}

fn only_if(condition: bool, buffer: Buffer<'_>) -> Buffer<'_> {
    if condition { buffer } else { Buffer::EMPTY }
}
