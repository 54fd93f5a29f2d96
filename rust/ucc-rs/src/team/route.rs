//! Takes one step of a collective down the team's route, and explains it if the ranks disagree.

use std::sync::Arc;

use super::blame;
use super::health::Health;
use crate::across::{self, Channel};
use crate::algorithm;
use crate::buffer::Scratch;
use crate::cluster::{Cluster, Stop};
use crate::lending::{self, Loan};
use crate::network::Links;
use crate::shm::Board;
use crate::signature::{self, Disagreement, Signature};
use crate::{Error, Step};

pub(super) enum Route {
    OneHost(Board),
    Cluster(Box<Cluster<Arc<Links>>>),
}

impl Route {
    /// Runs a checked step, or with none, the round in which this rank owns up to a refusal.
    pub(super) async fn run(
        &mut self,
        health: &Health,
        step: Option<&Step>,
        sequence: u64,
    ) -> Result<(), Error> {
        let roster = &health.roster;
        let signature = match step {
            Some(step) => Signature::of(step, sequence, roster.rank),
            None => Signature::refusal(sequence),
        };
        let ended = match self {
            Self::OneHost(board) => {
                board.sign(signature);
                let loan = step.and_then(|step| Loan::of(&step.collective, board));
                let mut agreed = match step {
                    Some(_) if loan.is_some() => Err(Disagreement::Lending),
                    Some(step) => algorithm::run(board, step).await,
                    None => algorithm::barrier(board).await,
                };
                if let (Err(Disagreement::Lending), Some(step)) = (&agreed, step) {
                    agreed = Box::pin(lending::run(board, step, loan, &health.loan_meter))
                        .await
                        .map_err(|error| error.at(roster.label(roster.rank)))?;
                }
                agreed.map_err(Stop::Disagreement)
            }
            // Boxed, so that a call on one host does not allocate room for this far larger future.
            Self::Cluster(cluster) => Box::pin(cluster.run(step, signature)).await,
        };
        match ended {
            Ok(()) => Ok(()),
            Err(Stop::Libucc(error)) => Err(error.at(roster.label(roster.rank))),
            Err(Stop::Disagreement(Disagreement::Signatures(sides))) => {
                Err(blame::mismatch(roster, &sides))
            }
            Err(Stop::Disagreement(Disagreement::Lending)) => unreachable!("settled above"),
            Err(Stop::Disagreement(Disagreement::Counts)) => {
                let step = step.expect("refusals have no counts");
                Err(blame::uneven_counts(
                    roster,
                    &Box::pin(self.share_counts(step, roster.size())).await,
                ))
            }
        }
    }

    /// Every rank's element counts, so that all can name the same pair.
    async fn share_counts(&mut self, step: &Step, size: usize) -> Vec<Vec<(usize, usize)>> {
        let encode = |bytes: usize| ((bytes / step.dtype.size()) as u64).to_le_bytes();
        let sizes = signature::pair_sizes(&step.collective);
        let mine =
            Scratch::new(sizes.flat_map(|(out, back)| [out, back]).flat_map(encode).collect());
        let row = mine.buffer().len();
        let all = Scratch::zeroed(row * size);
        let row_of = |rank: usize| all.buffer().part(rank * row, row);
        match self {
            // No signature is checked here, so this cannot fail.
            Self::OneHost(board) => _ = algorithm::share(board, mine.buffer(), row_of).await,
            Self::Cluster(cluster) => {
                let everyone = cluster.site.everyone(Channel::Signatures);
                across::all_gather_short(everyone, mine.buffer(), row_of).await;
            }
        }
        let word = |rank, index: usize| u64::from_le_bytes(row_of(rank).part(8 * index, 8).read());
        let pair =
            |rank, peer: usize| (word(rank, 2 * peer) as usize, word(rank, 2 * peer + 1) as usize);
        (0..size).map(|rank| (0..size).map(|peer| pair(rank, peer)).collect()).collect()
    }
}
