//! Takes one step of a collective down the team's route, and explains it if the ranks disagree.

use std::pin::Pin;
use std::sync::Arc;

use super::blame;
use super::health::Health;
use super::roster::Roster;
use crate::base::error::Error;
use crate::call::Step;
use crate::call::origin::Origin;
use crate::call::signature::{self, Disagreement, Signature};
use crate::coll::device::{HostRoute, run_beside_devices};
use crate::coll::hier::{Cluster, Stop};
use crate::coll::internode::bruck;
use crate::coll::intranode::all_gather::all_gather;
use crate::coll::intranode::zero_copy::export::ExportedBuffer;
use crate::coll::intranode::{self, zero_copy};
use crate::memory::buffer::Scratch;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::Channel;
use crate::transport::ucx::team::UcxTeam;

/// What all steps of one call have in their signatures.
#[derive(Clone, Copy)]
pub(super) struct CallId {
    pub(super) sequence: u64,
    pub(super) origin: Origin,
}

impl CallId {
    fn sign(self, step: &Step<'_>, rank: usize) -> Signature {
        Signature::of(step, self.sequence, rank).posted_by(self.origin)
    }
}

pub(super) enum Route {
    OneHost(Slots),
    Cluster(Box<Cluster<Arc<UcxTeam>>>),
}

impl Route {
    /// Runs a checked step, or with none, the round in which this rank owns up to a refusal.
    pub(super) async fn run(
        &mut self,
        health: &Health,
        step: Option<&Step<'_>>,
        call: CallId,
    ) -> Result<(), Error> {
        let roster = &health.roster;
        let signature = match step {
            Some(step) => call.sign(step, roster.rank),
            None => Signature::refusal(call.sequence).posted_by(call.origin),
        };
        let ended = match self {
            Self::OneHost(slots) => {
                slots.sign(signature);
                let export = step.and_then(|step| ExportedBuffer::of(&step.collective, slots));
                let mut agreed = match step {
                    Some(_) if export.is_some() => Err(Disagreement::ZeroCopy),
                    Some(step) => intranode::run(slots, step).await,
                    None => intranode::barrier(slots).await,
                };
                if let (Err(Disagreement::ZeroCopy), Some(step)) = (&agreed, step) {
                    agreed =
                        Box::pin(zero_copy::run(slots, step, export, &health.zero_copy_traffic))
                            .await
                            .map_err(|error| error.at(roster.label(roster.rank)))?;
                }
                agreed.map_err(Stop::Disagreement)
            }
            // Boxed, so that a call on one host does not allocate room for this far larger future.
            Self::Cluster(cluster) => Box::pin(cluster.run(step, signature)).await,
        };
        match (ended, step) {
            (Ok(()), _) => Ok(()),
            (Err(Stop::Disagreement(Disagreement::Devices)), Some(step)) => {
                self.run_beside_devices(health, step, call).await
            }
            (Err(stop), _) => self.explain(roster, step, stop).await,
        }
    }

    /// The type is spelled out because this runs steps itself.
    fn run_beside_devices<'a>(
        &'a mut self,
        health: &'a Health,
        step: &'a Step<'_>,
        call: CallId,
    ) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send + 'a>> {
        Box::pin(
            async move { run_beside_devices(&mut self.during(health, call), health, step).await },
        )
    }

    pub(super) fn during<'a>(&'a mut self, health: &'a Health, call: CallId) -> During<'a> {
        During { route: self, health, call }
    }

    /// The error behind a stop. Having stopped for a device is none.
    async fn explain(
        &mut self,
        roster: &Roster,
        step: Option<&Step<'_>>,
        stop: Stop,
    ) -> Result<(), Error> {
        match stop {
            Stop::Libucc(error) => Err(error.at(roster.label(roster.rank))),
            Stop::Disagreement(Disagreement::Signatures(sides)) => {
                Err(blame::mismatch(roster, &sides))
            }
            Stop::Disagreement(Disagreement::Devices) => Ok(()),
            Stop::Disagreement(Disagreement::ZeroCopy) => unreachable!("`run` settles loans"),
            Stop::Disagreement(Disagreement::Counts) => {
                let step = step.expect("refusals have no counts");
                Err(blame::uneven_counts(
                    roster,
                    &Box::pin(self.share_counts(step, roster.size())).await,
                ))
            }
        }
    }

    /// Every rank's element counts, so that all can name the same pair.
    async fn share_counts(&mut self, step: &Step<'_>, size: usize) -> Vec<Vec<(usize, usize)>> {
        let encode = |bytes: usize| ((bytes / step.dtype.size()) as u64).to_le_bytes();
        let sizes = signature::pair_sizes(&step.collective);
        let mine =
            Scratch::new(sizes.flat_map(|(out, back)| [out, back]).flat_map(encode).collect());
        let row = mine.buffer().len();
        let all = Scratch::zeroed(row * size);
        let row_of = |rank: usize| all.buffer().part(rank * row, row);
        match self {
            // No signature is checked here, so this cannot fail.
            Self::OneHost(slots) => _ = all_gather(slots, mine.buffer(), row_of).await,
            Self::Cluster(cluster) => {
                let everyone = cluster.hierarchy.everyone(Channel::Signatures);
                bruck::all_gather(everyone, mine.buffer(), row_of).await;
            }
        }
        let word = |rank, index: usize| u64::from_le_bytes(row_of(rank).part(8 * index, 8).read());
        let pair =
            |rank, peer: usize| (word(rank, 2 * peer) as usize, word(rank, 2 * peer + 1) as usize);
        (0..size).map(|rank| (0..size).map(|peer| pair(rank, peer)).collect()).collect()
    }
}

/// A route during one call, for the steps that a call on devices is made of.
pub(super) struct During<'a> {
    route: &'a mut Route,
    health: &'a Health,
    call: CallId,
}

impl HostRoute for During<'_> {
    fn rank(&self) -> usize {
        self.health.roster.rank
    }

    fn size(&self) -> usize {
        self.health.roster.size()
    }

    fn is_shared_memory(&self) -> bool {
        matches!(self.route, Route::OneHost(_))
    }

    async fn announce(&mut self, step: &Step<'_>) -> Result<(), Error> {
        let signature = self.call.sign(step, self.rank());
        let announced = match &mut *self.route {
            Route::OneHost(slots) => {
                slots.sign(signature.on_device());
                intranode::barrier(slots).await.map_err(Stop::Disagreement)
            }
            Route::Cluster(cluster) => cluster.announce_device(signature).await,
        };
        match announced {
            Ok(()) => Ok(()),
            Err(stop) => self.route.explain(&self.health.roster, Some(step), stop).await,
        }
    }

    async fn run(&mut self, step: &Step<'_>) -> Result<(), Error> {
        self.route.run(self.health, Some(step), self.call).await
    }
}
