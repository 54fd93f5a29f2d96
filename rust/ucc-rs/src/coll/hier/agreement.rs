//! The agreement of a team that spans hosts.
//!
//! One round to each host's leader, the agreement between the leaders, and one round back.

use std::ops::ControlFlow::Break;

use super::{Cluster, LEADER};
use crate::call::arrivals::Arrivals;
use crate::coll::agree::{Mismatch, Summary, Verdict};
use crate::coll::internode::conclude;
use crate::coll::internode::exchanges::Exchanges;
use crate::coll::intranode::barrier;
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::Tagged;

impl<T: Tagged> Cluster<T> {
    /// Gives every rank the summary of all, with no data.
    pub(crate) async fn agree(
        &self,
        slots: &mut Slots,
        mine: Summary,
    ) -> Result<Summary, Mismatch> {
        if self.config.hosts.is_one_rank_each() {
            return self.conclude(&mut Exchanges::new(self.world(), self.alone(slots, mine))).await;
        }
        let (host, mut all) = (self.agree_on_host(slots, mine).await?, None);
        if let Some(leaders) = self.leaders() {
            all = Some(self.conclude(&mut Exchanges::new(leaders, host)).await?);
        }
        Ok(self.share(slots, all).await)
    }

    /// Adds the arrival of a rank that is alone on its host.
    pub(super) fn alone(&self, slots: &Slots, mine: Summary) -> Summary {
        Summary { arrivals: Arrivals::of(self.rank, slots.lateness), ..mine }
    }

    /// Adds the arrivals of this host's ranks, which have taken the first round of a step.
    pub(super) fn for_host(&self, slots: &Slots, summary: Summary) -> Summary {
        let arrivals = slots.timing.arrivals.renumber(self.config.hosts.local_ranks(self.rank));
        Summary { arrivals, ..summary }
    }

    /// Gives every rank the summary of its host.
    pub(super) async fn agree_on_host(
        &self,
        slots: &mut Slots,
        mine: Summary,
    ) -> Result<Summary, Mismatch> {
        slots.set_signature(mine.signature);
        slots.send_slot(size_of::<u64>()).write(&mine.longest);
        // Any other verdict is about this host alone, and so is not yet the team's.
        if let Break(Verdict::Mismatch(mismatch)) = barrier(slots).await {
            return Err(self.renumber(mismatch));
        }
        let of = |rank| Summary::new(slots.signature(rank), slots.peer_slot(rank).read());
        Summary::merge(slots.size(), of).map(|host| self.for_host(slots, host))
    }

    /// Completes the agreement among one rank of each host. That stands for all ranks of its host,
    /// which have matched it.
    pub(super) async fn conclude(
        &self,
        exchanges: &mut Exchanges<'_, T>,
    ) -> Result<Summary, Mismatch> {
        let hosts = &self.config.hosts;
        let all = conclude(exchanges).await.inspect(|all| self.arrivals.lock().merge(all.arrivals));
        all.map_err(|by_host| {
            hosts.everyone.iter().map(|&rank| (rank, by_host[hosts.host_of(rank)].1)).collect()
        })
    }

    /// From the local ranks of this host to the ranks of the team.
    pub(super) fn renumber(&self, mismatch: Mismatch) -> Mismatch {
        let ranks = self.config.hosts.local_ranks(self.rank);
        mismatch.into_iter().map(|(local, signature)| (ranks[local], signature)).collect()
    }

    /// Gives every rank of a host the summary that its leader passes.
    pub(super) async fn share(&self, slots: &mut Slots, all: Option<Summary>) -> Summary {
        all.inspect(|all| slots.send_slot(size_of::<Summary>()).write(all));
        _ = barrier(slots).await;
        let all: Summary = all.unwrap_or_else(|| slots.peer_slot(LEADER).read());
        self.arrivals.lock().merge(all.arrivals);
        all
    }
}
