//! Collectives of a team that spans hosts, made of rounds inside each host and steps between them.

mod between;
mod hosts;
mod layered;
mod pipeline;
mod striped;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

pub(crate) use between::Libucc;
pub(crate) use hosts::Hosts;
use layered::{Layered, pass};
use pipeline::Phases;
use striped::Striped;

use crate::across::{self, Agreement, Channel, Circle, Fold, Totals, Wire};
use crate::algorithm::{self, Rounds};
use crate::device::is_long;
use crate::parcel::Parcel;
use crate::progress::try_join;
use crate::shm::Board;
use crate::signature::{Disagreement, Signature};
use crate::{Buffer, Buffers, Collective, DType, Error, ReduceOp, Step};

/// What a rank with device memory gives as its longest part, which every rank then hears.
const ON_DEVICE: usize = usize::MAX;

/// Why a step stopped. Ranks in here are the team's.
#[derive(Debug)]
pub(crate) enum Stop {
    Disagreement(Disagreement),
    Libucc(Error),
}

pub(crate) struct Cluster<W> {
    pub(crate) site: Site<W>,
    /// `None` if every host has one rank.
    pub(crate) board: Option<Board>,
    pub(crate) is_deterministic: bool,
    /// Among the leaders, and for all-to-all among all ranks.
    pub(crate) libucc: Option<[Libucc; 2]>,
    /// Overrides the size of a layered stage, so that tests reach many chunks with little data.
    pub(crate) stage: Option<usize>,
}

/// Where a rank is, and how it reaches the others.
pub(crate) struct Site<W> {
    pub(crate) wire: W,
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) rank: usize,
}

