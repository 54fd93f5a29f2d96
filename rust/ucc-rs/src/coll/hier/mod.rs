//! The algorithms of a team that spans hosts, made of rounds within each host and steps between them.

mod agreement;
mod leader;
mod pipeline;
mod striped;
#[cfg(all(test, not(loom)))]
mod tests;

use futures_lite::future::try_zip;

use self::leader::LeaderBased;
use self::striped::Striped;
use super::agree::{Summary, Verdict};
use super::internode::subgroup::Subgroup;
use super::intranode::all_to_all::all_to_all;
use super::libucc::adapter::Libucc;
use super::select::{ClusterConfig, Hier};
use super::{internode, select};
use crate::base::error::Result;
use crate::call::lower::Lowered;
use crate::call::signature::Signature;
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// The leader's local rank. It sends and receives for its whole host.
const LEADER: usize = 0;

/// One rank's view of a team that uses the network.
pub(crate) struct Cluster<T> {
    pub(crate) transport: T,
    pub(crate) rank: usize,
    pub(crate) config: ClusterConfig,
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
        let (hosts, host) = (&*self.config.hosts, self.config.hosts.host_of(self.rank));
        let leader_based = |chunks| LeaderBased { step, hosts, chunks };
        if let Hier::LeaderBased { chunks, agrees_first: false } = algorithm {
            let (schedule, signature) = (leader_based(chunks), Some(signature));
            return self.pipeline(slots, self.leaders(), libucc, &schedule, signature).await;
        }
        // No two ranks get the same bytes of an all-to-all, so a detour through the leaders would
        // save the network nothing. Its parts for other hosts go straight to their ranks.
        let local = if algorithm == Hier::SplitAllToAll { hosts.ranks_of(host) } else { &[] };
        let [inputs, outputs] = [step.inputs, step.outputs].map(|parts| {
            let mut parts = Buffers::from_iter(parts.iter().copied());
            local.iter().for_each(|&rank| parts[rank] = Buffer::EMPTY);
            parts
        });
        let longest = inputs.iter().map(|input| input.len() as u64).max().unwrap_or(0);
        let inline = Some(step).filter(|_| algorithm == Hier::Flat && libucc.is_none());
        let longest = match self.agree(slots, Summary::new(signature, longest), inline).await {
            Ok((all, false)) if all.verdict() == Verdict::Run => all.longest as usize,
            Ok((all, _)) => return Ok(all.verdict()),
            Err(mismatch) => return Ok(Verdict::Mismatch(mismatch)),
        };
        match algorithm {
            Hier::Barrier => {
                if let (Some(leaders), Some(libucc)) = (self.leaders(), libucc) {
                    self.run_internode(leaders, Some(libucc), step, 0).await?;
                }
            }
            Hier::Flat => self.run_internode(self.world(), libucc, step, longest).await?,
            Hier::SplitAllToAll => {
                let remote = step.with(&inputs, &outputs);
                let send_to = |to: usize| step.send_to(local[to]);
                let recv_from = |from: usize| step.recv_from(local[from]);
                let local = async { Ok(all_to_all(slots, send_to, recv_from).await.is_continue()) };
                try_zip(self.run_internode(self.world(), libucc, &remote, longest), local).await?;
            }
            Hier::Striped(chunks) => {
                let index = hosts.local_rank(self.rank);
                let members = Vec::from_iter((0..hosts.count()).map(|h| hosts.ranks_of(h)[index]));
                let group = Subgroup { members: &members, rank: host, ..self.world() };
                let schedule = Striped { step, index, stripes: step.size / hosts.count(), chunks };
                return self.pipeline(slots, Some(group), None, &schedule, None).await;
            }
            Hier::LeaderBased { chunks, .. } => {
                let schedule = leader_based(chunks);
                return self.pipeline(slots, self.leaders(), libucc, &schedule, None).await;
            }
        }
        Ok(Verdict::Run)
    }

    pub(super) fn world(&self) -> Subgroup<'_, T> {
        let Self { transport, rank, config } = self;
        Subgroup { transport, class: TagClass::Data, members: &config.hosts.everyone, rank: *rank }
    }

    /// The subgroup of the leaders, if this rank is one.
    fn leaders(&self) -> Option<Subgroup<'_, T>> {
        let (members, rank) = (&self.config.hosts.leaders, self.config.hosts.host_of(self.rank));
        (members[rank] == self.rank).then(|| Subgroup { members, rank, ..self.world() })
    }

    /// Runs a step whose signatures have matched. `longest` is an all-to-all's longest part.
    async fn run_internode(
        &self,
        group: Subgroup<'_, T>,
        libucc: Option<&mut Libucc>,
        step: &Lowered<'_>,
        longest: usize,
    ) -> Result<()> {
        if let Some(libucc) = libucc {
            return Box::pin(libucc.run(&group, step, longest)).await;
        }
        Box::pin(internode::run(group, select::internode(step.shape(), &self.config), step)).await;
        Ok(())
    }
}
