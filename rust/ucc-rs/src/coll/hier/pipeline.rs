//! Runs a hierarchical step in chunks. While one chunk crosses the network, each host fans the next
//! one in and the one before out.

use std::ops::ControlFlow::{Break, Continue};
use std::slice::from_ref as one;
use std::sync::Arc;

use futures_lite::future::try_zip;

use super::{Cluster, LEADER};
use crate::base::error::Result;
use crate::call::lower::{Lowered, Shape};
use crate::call::signature::Signature;
use crate::coll::agree::{RoundResult, Summary, Verdict};
use crate::coll::internode::exchanges::Exchanges;
use crate::coll::internode::local::{dry_buffer, is_dry_run};
use crate::coll::internode::subgroup::Subgroup;
use crate::coll::intranode::barrier;
use crate::coll::libucc::adapter::Libucc;
use crate::coll::select::Chunks;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::Tagged;

/// One rank's part in a hierarchical step. A chunk has its `scratch` to itself for all three phases.
pub(super) trait Schedule {
    fn step(&self) -> (&Lowered<'_>, Chunks);

    /// How many ranks of a host use the network.
    fn stripes(&self) -> usize {
        1
    }

    /// Brings a chunk to the ranks of this host that use the network.
    async fn fan_in(&self, slots: &mut Slots, chunk: usize, scratch: Buffer) -> RoundResult;

    /// What they pass to the same collective between hosts, in place: one buffer, or one per host.
    fn blocks<'a>(&'a self, chunk: usize, scratch: Buffer<'a>) -> Buffers<'a>;

    /// Brings the result to the ranks that want it. A rank that does not use the network takes a
    /// round even with nothing to get, because that is how it learns that the other hosts agree.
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
        let allocate = |_| Arc::new(BounceBuffer::new(if is_dry_run() { 0 } else { scratch }));
        let memory = Vec::from_iter((0..count.min(3)).map(allocate));
        if let Some(libucc) = &mut libucc {
            memory.iter().for_each(|memory| libucc.add_workspace(memory));
        }
        let scratch = |chunk: usize| dry_buffer(scratch).unwrap_or(memory[chunk % 3].buffer());
        for turn in 0..count + 2 {
            let unagreed = signature.filter(|_| turn == 1);
            let host = unagreed.map(|signature| self.for_host(slots, Summary::new(signature, 0)));
            let local = async {
                if is_dry_run() {
                    return barrier(slots).await;
                }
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
                    return Ok(Verdict::Run);
                };
                let blocks = schedule.blocks(turn - 1, scratch(turn - 1));
                let own = one(blocks.get(group.rank).unwrap_or(&blocks[0]));
                let side = |is_per_host| if is_per_host { &blocks[..] } else { own };
                let step = step
                    .between_hosts(&self.config.hosts)
                    .with(side(step.kind.scatters()), side(step.kind.gathers()));
                // In a gather or a scatter, a host's own block does not tell it the others' lengths.
                // And the model must count the bytes of all ranks that share the host's link.
                let lens = || blocks.iter().map(|block| block.len() * schedule.stripes());
                let (longest, total) = (lens().max().unwrap_or(0), lens().sum());
                let shape = Shape { longest, total, ..step.shape() };
                let exchanges = match host {
                    Some(host) => Exchanges::new(group, host),
                    None => Exchanges::agreed(group, 0),
                };
                self.run_internode(exchanges, libucc.as_deref_mut(), &step, shape).await
            };
            match try_zip(remote, async { Ok(local.await) }).await? {
                (Verdict::Run, Continue(())) => {}
                (verdict, Continue(())) => return Ok(verdict),
                (_, Break(Verdict::Mismatch(local))) => {
                    return Ok(Verdict::Mismatch(self.renumber(local)));
                }
                (_, Break(verdict)) => return Ok(verdict),
            }
            if host.is_some() && group.is_some() {
                slots.shm().team_arrivals(slots.rank()).write(&*self.arrivals.lock());
            }
        }
        if signature.is_some() && group.is_none() {
            self.arrivals.lock().merge(slots.shm().team_arrivals(LEADER).read());
        }
        Ok(Verdict::Run)
    }
}