impl<W: Wire> Site<W> {
    pub(crate) fn everyone(&self, channel: Channel) -> Circle<'_, W> {
        Circle { wire: &self.wire, channel, members: &self.hosts.everyone, rank: self.rank }
    }

    /// The circle of leaders, if this rank is one.
    fn leaders(&self) -> Option<Circle<'_, W>> {
        let (members, rank) = (&self.hosts.leaders[..], self.hosts.host_of(self.rank));
        (members[rank] == self.rank).then_some(Circle {
            wire: &self.wire,
            channel: Channel::Data,
            members,
            rank,
        })
    }

    /// Renumbers a disagreement among the ranks of this host.
    fn on_host(&self, mut disagreement: Disagreement) -> Stop {
        if let Disagreement::Signatures(sides) = &mut disagreement {
            sides.iter_mut().for_each(|(rank, _)| *rank = self.hosts.neighbours(self.rank)[*rank]);
        }
        Stop::Disagreement(disagreement)
    }

    /// Compares signatures between leaders, each of which speaks for its whole host.
    async fn agree_across(
        &self,
        leaders: Circle<'_, W>,
        signature: Signature,
        totals: Totals,
        step: Option<(&Step, Option<Fold>)>,
    ) -> Result<Agreement, Stop> {
        across::agree(leaders, signature, totals, step).await.map_err(|by_host| {
            let side = |&rank: &usize| (rank, by_host[self.hosts.host_of(rank)]);
            Stop::Disagreement(Disagreement::Signatures(
                self.hosts.everyone.iter().map(side).collect(),
            ))
        })
    }

    /// Compares the signatures and counts of all ranks. Where every host has one rank, a short `step` is carried out on the way.
    async fn agree(
        &self,
        board: Option<&mut Board>,
        signature: Signature,
        longest: usize,
        step: Option<(&Step, Option<Fold>)>,
    ) -> Result<Agreement, Stop> {
        let totals = Totals { balance: signature.balance(), longest: longest as u64 };
        let agreement = if let Some(board) = board {
            let shared = Parcel::new(Totals::BYTES * board.size());
            let slot = |rank| shared.buffer().part(rank * Totals::BYTES, Totals::BYTES);
            let mine = slot(board.rank());
            totals.write(mine);
            board.sign(signature.unbalanced());
            algorithm::share(board, mine, slot).await.map_err(|d| self.on_host(d))?;
            if let Some(leaders) = self.leaders() {
                let host = (0..board.size())
                    .map(|rank| Totals::read(slot(rank)))
                    .fold(Totals::default(), Totals::plus);
                self.agree_across(leaders, signature, host, None).await?.totals.write(mine);
            }
            pass(board, Some(0), mine, mine).await.map_err(|d| self.on_host(d))?;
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

impl<W: Wire> Cluster<W> {
    /// Takes the first round of a long or uneven step, and stops every rank for this one's device.
    pub(crate) async fn announce_device(&mut self, signature: Signature) -> Result<(), Stop> {
        self.site.agree(self.board.as_mut(), signature, ON_DEVICE, None).await.map(drop)
    }

    /// Runs a checked step, or with none, compares signatures only.
    pub(crate) async fn run(
        &mut self,
        step: Option<&Step>,
        signature: Signature,
    ) -> Result<(), Stop> {
        let Self { site, board, is_deterministic, libucc, stage } = self;
        let Some(step) = step else {
            return site.agree(board.as_mut(), signature, 0, None).await.map(drop);
        };
        let (ranks, op) = (site.hosts.everyone.len(), step.collective.reduce_op());
        // A float16 sum may overflow on one host although the average of all hosts does not.
        let may_overflow =
            op == Some(ReduceOp::Avg) && matches!(step.dtype, DType::F16 | DType::Complex32);
        let in_rank_order = op.is_some() && *is_deterministic || may_overflow;
        let fold = op.map(|op| Fold::new(step.dtype, op, ranks, in_rank_order));
        let libucc = libucc.as_mut().filter(|_| !in_rank_order && Libucc::supports(step));
        let (leaders, everyone) = libucc.map(|[leaders, everyone]| (leaders, everyone)).unzip();
        match (&step.collective, board.as_mut()) {
            (Collective::Barrier, board) => {
                site.agree(board, signature, 0, None).await?;
                match (site.leaders(), leaders) {
                    (Some(circle), Some(libucc)) => {
                        between(circle, Some(libucc), step, None, 0).await
                    }
                    _ => Ok(()),
                }
            }
            (Collective::AllToAll { .. }, Some(board)) => {
                all_to_all(site, board, everyone, step, signature).await
            }
            (_, Some(board)) if !in_rank_order => {
                let stage = stage.unwrap_or_else(|| pipeline::stage_bytes(&site.hosts));
                // libucc has a team of the leaders only.
                if let Some(striped) =
                    Striped::new(step, &site.hosts, site.rank, stage).filter(|_| leaders.is_none())
                {
                    site.agree(Some(board), signature, 0, None).await?;
                    let senders = Circle {
                        members: &striped.counterparts,
                        rank: site.hosts.host_of(site.rank),
                        ..site.everyone(Channel::Data)
                    };
                    return pipeline::run(site, board, Some(senders), None, &striped, fold, None)
                        .await;
                }
                let layered = Layered::new(step, &site.hosts, site.rank, stage);
                let libucc = leaders.filter(|_| !layered.has_uneven_rooted_parts());
                // The ranks of a host read each other's parts by their own counts, so those must match first.
                // A long call must first hear whether some rank has a device.
                let agrees_first = signature.is_uneven() || is_long(step, ranks);
                if agrees_first {
                    site.agree(Some(board), signature, 0, None).await?;
                }
                let unchecked = Some(signature).filter(|_| !agrees_first);
                pipeline::run(site, board, site.leaders(), libucc, &layered, fold, unchecked).await
            }
            (_, board) => {
                let short = leaders.is_none().then_some((step, fold));
                match site.agree(board, signature, longest_input(step), short).await? {
                    Agreement { is_done: true, .. } => Ok(()),
                    Agreement { totals, .. } => {
                        between(
                            site.everyone(Channel::Data),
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
async fn between<W: Wire>(
    circle: Circle<'_, W>,
    libucc: Option<&mut Libucc>,
    step: &Step,
    fold: Option<Fold>,
    longest: usize,
) -> Result<(), Stop> {
    match libucc {
        Some(libucc) => {
            Box::pin(libucc.run(circle, step, fold, longest)).await.map_err(Stop::Libucc)?
        }
        None => Box::pin(across::run(circle, step, fold)).await,
    }
    Ok(())
}

fn longest_input(step: &Step) -> usize {
    step.collective.buffers().0.iter().map(|input| input.len()).max().unwrap_or(0)
}

/// Parts for this host go through its board, and each other part straight to its rank: no two
/// ranks get the same bytes, so a detour through the leaders would save the network nothing.
async fn all_to_all<W: Wire>(
    site: &Site<W>,
    board: &mut Board,
    libucc: Option<&mut Libucc>,
    step: &Step,
    signature: Signature,
) -> Result<(), Stop> {
    let (inputs, outputs) = step.collective.buffers();
    let neighbours = site.hosts.neighbours(site.rank);
    let elsewhere = |parts: &[Buffer]| {
        let mut parts = Buffers::from_slice(parts);
        neighbours.iter().for_each(|&rank| parts[rank] = Buffer::EMPTY);
        parts
    };
    let collective =
        Collective::AllToAll { inputs: elsewhere(inputs), outputs: elsewhere(outputs) };
    let (remote, everyone) = (Step { collective, ..*step }, site.everyone(Channel::Data));
    let (source, sink) =
        (|to: usize| inputs[neighbours[to]], |from: usize| outputs[neighbours[from]]);
    let longest =
        site.agree(Some(board), signature, longest_input(&remote), None).await?.totals.longest;
    let local =
        async { algorithm::all_to_all(board, source, sink).await.map_err(|d| site.on_host(d)) };
    try_join(between(everyone, libucc, &remote, None, longest as usize), local).await.map(drop)
}
