//! The agreement: the ranks of a step compare their signatures, and all reach one [`Verdict`].
//!
//! Signatures travel with the step's first data, so on one host agreeing takes no round of its own.

use std::ops::ControlFlow::{self, Break, Continue};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::call::arrivals::Arrivals;
use crate::call::lower::{Kind, Lowered};
use crate::call::signature::Signature;
use crate::transport::shm::rounds::{Round, Rounds};

/// The signatures that were compared, by rank. Some of them differ.
pub(crate) type Mismatch = Vec<(usize, Signature)>;

/// How a step goes on. An algorithm breaks off with any verdict but `Run`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The selected algorithm runs to its end.
    Run,
    /// Every rank that sends has exported its inputs, which the others use where they lie.
    ZeroCopy,
    /// Some ranks have exported their inputs, but not all. The selected algorithm starts again.
    Restart,
    /// Some rank's buffers are on a device.
    Device,
    /// The ranks made different calls.
    Mismatch(Mismatch),
    /// Some pair of ranks disagrees on a count.
    CountsDiffer,
}

/// Rounds on one host go on, or break off with the verdict of their agreement.
pub(super) type RoundResult<T = ()> = ControlFlow<Verdict, T>;

/// What one rank, or several whose signatures match, bring to the agreement.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Summary {
    /// On a device if any of the ranks is.
    pub(super) signature: Signature,
    pub(super) counts_checksum: u64,
    /// The bytes of an all-to-all's longest part that leaves a host, which decide its algorithm.
    pub(super) longest: u64,
    /// Only between hosts. On a host the flags carry them.
    pub(super) arrivals: Arrivals,
}

impl Summary {
    pub(crate) fn new(signature: Signature, longest: u64) -> Self {
        let counts_checksum = signature.counts_checksum();
        Self { signature, counts_checksum, longest, arrivals: Arrivals::default() }
    }

    /// What a rank brings to a step on host memory between hosts.
    pub(crate) fn of(step: &Lowered<'_>, signature: Signature) -> Self {
        let parts = if step.kind == Kind::AllToAll { step.inputs } else { &[] };
        Self::new(signature, parts.iter().map(|part| part.len() as u64).max().unwrap_or(0))
    }

    /// The summary of all `size` ranks, given that of each.
    #[inline(always)]
    pub(super) fn merge(size: usize, of: impl Fn(usize) -> Self) -> Result<Self, Mismatch> {
        let mut all = of(0);
        for next in (1..size).map(&of) {
            if !all.absorb(next) {
                return Err(Self::signatures(size, &of));
            }
        }
        Ok(all)
    }

    #[cold]
    fn signatures(size: usize, of: impl Fn(usize) -> Self) -> Mismatch {
        (0..size).map(|rank| (rank, of(rank).signature)).collect()
    }

    /// Adds the summary of other ranks, if their signature matches, and says whether it does.
    #[inline]
    pub(super) fn absorb(&mut self, others: Self) -> bool {
        if !self.signature.matches(others.signature) {
            return false;
        }
        if others.signature.is_on_device() {
            self.signature = self.signature.on_device();
        }
        self.counts_checksum = self.counts_checksum.wrapping_add(others.counts_checksum);
        self.longest = self.longest.max(others.longest);
        self.arrivals.merge(others.arrivals);
        true
    }

    /// The verdict, if this is the summary of the whole team.
    pub(super) fn verdict(self) -> Verdict {
        match self.counts_checksum {
            0 if self.signature.is_on_device() => Verdict::Device,
            0 => Verdict::Run,
            _ => Verdict::CountsDiffer,
        }
    }
}

/// Waits for every rank of a host to publish a round, and tells whether any of them has more.
/// If the round carries signatures, this is the agreement.
pub(super) async fn collect(rounds: &mut impl Rounds) -> RoundResult<bool> {
    let round = rounds.wait().await;
    judge(rounds, round)
}

/// The same for a round that every rank has published.
#[inline(always)]
pub(super) fn judge(rounds: &impl Rounds, round: Round) -> RoundResult<bool> {
    if !round.has_signatures {
        return Continue(round.has_more);
    }
    let all = Summary::merge(rounds.size(), |rank| Summary::new(rounds.signature(rank), 0));
    match all.map_or_else(Verdict::Mismatch, Summary::verdict) {
        Verdict::Run if !round.has_export => Continue(round.has_more),
        Verdict::Run if round.has_data => Break(Verdict::Restart),
        Verdict::Run => Break(Verdict::ZeroCopy),
        verdict => Break(verdict),
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::pin::Pin;

    use super::*;
    use crate::testing::{Case, host_views, run_shuffled};
    use crate::transport::shm::slots::Slots;
    use crate::transport::shm::team::{HostConfig, Layout};

    /// What a rank publishes in the first round of an all-to-all.
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum First {
        Nothing,
        Data,
        Export,
        OnDevice,
        OtherCounts,
        OtherCall,
    }

    fn verdicts(firsts: [First; 3]) -> Vec<Verdict> {
        let ranks =
            host_views(Layout::new(3, HostConfig::for_tests(false)), 3).into_iter().zip(firsts);
        let ranks = ranks.map(|(shm, first)| {
            let case = Case {
                operation: if first == First::OtherCall { "gather" } else { "all_to_all" },
                size: 3,
                root: 0,
                count: if first == First::OtherCounts { 9 } else { 8 },
                is_uneven: false,
                is_in_place: false,
                is_exact: true,
            };
            let (signature, mut slots) = (case.pose(shm.rank).signature(1), Slots::new(shm));
            slots.set_signature(if first == First::OnDevice {
                signature.on_device()
            } else {
                signature
            });
            slots.send_slot(if matches!(first, First::Data | First::Export) { 8 } else { 0 });
            if first == First::Export {
                slots.publish_export()
            } else {
                slots.publish(false)
            }
            Box::pin(async move { collect(&mut slots).await.break_value().unwrap_or(Verdict::Run) })
                as Pin<Box<dyn Future<Output = Verdict>>>
        });
        run_shuffled(ranks.collect(), 1)
    }

    #[test]
    fn all_ranks_reach_the_verdict_whichever_of_them_causes_it() {
        use First::*;
        for (mut firsts, expected) in [
            ([Data, Data, Nothing], Verdict::Run),
            ([Export, Export, Nothing], Verdict::ZeroCopy),
            ([Export, Data, Nothing], Verdict::Restart),
            ([OnDevice, Export, Data], Verdict::Device),
            ([OtherCounts, OnDevice, Export], Verdict::CountsDiffer),
        ] {
            for _ in 0..3 {
                firsts.rotate_left(1);
                assert!(verdicts(firsts).iter().all(|verdict| *verdict == expected), "{firsts:?}");
            }
        }
    }

    #[test]
    fn a_mismatch_overrules_the_routes_and_gives_every_ranks_signature() {
        for verdict in verdicts([First::OnDevice, First::Export, First::OtherCall]) {
            let Verdict::Mismatch(sides) = verdict else { panic!("{verdict:?}") };
            let is_gather = |&(rank, side): &(usize, Signature)| {
                (rank, side.describe(|root| root).starts_with("called gather"))
            };
            assert!(sides.iter().map(is_gather).eq([(0, false), (1, false), (2, true)]));
        }
    }
}
