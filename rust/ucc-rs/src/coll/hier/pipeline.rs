//! Runs a hierarchical step in chunks. While one chunk crosses the network, the next goes up inside
//! its host and the one before goes down.

use super::{Hierarchy, Stop, between};
use crate::base::host_map::HostMap;
use crate::call::Step;
use crate::call::signature::Signature;
use crate::coll::internode::Fold;
use crate::coll::internode::agreement::Totals;
use crate::coll::internode::subgroup::Subgroup;
use crate::coll::libucc::adapter::Libucc;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::reduce::Kernel;
use crate::transport::shm::rounds::{Agreed, Rounds};
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::Tagged;

/// The bytes of a stage. Small chunks overlap better and stay in cache, but each must still give
/// every step of a ring a message worth its latency.
pub(super) fn stage_bytes(hosts: &HostMap) -> usize {
    (hosts.count() * (256 << 10)).min(16 << 20)
}

/// One rank's part in a hierarchical step. Each chunk has a stage to itself while it is under way.
pub(super) trait Schedule {
    fn chunks(&self) -> usize;

    fn stage_len(&self) -> usize;

    /// Brings a chunk to the stages of the ranks that send it. `kernel` is for reductions.
    async fn up(
        &self,
        slots: &mut impl Rounds,
        chunk: usize,
        stage: Buffer<'_>,
        kernel: Option<Kernel>,
    ) -> Agreed;

    /// What those ranks do with it between hosts.
    fn across<'b>(&'b self, chunk: usize, stage: Buffer<'b>) -> Step<'b>;

    /// Brings the result to the ranks that want it. Every rank takes a round, even with nothing to
    /// get, because that is how it learns that the other hosts agree.
    async fn down(&self, slots: &mut impl Rounds, chunk: usize, stage: Buffer<'_>) -> Agreed;
}

/// `senders` is the subgroup that this rank crosses the network in, if it does. A `signature` has yet
/// to be compared, which happens with the first chunk; the senders are then the leaders.
pub(super) async fn run<W: Tagged>(
    hierarchy: &Hierarchy<W>,
    slots: &mut Slots,
    senders: Option<Subgroup<'_, W>>,
    mut libucc: Option<&mut Libucc>,
    schedule: &impl Schedule,
    fold: Option<Fold>,
    signature: Option<Signature>,
) -> Result<(), Stop> {
    signature.inspect(|&signature| slots.sign(signature));
    let chunks = schedule.chunks();
    let stages =
        Vec::from_iter((0..chunks.min(3)).map(|_| BounceBuffer::new(schedule.stage_len())));
    let stage = |chunk: usize| stages[chunk % 3].buffer();
    for turn in 0..chunks + 2 {
        let local = async {
            if turn >= 2 {
                schedule
                    .down(slots, turn - 2, stage(turn - 2))
                    .await
                    .map_err(|d| hierarchy.on_host(d))?;
            }
            if turn < chunks {
                let kernel = fold.map(|fold| fold.kernel(false));
                schedule
                    .up(slots, turn, stage(turn), kernel)
                    .await
                    .map_err(|d| hierarchy.on_host(d))?;
            }
            Ok(())
        };
        let remote = async {
            let Some(senders) = senders.filter(|_| (1..=chunks).contains(&turn)) else {
                return Ok(());
            };
            let step = schedule.across(turn - 1, stage(turn - 1));
            if let (1, Some(signature)) = (turn, signature) {
                let short = libucc.is_none().then_some((&step, fold));
                if hierarchy
                    .agree_across(senders, signature, Totals::default(), short)
                    .await?
                    .is_done
                {
                    return Ok(());
                }
            }
            between(senders, libucc.as_deref_mut(), &step, fold, 0).await
        };
        futures_lite::future::try_zip(remote, local).await?;
    }
    Ok(())
}
