//! Runs a hierarchical step in chunks. While one chunk crosses the network, each host fans the next
//! one in and the one before out.

use std::ops::ControlFlow::{Break, Continue};
use std::slice::from_ref as one;

use futures_lite::future::try_zip;

use super::Cluster;
use crate::base::error::Result;
use crate::call::lower::Lowered;
use crate::call::signature::Signature;
use crate::coll::agree::{RoundResult, Summary, Verdict};
use crate::coll::internode::subgroup::Subgroup;
use crate::coll::libucc::adapter::Libucc;
use crate::coll::select::Chunks;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::Tagged;

/// One rank's part in a hierarchical step. A chunk has its `scratch` to itself for all three phases.
pub(super) trait Schedule {
    fn step(&self) -> (&Lowered<'_>, Chunks);

    /// Brings a chunk to the ranks of this host that use the network.
    async fn fan_in(&self, slots: &mut Slots, chunk: usize, scratch: Buffer) -> RoundResult;

    /// What they pass to the same collective between hosts, in place: one buffer, or one per host.
    fn blocks<'a>(&'a self, chunk: usize, scratch: Buffer<'a>) -> Buffers<'a>;

    /// Brings the result to the ranks that want it. Every rank takes a round, even with nothing to
    /// get, because that is how it learns that the other hosts agree.
    async fn fan_out(&self, slots: &mut Slots, chunk: usize, scratch: Buffer) -> RoundResult;
}

impl<T: Tagged> Cluster<T> {
    /// `group` is the subgroup in which this rank uses the network, if it does. A `signature` has
    /// yet to be compared, which happens with the first chunk.
    pub(super) async fn pipeline(
        &self,
        slots: &mut Slots,
        group: Option<Subgroup<'_, T>>,
        mut libucc: Option<&mut Libucc>,
        schedule: &impl Schedule,
        signature: Option<Signature>,
    ) -> Result<Verdict> {
        signature.inspect(|&signature| slots.set_signature(signature));
        let (step, Chunks { count, scratch, .. }) = schedule.step();
        let memory = Vec::from_iter((0..count.min(3)).map(|_| BounceBuffer::new(scratch)));
        let scratch = |chunk: usize| memory[chunk % 3].buffer();
        for turn in 0..count + 2 {
            let local = async {
                if turn >= 2 {
                    schedule.fan_out(slots, turn - 2, scratch(turn - 2)).await?;
                }
                if turn < count {
                    schedule.fan_in(slots, turn, scratch(turn)).await?;
                }
                Continue(())
            };
            let remote = async {
                let Some(group) = group.filter(|_| (1..=count).contains(&turn)) else {
                    return Ok(None);
                };
                let blocks = schedule.blocks(turn - 1, scratch(turn - 1));
                let own = one(blocks.get(group.rank).unwrap_or(&blocks[0]));
                let side = |is_per_host| if is_per_host { &blocks[..] } else { own };
                let root = step.root.map(|root| self.config.hosts.host_of(root));
                let step = Lowered { rank: group.rank, size: group.size(), root, ..*step }
                    .with(side(step.kind.scatters()), side(step.kind.gathers()));
                if let (1, Some(signature)) = (turn, signature) {
                    let inline = libucc.is_none().then_some(&step);
                    match self.agree_between(group, Summary::new(signature, 0), inline).await {
                        Ok((_, false)) => {}
                        done_or_mismatch => return Ok(done_or_mismatch.err()),
                    }
                }
                self.run_internode(group, libucc.as_deref_mut(), &step, 0).await.map(|()| None)
            };
            match try_zip(remote, async { Ok(local.await) }).await? {
                (None, Continue(())) => {}
                (Some(mismatch), _) => return Ok(Verdict::Mismatch(mismatch)),
                (_, Break(Verdict::Mismatch(local))) => {
                    return Ok(Verdict::Mismatch(self.renumber(local)));
                }
                (_, Break(verdict)) => return Ok(verdict),
            }
        }
        Ok(Verdict::Run)
    }
}
