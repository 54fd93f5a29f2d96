//! An all-to-all among hosts with several ranks. Parts that stay on their host use shared memory.
//!
//! Long parts go straight to their ranks, as a detour would save the network no byte. Short ones
//! are gathered at each host's leader, cross as one block for each host, and are scattered again.
//! The leaders use Bruck's algorithm, within the agreement. Only its end tells whether every host's
//! parts were short, and if not, all go straight after all.

use std::ops::ControlFlow::Continue;

use futures_lite::future::try_zip;

use super::{Cluster, LEADER, only_if};
use crate::base::error::Result;
use crate::call::lower::Lowered;
use crate::call::signature::Signature;
use crate::coll::agree::{Mismatch, Summary, Verdict};
use crate::coll::internode::bruck;
use crate::coll::internode::exchanges::Exchanges;
use crate::coll::intranode::all_gather::all_gather;
use crate::coll::intranode::all_to_all::all_to_all;
use crate::coll::libucc::adapter::Libucc;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::Tagged;

impl<T: Tagged> Cluster<T> {
    /// Parts between hosts are gathered if none has more than `limit` bytes.
    pub(super) async fn all_to_all(
        &self,
        slots: &mut Slots,
        libucc: Option<&mut Libucc>,
        limit: usize,
        step: &Lowered<'_>,
        signature: Signature,
    ) -> Result<Verdict> {
        let local = self.config.hosts.local_ranks(self.rank);
        let [inputs, outputs] = [step.inputs, step.outputs].map(|parts| {
            let mut parts = Buffers::from_iter(parts.iter().copied());
            local.iter().for_each(|&rank| parts[rank] = Buffer::EMPTY);
            parts
        });
        let remote = step.with(&inputs, &outputs);
        let mine = Summary::of(&remote, signature);
        let all = match self.through_leaders(slots, limit, &remote, mine).await {
            Ok(all) if all.verdict() == Verdict::Run => all,
            Ok(all) => return Ok(all.verdict()),
            Err(mismatch) => return Ok(Verdict::Mismatch(mismatch)),
        };
        let straight = async {
            if all.longest as usize <= limit {
                return Ok(Verdict::Run);
            }
            self.run_internode(
                Exchanges::agreed(self.world(), all.longest),
                libucc,
                &remote,
                remote.shape(),
            )
            .await
        };
        let send_to = |to: usize| step.send_to(local[to]);
        let recv_from = |from: usize| step.recv_from(local[from]);
        let local = async { Ok(all_to_all(slots, send_to, recv_from).await.is_continue()) };
        Ok(try_zip(straight, local).await?.0)
    }

    /// The agreement, which also moves the parts if all are short. A host pads its parts to the
    /// length of its longest, so that no rank needs another's counts.
    async fn through_leaders(
        &self,
        slots: &mut Slots,
        limit: usize,
        step: &Lowered<'_>,
        mine: Summary,
    ) -> Result<Summary, Mismatch> {
        let (hosts, host) = (&*self.config.hosts, self.agree_on_host(slots, mine).await?);
        let (ranks_here, is_leader) = (slots.size(), slots.rank() == LEADER);
        // A rank with a device takes only the rounds of the agreement.
        let is_short = host.longest as usize <= limit && !host.signature.is_on_device();
        let stride = if is_short { host.longest as usize } else { 0 };
        // The parts from each rank of this host, to each rank of the team.
        let gathered =
            BounceBuffer::new(step.size * stride * if is_leader { ranks_here } else { 1 });
        let row =
            |from: usize| gathered.buffer().window(from * step.size * stride, step.size * stride);
        if stride > 0 {
            for (to, &input) in step.inputs.iter().enumerate() {
                row(0).part(to * stride, input.len()).copy_from(input);
            }
            let recv_from = |from| only_if(is_leader && from != LEADER, row(from));
            _ = all_gather(slots, only_if(!is_leader, row(0)), recv_from).await;
        }

        // The block between two hosts has the parts for each rank of the second, from each rank of
        // the first.
        let (mut all, mut received) = (None, Vec::new());
        if let Some(leaders) = self.leaders() {
            let packed = BounceBuffer::new(gathered.buffer().len());
            let receivers = (0..hosts.count()).flat_map(|host| hosts.ranks_of(host));
            let pairs = receivers.flat_map(|&to| (0..ranks_here).map(move |from| (from, to)));
            for (nth, (from, to)) in pairs.take_while(|_| stride > 0).enumerate() {
                let part = row(from).part(to * stride, stride);
                packed.buffer().part(nth * stride, stride).copy_from(part);
            }
            let len = |host| hosts.ranks_of(host).len() * ranks_here * stride;
            let blocks = packed.buffer().split((0..hosts.count()).map(len));
            let keep =
                |from, block: Buffer<'_>| received.push((from, BounceBuffer::copy_of(block)));
            let mut exchanges = Exchanges::new(leaders, host);
            let flow = bruck::all_to_all(&mut exchanges, limit, |to| blocks[to], keep).await;
            let team = all.insert(self.conclude(&mut exchanges).await?);
            let is_expected = team.verdict() == Verdict::Run && team.longest as usize <= limit;
            assert_eq!(flow == Continue(true), is_expected);
        }
        let all = self.share(slots, all).await;
        let stride = all.longest as usize;
        if all.verdict() != Verdict::Run || !(1..=limit).contains(&stride) {
            return Ok(all);
        }

        // The parts for each rank of this host, from each rank of the team.
        let arrived =
            BounceBuffer::new(step.size * stride * if is_leader { ranks_here } else { 1 });
        let row = |to: usize| arrived.buffer().window(to * step.size * stride, step.size * stride);
        for (host, block) in &received {
            let senders = hosts.ranks_of(*host);
            let len = block.buffer().len() / (ranks_here * senders.len());
            let pairs = (0..ranks_here).flat_map(|to| senders.iter().map(move |&from| (from, to)));
            for (nth, (from, to)) in pairs.enumerate() {
                row(to).part(from * stride, len).copy_from(block.buffer().part(nth * len, len));
            }
        }
        let send_to = |to| only_if(is_leader, row(to));
        _ = all_to_all(slots, send_to, |from| only_if(from == LEADER, row(0))).await;
        for (from, output) in step.outputs.iter().enumerate() {
            output.copy_from(row(0).part(from * stride, stride));
        }
        Ok(all)
    }
}
