//! Runs a step on host memory: selects its algorithm, and acts on the agreement's verdict.

use std::ops::ControlFlow::Break;
use std::sync::Arc;

use super::agree::{Summary, Verdict, collect};
use super::hier::Cluster;
use super::intranode;
use super::intranode::all_gather::all_gather;
use super::intranode::zero_copy::export::Export;
use super::intranode::{head_start, zero_copy};
use super::libucc::OutOfBand;
use super::libucc::adapter::Libucc;
use super::select::{Cpu, Intranode, Selection, select};
use crate::base::counter::TrafficCounter;
use crate::base::error::Result;
use crate::call::lower::Lowered;
use crate::call::signature::{CallId, Signature};
use crate::fault::blame;
use crate::fault::roster::Roster;
use crate::memory::buffer::Scratch;
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::team::UcxTeam;

/// What a team keeps for its collectives on host memory.
pub(crate) struct CpuCollectives {
    pub(crate) slots: Slots,
    /// `None` if the team uses shared memory alone.
    pub(crate) cluster: Option<Box<Cluster<Arc<UcxTeam>>>>,
    pub(crate) libucc: Option<Box<Libucc>>,
}

impl CpuCollectives {
    /// Publishes the first round of a checked step on one host, if that may be its only one. Gives
    /// the algorithm for [`Self::finish_at_once`].
    #[inline(always)]
    pub(crate) fn head_start(&mut self, step: &Lowered<'_>, id: CallId) -> Option<Intranode> {
        let Cpu::OneHost { algorithm, export_from } =
            select(step.shape(), self.slots.host(), None).cpu
        else {
            return None;
        };
        self.slots.set_signature(Signature::of(step, id));
        let is_published = Export::of(step, export_from).is_none()
            && head_start::publish(&mut self.slots, algorithm, step);
        is_published.then_some(algorithm)
    }

    /// Whether that step has ended within `spins`. If not, it is still to be run.
    #[inline(always)]
    pub(crate) fn finish_at_once(
        &mut self,
        algorithm: Intranode,
        step: &Lowered<'_>,
        spins: u32,
    ) -> bool {
        head_start::finish(&mut self.slots, algorithm, step, spins)
    }
}

/// A team's collectives on host memory, during one call.
pub(crate) struct CpuCall<'a> {
    pub(crate) team: &'a mut CpuCollectives,
    pub(crate) roster: &'a Roster,
    pub(crate) zero_copy_traffic: &'a TrafficCounter,
    pub(crate) id: CallId,
}

impl CpuCall<'_> {
    #[inline(always)]
    pub(super) fn select(&self, step: &Lowered) -> Selection {
        let cluster = self.team.cluster.as_ref().map(|cluster| &cluster.config);
        select(step.shape(), self.team.slots.host(), cluster)
    }

    /// Runs a checked step, unless the verdict is `Device`: then it is still to be run.
    pub(crate) async fn run(&mut self, step: &Lowered<'_>) -> Result<Verdict> {
        let own = |error| self.roster.own_error(error);
        let verdict = match self.select(step).cpu {
            Cpu::OneHost { algorithm, export_from } => {
                let slots = &mut self.team.slots;
                slots.set_signature(Signature::of(step, self.id));
                let mut export = Export::of(step, export_from).filter(|_| !slots.has_head_start());
                let agreed = match &mut export {
                    None => intranode::run(slots, algorithm, step).await,
                    Some(export) => {
                        export.publish(slots).await.map_err(own)?;
                        collect(slots).await.map_continue(drop)
                    }
                };
                let Break(verdict) = agreed else { return Ok(Verdict::Run) };
                Box::pin(self.follow_verdict(step, algorithm, export, verdict)).await
            }
            Cpu::Cluster { algorithm, uses_libucc } => {
                let CpuCollectives { slots, cluster, libucc } = self.team;
                let cluster = cluster.as_ref().expect("it was selected for a cluster");
                let libucc = libucc.as_deref_mut().filter(|_| uses_libucc);
                let signature = Signature::of(step, self.id);
                // Boxed, so that a call on one host does not allocate room for this far larger future.
                Box::pin(cluster.run(slots, libucc, algorithm, step, signature)).await
            }
        };
        self.reject_mismatch(step, verdict.map_err(own)?).await
    }

    /// Completes a step on one host whose agreement has broken its algorithm off.
    async fn follow_verdict(
        &mut self,
        step: &Lowered<'_>,
        algorithm: Intranode,
        mut export: Option<Export>,
        verdict: Verdict,
    ) -> Result<Verdict> {
        let slots = &mut self.team.slots;
        if verdict == Verdict::ZeroCopy {
            zero_copy::run(slots, step).await?;
        }
        // Every rank has the same verdict, so with any other no peer has touched the memory.
        export.as_mut().map_or(Ok(()), Export::release)?;
        match verdict {
            Verdict::ZeroCopy => self.zero_copy_traffic.count(step.bytes()),
            Verdict::Restart => _ = intranode::run(slots, algorithm, step).await,
            _ => {}
        }
        Ok(verdict)
    }

    /// Takes part in the agreement on a step without any data, and gives it the verdict `Device`.
    pub(super) async fn announce_device(&mut self, step: &Lowered<'_>) -> Result<()> {
        let (slots, signature) = (&mut self.team.slots, Signature::of(step, self.id).on_device());
        let verdict = if let Some(cluster) = &self.team.cluster {
            let agreed = cluster.agree(slots, Summary::new(signature, 0)).await;
            agreed.map_or_else(Verdict::Mismatch, Summary::verdict)
        } else {
            slots.set_signature(signature);
            intranode::barrier(slots).await.break_value().unwrap_or(Verdict::Run)
        };
        self.reject_mismatch(step, verdict).await.map(drop)
    }

    async fn reject_mismatch(&mut self, step: &Lowered<'_>, verdict: Verdict) -> Result<Verdict> {
        match verdict {
            Verdict::Mismatch(signatures) => Err(blame::mismatch(self.roster, &signatures)),
            Verdict::CountsDiffer => {
                Err(blame::uneven_counts(self.roster, &Box::pin(self.gather_counts(step)).await))
            }
            verdict => Ok(verdict),
        }
    }

    /// The elements that each rank sends to each and expects from it, so that all name the same pair.
    async fn gather_counts(&mut self, step: &Lowered<'_>) -> Vec<Vec<(usize, usize)>> {
        let (ranks, pair_len) = (0..step.size, size_of::<[usize; 2]>());
        let counts =
            |peer| [step.send_to(peer), step.recv_from(peer)].map(|b| b.len() / step.dtype.size());
        let all = Scratch::zeroed(pair_len * step.size * step.size);
        let row =
            |rank: usize| all.buffer().part(rank * pair_len * step.size, pair_len * step.size);
        row(step.rank).write(&Vec::from_iter(ranks.clone().map(counts))[..]);
        if let Some(cluster) = &self.team.cluster {
            cluster.world().all_gather(row(step.rank), all.buffer()).await;
        } else {
            _ = all_gather(&mut self.team.slots, row(step.rank), row).await;
        }
        let pair =
            |rank, peer| row(rank).part(peer * pair_len, pair_len).read::<[usize; 2]>().into();
        ranks.map(|rank| (0..step.size).map(|peer| pair(rank, peer)).collect()).collect()
    }
}
