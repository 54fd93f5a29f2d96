//! Collectives of a team that spans hosts, made of rounds inside each host and steps between them.

mod leader;
mod pipeline;
mod striped;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

use self::leader::{LeaderBased, pass};
use self::striped::Striped;
use crate::base::dtype::DType;
use crate::base::error::Error;
use crate::base::host_map::HostMap;
use crate::call::signature::{Disagreement, Signature};
use crate::call::{Collective, Step};
use crate::coll::device::is_long;
use crate::coll::internode::agreement::{self, Agreement, Totals};
use crate::coll::internode::subgroup::Subgroup;
use crate::coll::internode::{self, Fold};
use crate::coll::intranode::all_gather::all_gather;
use crate::coll::intranode::all_to_all::all_to_all;
use crate::coll::libucc::adapter::Libucc;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, Buffers};
use crate::reduce::op::ReduceOp;
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::{Channel, Tagged};

/// What a rank with device memory gives as its longest part, which every rank then hears.
const ON_DEVICE: usize = usize::MAX;

/// Why a step stopped. Ranks in here are the team's.
#[derive(Debug)]
pub(crate) enum Stop {
    Disagreement(Disagreement),
    Libucc(Error),
}

pub(crate) struct Cluster<W> {
    pub(crate) hierarchy: Hierarchy<W>,
    /// `None` if every host has one rank.
    pub(crate) slots: Option<Slots>,
    pub(crate) is_deterministic: bool,
    /// Among the leaders, and for all-to-all among all ranks.
    pub(crate) libucc: Option<[Libucc; 2]>,
    /// Overrides the size of a layered stage, so that tests reach many chunks with little data.
    pub(crate) stage: Option<usize>,
}

/// Where a rank is, and how it reaches the others.
pub(crate) struct Hierarchy<W> {
    pub(crate) transport: W,
    pub(crate) hosts: Arc<HostMap>,
    pub(crate) rank: usize,
}

