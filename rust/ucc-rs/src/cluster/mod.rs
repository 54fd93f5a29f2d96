//! Collectives of a team that spans hosts, made of rounds inside each host and steps between them.

mod between;
mod hosts;
mod layered;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

pub(crate) use between::Libucc;
pub(crate) use hosts::Hosts;
use layered::{Layered, pass};

use crate::across::{self, Channel, Circle, Fold, Totals, Wire};
use crate::algorithm::{self, Rounds};
use crate::parcel::Parcel;
use crate::progress::try_join;
use crate::shm::Board;
use crate::signature::{Disagreement, Signature};
use crate::{Buffer, Buffers, Collective, DType, Error, ReduceOp, Step};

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
    ) -> Result<Totals, Stop> {
        across::agree(leaders, signature, totals).await.map_err(|sides| {
            let ranks = |(host, signature): (usize, Signature)| {
                self.hosts.ranks_of(host).iter().map(move |&rank| (rank, signature))
            };
            Stop::Disagreement(Disagreement::Signatures(
                sides.into_iter().flat_map(ranks).collect(),
            ))
        })
    }

    /// Compares the signatures and counts of all ranks. Gives the longest part that any rank has.
    async fn agree(
        &self,
        board: Option<&mut Board>,
        signature: Signature,
        longest: usize,
    ) -> Result<usize, Stop> {
        let mut totals = Totals { balance: signature.balance, longest: longest as u64 };
        if let Some(board) = board {
            let shared = Parcel::new(Totals::BYTES * board.size());
            let slot = |rank| shared.buffer().part(rank * Totals::BYTES, Totals::BYTES);
            let mine = slot(board.rank());
            totals.write(mine);
            board.sign(signature.unbalanced());
            algorithm::share(board, mine, slot).await.map_err(|d| self.on_host(d))?;
            if let Some(leaders) = self.leaders() {
                let host = (0..board.size())
                    .fold(Totals::default(), |sum, rank| sum.plus(Totals::read(slot(rank))));
                self.agree_across(leaders, signature, host).await?.write(mine);
            }
            pass(board, Some(0), mine, mine).await.map_err(|d| self.on_host(d))?;
            totals = Totals::read(mine);
        } else {
            totals = self.agree_across(self.everyone(Channel::Data), signature, totals).await?;
        }
        match totals.balance {
            0 => Ok(totals.longest as usize),
            _ => Err(Stop::Disagreement(Disagreement::Counts)),
        }
    }
}

impl<W: Wire> Cluster<W> {
    /// Runs a checked step, or with none, compares signatures only.
    ///
    /// Our algorithms send their data at once, beside the signatures: data that does not fit only
    /// ever meets a parcel, and the call cannot succeed until the signatures have matched.
    pub(crate) async fn run(
        &mut self,
        step: Option<&Step>,
        signature: Signature,
    ) -> Result<(), Stop> {
        let Self { site, board, is_deterministic, libucc, stage } = self;
        let Some(step) = step else {
            return site.agree(board.as_mut(), signature, 0).await.map(drop);
        };
        let (ranks, op) = (site.hosts.everyone.len(), step.collective.reduce_op());
        // A float16 sum may overflow on one host although the average of all hosts does not.
        let may_overflow =
            op == Some(ReduceOp::Avg) && matches!(step.dtype, DType::F16 | DType::Complex32);
        let in_rank_order = op.is_some() && *is_deterministic || may_overflow;
        let fold = op.map(|op| Fold::new(step.dtype, op, ranks, in_rank_order));
        let libucc = libucc.as_mut().filter(|_| !in_rank_order && Libucc::supports(step));
        match (&step.collective, board.as_mut(), libucc) {
            (Collective::Barrier, Some(board), None) => {
                site.agree(Some(board), signature, 0).await.map(drop)
            }
            (Collective::Barrier, Some(board), Some([libucc, _])) => {
                site.agree(Some(board), signature, 0).await?;
                let Some(leaders) = site.leaders() else { return Ok(()) };
                libucc.run(leaders, step, None, 0).await.map_err(Stop::Libucc)
            }
            (Collective::AllToAll { .. }, Some(board), libucc) => {
                all_to_all(site, board, libucc.map(|[_, all]| all), step, signature).await
            }
            (_, Some(board), libucc) if !in_rank_order => {
                let layered = Layered::new(step, &site.hosts, site.rank, *stage);
                pipeline(site, board, libucc.map(|[leaders, _]| leaders), &layered, fold, signature)
                    .await
            }
            (_, board, Some([libucc, _])) => {
                let longest = site.agree(board, signature, longest_input(step)).await?;
                libucc
                    .run(site.everyone(Channel::Data), step, fold, longest)
                    .await
                    .map_err(Stop::Libucc)
            }
            (_, board, None) => {
                let data = async {
                    across::run(site.everyone(Channel::Data), step, fold).await;
                    Ok(())
                };
                try_join(data, site.agree(board, signature, 0)).await.map(drop)
            }
        }
    }
}

