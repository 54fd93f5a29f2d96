//! The agreement of a team that spans hosts.
//!
//! One round to each host's leader, the agreement between the leaders, and one round back.

use std::ops::ControlFlow::Break;

use super::{Cluster, LEADER};
use crate::call::lower::Lowered;
use crate::coll::agree::{Mismatch, Summary, Verdict};
use crate::coll::internode::agreement;
use crate::coll::internode::subgroup::Subgroup;
use crate::coll::intranode::barrier;
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::Tagged;

impl<T: Tagged> Cluster<T> {
    /// Gives every rank the summary of all. Where every host has one rank, this may also complete
    /// the `inline` step, and then gives true.
    pub(crate) async fn agree(
        &self,
        slots: &mut Slots,
        mine: Summary,
        inline: Option<&Lowered<'_>>,
    ) -> Result<(Summary, bool), Mismatch> {
        if self.config.hosts.is_one_rank_each() {
            return self.agree_between(self.world(), mine, inline).await;
        }
        slots.set_signature(mine.signature);
        slots.send_slot(size_of::<u64>()).write(&mine.longest);
        // Any other verdict is about this host alone, and so is not yet the team's.
        if let Break(Verdict::Mismatch(mismatch)) = barrier(slots).await {
            return Err(self.renumber(mismatch));
        }
        let mut all = None;
        if let Some(leaders) = self.leaders() {
            let of = |rank| Summary::new(slots.signature(rank), slots.peer_slot(rank).read());
            let host = Summary::merge(slots.size(), of)?;
            let team = all.insert(self.agree_between(leaders, host, None).await?.0);
            slots.send_slot(size_of::<Summary>()).write(&*team);
        }
        _ = barrier(slots).await;
        Ok((all.unwrap_or_else(|| slots.peer_slot(LEADER).read()), false))
    }

    /// Each leader stands for all ranks of its host, which have matched it.
    pub(super) async fn agree_between(
        &self,
        leaders: Subgroup<'_, T>,
        host: Summary,
        inline: Option<&Lowered<'_>>,
    ) -> Result<(Summary, bool), Mismatch> {
        let hosts = &self.config.hosts;
        agreement::agree(leaders, host, inline).await.map_err(|by_host| {
            hosts.everyone.iter().map(|&rank| (rank, by_host[hosts.host_of(rank)].1)).collect()
        })
    }

    /// From the local ranks of this host to the ranks of the team.
    pub(super) fn renumber(&self, mismatch: Mismatch) -> Mismatch {
        let ranks = self.config.hosts.local_ranks(self.rank);
        mismatch.into_iter().map(|(local, signature)| (ranks[local], signature)).collect()
    }
}