impl<W: Tagged> Hierarchy<W> {
    pub(crate) fn everyone(&self, channel: Channel) -> Subgroup<'_, W> {
        Subgroup {
            transport: &self.transport,
            channel,
            members: &self.hosts.everyone,
            rank: self.rank,
        }
    }

    /// The subgroup of leaders, if this rank is one.
    fn leaders(&self) -> Option<Subgroup<'_, W>> {
        let (members, rank) = (&self.hosts.leaders[..], self.hosts.host_of(self.rank));
        (members[rank] == self.rank).then_some(Subgroup {
            transport: &self.transport,
            channel: Channel::Data,
            members,
            rank,
        })
    }

    /// Renumbers a disagreement among the ranks of this host.
    fn on_host(&self, mut disagreement: Disagreement) -> Stop {
        if let Disagreement::Signatures(sides) = &mut disagreement {
            sides.iter_mut().for_each(|(rank, _)| *rank = self.hosts.local_ranks(self.rank)[*rank]);
        }
        Stop::Disagreement(disagreement)
    }

    /// Compares signatures between leaders, each of which speaks for its whole host.
    async fn agree_across(
        &self,
        leaders: Subgroup<'_, W>,
        signature: Signature,
        totals: Totals,
        step: Option<(&Step<'_>, Option<Fold>)>,
    ) -> Result<Agreement, Stop> {
        agreement::agree(leaders, signature, totals, step).await.map_err(|by_host| {
            let side = |&rank: &usize| (rank, by_host[self.hosts.host_of(rank)]);
            Stop::Disagreement(Disagreement::Signatures(
                self.hosts.everyone.iter().map(side).collect(),
            ))
        })
    }

    /// Compares the signatures and counts of all ranks. Where every host has one rank, a short `step` is carried out on the way.
    async fn agree(
        &self,
        slots: Option<&mut Slots>,
        signature: Signature,
        longest: usize,
        step: Option<(&Step<'_>, Option<Fold>)>,
    ) -> Result<Agreement, Stop> {
        let totals = Totals { balance: signature.balance(), longest: longest as u64 };
        let agreement = if let Some(slots) = slots {
            let shared = BounceBuffer::new(Totals::BYTES * slots.size());
            let slot = |rank| shared.buffer().part(rank * Totals::BYTES, Totals::BYTES);
            let mine = slot(slots.rank());
            totals.write(mine);
            slots.sign(signature.unbalanced());
            all_gather(slots, mine, slot).await.map_err(|d| self.on_host(d))?;
            if let Some(leaders) = self.leaders() {
                let host = (0..slots.size())
                    .map(|rank| Totals::read(slot(rank)))
                    .fold(Totals::default(), Totals::plus);
                self.agree_across(leaders, signature, host, None).await?.totals.write(mine);
            }
            pass(slots, Some(0), mine, mine).await.map_err(|d| self.on_host(d))?;
            Agreement { totals: Totals::read(mine), is_done: false }
        } else {
            self.agree_across(self.everyone(Channel::Data), signature, totals, step).await?
        };
        match agreement.totals.balance {
            0 if agreement.totals.longest == ON_DEVICE as u64 => {
                Err(Stop::Disagreement(Disagreement::Devices))
            }
            0 => Ok(agreement),
            _ => Err(Stop::Disagreement(Disagreement::Counts)),
        }
    }
}

impl<W: Tagged> Cluster<W> {
    /// Takes the first round of a long or uneven step, and stops every rank for this one's device.
    pub(crate) async fn announce_device(&mut self, signature: Signature) -> Result<(), Stop> {
        self.hierarchy.agree(self.slots.as_mut(), signature, ON_DEVICE, None).await.map(drop)
    }

    /// Runs a checked step, or with none, compares signatures only.
    pub(crate) async fn run(
        &mut self,
        step: Option<&Step<'_>>,
        signature: Signature,
    ) -> Result<(), Stop> {
        let Self { hierarchy, slots, is_deterministic, libucc, stage } = self;
        let Some(step) = step else {
            return hierarchy.agree(slots.as_mut(), signature, 0, None).await.map(drop);
        };
        let (ranks, op) = (hierarchy.hosts.everyone.len(), step.collective.reduce_op());
        // A float16 sum may overflow on one host although the average of all hosts does not.
        let may_overflow =
            op == Some(ReduceOp::Avg) && matches!(step.dtype, DType::F16 | DType::Complex32);
        let in_rank_order = op.is_some() && *is_deterministic || may_overflow;
        let fold = op.map(|op| Fold::new(step.dtype, op, ranks, in_rank_order));
        let libucc = libucc.as_mut().filter(|_| !in_rank_order && Libucc::supports(step));
        let (leaders, everyone) = libucc.map(|[leaders, everyone]| (leaders, everyone)).unzip();
        match (&step.collective, slots.as_mut()) {
            (Collective::Barrier, slots) => {
                hierarchy.agree(slots, signature, 0, None).await?;
                match (hierarchy.leaders(), leaders) {
                    (Some(subgroup), Some(libucc)) => {
                        between(subgroup, Some(libucc), step, None, 0).await
                    }
                    _ => Ok(()),
                }
            }
            (Collective::AllToAll { .. }, Some(slots)) => {
                split_all_to_all(hierarchy, slots, everyone, step, signature).await
            }
            (_, Some(slots)) if !in_rank_order => {
                let stage = stage.unwrap_or_else(|| pipeline::stage_bytes(&hierarchy.hosts));
                // libucc has a team of the leaders only.
                if let Some(striped) = Striped::new(step, &hierarchy.hosts, hierarchy.rank, stage)
                    .filter(|_| leaders.is_none())
                {
                    hierarchy.agree(Some(slots), signature, 0, None).await?;
                    let senders = Subgroup {
                        members: &striped.counterparts,
                        rank: hierarchy.hosts.host_of(hierarchy.rank),
                        ..hierarchy.everyone(Channel::Data)
                    };
                    return pipeline::run(
                        hierarchy,
                        slots,
                        Some(senders),
                        None,
                        &striped,
                        fold,
                        None,
                    )
                    .await;
                }
                let leader_based = LeaderBased::new(step, &hierarchy.hosts, hierarchy.rank, stage);
                let libucc = leaders.filter(|_| !leader_based.has_uneven_rooted_parts());
                // The ranks of a host read each other's parts by their own counts, so those must match first.
                // A long call must first hear whether some rank has a device.
                let agrees_first = signature.is_uneven() || is_long(step, ranks);
                if agrees_first {
                    hierarchy.agree(Some(slots), signature, 0, None).await?;
                }
                let unchecked = Some(signature).filter(|_| !agrees_first);
                pipeline::run(
                    hierarchy,
                    slots,
                    hierarchy.leaders(),
                    libucc,
                    &leader_based,
                    fold,
                    unchecked,
                )
                .await
            }
            (_, slots) => {
                let short = leaders.is_none().then_some((step, fold));
                match hierarchy.agree(slots, signature, longest_input(step), short).await? {
                    Agreement { is_done: true, .. } => Ok(()),
                    Agreement { totals, .. } => {
                        between(
                            hierarchy.everyone(Channel::Data),
                            leaders,
                            step,
                            fold,
                            totals.longest as usize,
                        )
                        .await
                    }
                }
            }
        }
    }
}

/// Runs a step whose signatures have matched, by libucc if it is given.
async fn between<W: Tagged>(
    subgroup: Subgroup<'_, W>,
    libucc: Option<&mut Libucc>,
    step: &Step<'_>,
    fold: Option<Fold>,
    longest: usize,
) -> Result<(), Stop> {
    match libucc {
        Some(libucc) => {
            Box::pin(libucc.run(subgroup, step, fold, longest)).await.map_err(Stop::Libucc)?
        }
        None => Box::pin(internode::run(subgroup, step, fold)).await,
    }
    Ok(())
}

fn longest_input(step: &Step<'_>) -> usize {
    step.collective.buffers().0.iter().map(|input| input.len()).max().unwrap_or(0)
}

/// Parts for this host go through shared memory, and each other part straight to its rank: no two
/// ranks get the same bytes, so a detour through the leaders would save the network nothing.
async fn split_all_to_all<W: Tagged>(
    hierarchy: &Hierarchy<W>,
    slots: &mut Slots,
    libucc: Option<&mut Libucc>,
    step: &Step<'_>,
    signature: Signature,
) -> Result<(), Stop> {
    let (inputs, outputs) = step.collective.buffers();
    let neighbours = hierarchy.hosts.local_ranks(hierarchy.rank);
    let elsewhere = |parts: &[_]| {
        let mut parts = Buffers::from_iter(parts.iter().copied());
        neighbours.iter().for_each(|&rank| parts[rank] = Buffer::EMPTY);
        parts
    };
    let collective =
        Collective::AllToAll { inputs: elsewhere(inputs), outputs: elsewhere(outputs) };
    let (remote, everyone) = (Step { collective, ..*step }, hierarchy.everyone(Channel::Data));
    let (source, sink) =
        (|to: usize| inputs[neighbours[to]], |from: usize| outputs[neighbours[from]]);
    let longest =
        hierarchy.agree(Some(slots), signature, longest_input(&remote), None).await?.totals.longest;
    let local = async { all_to_all(slots, source, sink).await.map_err(|d| hierarchy.on_host(d)) };
    futures_lite::future::try_zip(between(everyone, libucc, &remote, None, longest as usize), local)
        .await
        .map(drop)
}