fn longest_input(step: &Step) -> usize {
    step.collective.buffers().0.iter().map(|input| input.len()).max().unwrap_or(0)
}

/// Overlaps the three phases of a layered step.
async fn pipeline<W: Wire>(
    site: &Site<W>,
    board: &mut Board,
    mut libucc: Option<&mut Libucc>,
    layered: &Layered<'_>,
    fold: Option<Fold>,
    signature: Signature,
) -> Result<(), Stop> {
    // The ranks of a host read each other's parts by their own counts, so those must match first.
    let is_agreed = signature.is_uneven();
    if is_agreed {
        site.agree(Some(board), signature, 0).await?;
    } else {
        board.sign(signature);
    }
    let chunks = layered.chunks;
    let stages = Vec::from_iter((0..chunks.min(3)).map(|_| Parcel::new(layered.stage_len)));
    let stage = |chunk: usize| stages[chunk % 3].buffer();
    for turn in 0..chunks + 2 {
        let local = async {
            if turn < chunks {
                let kernel = fold.map(|fold| fold.kernel(false));
                layered.up(board, turn, stage(turn), kernel).await.map_err(|d| site.on_host(d))?;
            }
            if turn >= 2 {
                layered
                    .down(board, turn - 2, stage(turn - 2))
                    .await
                    .map_err(|d| site.on_host(d))?;
            }
            Ok(())
        };
        let remote = async {
            let Some(leaders) = site.leaders().filter(|_| (1..=chunks).contains(&turn)) else {
                return Ok(());
            };
            let step = layered.across(turn - 1, stage(turn - 1));
            let agreement = async {
                if turn == 1 && !is_agreed {
                    site.agree_across(leaders, signature, Totals::default()).await?;
                }
                Ok(())
            };
            if let Some(libucc) = libucc.as_mut() {
                agreement.await?;
                return libucc.run(leaders, &step, fold, 0).await.map_err(Stop::Libucc);
            }
            let data = async {
                across::run(leaders, &step, fold).await;
                Ok(())
            };
            try_join(data, agreement).await.map(drop)
        };
        try_join(remote, local).await?;
    }
    Ok(())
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
    if let Some(libucc) = libucc {
        let longest = site.agree(Some(board), signature, longest_input(&remote)).await?;
        let local =
            async { algorithm::all_to_all(board, source, sink).await.map_err(|d| site.on_host(d)) };
        let remote =
            async { libucc.run(everyone, &remote, None, longest).await.map_err(Stop::Libucc) };
        return try_join(remote, local).await.map(drop);
    }
    let local = async {
        site.agree(Some(board), signature, 0).await?;
        algorithm::all_to_all(board, source, sink).await.map_err(|d| site.on_host(d))
    };
    let remote = async {
        across::run(everyone, &remote, None).await;
        Ok(())
    };
    try_join(remote, local).await.map(drop)
}
