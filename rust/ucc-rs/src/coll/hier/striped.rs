//! A long all-reduce, all-gather or reduce-scatter on hosts with equal numbers of ranks, in which
//! every rank uses the network.
//!
//! Each rank runs the collective on its stripe with the same local rank of the other hosts. A
//! stripe is a slice of an all-reduce, and otherwise the parts of those ranks. As many bytes cross
//! as through a leader, but the work, which over TCP is mostly the CPU's, is spread over all cores
//! and all network cards.

use std::ops::ControlFlow::Continue;

use super::pipeline::Schedule;
use crate::base::host_map::HostMap;
use crate::call::lower::{Kind, Lowered};
use crate::coll::agree::RoundResult;
use crate::coll::intranode::all_gather::all_gather;
use crate::coll::intranode::all_to_all::reduce_scatter;
use crate::coll::select::Chunks;
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::shm::slots::Slots;

pub(super) struct Striped<'a> {
    pub(super) step: &'a Lowered<'a>,
    pub(super) hosts: &'a HostMap,
    pub(super) chunks: Chunks,
}

impl Striped<'_> {
    /// What a chunk has of one side of the step, in the stripe of local rank `index` and for `host`.
    fn piece<'a>(
        &self,
        side: &[Buffer<'a>],
        chunk: usize,
        host: usize,
        index: usize,
    ) -> Buffer<'a> {
        let (ranks, bytes) = (self.hosts.ranks_of(host), self.chunks.bytes);
        match self.step.kind {
            Kind::AllReduce => side[0].window((chunk * ranks.len() + index) * bytes, bytes),
            _ => side[ranks[index]].window(chunk * bytes, bytes),
        }
    }

    fn window<'a>(&self, buffer: Buffer<'a>, chunk: usize) -> Buffer<'a> {
        buffer.window(chunk * self.chunks.bytes, self.chunks.bytes)
    }

    fn own_host(&self) -> usize {
        self.hosts.host_of(self.step.rank)
    }
}

impl Schedule for Striped<'_> {
    fn step(&self) -> (&Lowered<'_>, Chunks) {
        (self.step, self.chunks)
    }

    fn stripes(&self) -> usize {
        self.hosts.most_ranks
    }

    async fn fan_in(&self, slots: &mut Slots, chunk: usize, scratch: Buffer<'_>) -> RoundResult {
        let step = self.step;
        if step.kind == Kind::AllGather {
            let recv_from = |from| self.piece(step.outputs, chunk, self.own_host(), from);
            return all_gather(slots, self.window(step.input(), chunk), recv_from).await;
        }
        let (sums, kernel) = (self.blocks(chunk, scratch), step.on_host(self.hosts).kernel());
        for host in 0..sums.len() {
            let send_to = |to| self.piece(step.inputs, chunk, host, to);
            reduce_scatter(slots, send_to, sums[host], kernel).await?;
        }
        Continue(())
    }

    fn blocks<'a>(&'a self, chunk: usize, scratch: Buffer<'a>) -> Buffers<'a> {
        let (step, index) = (self.step, self.hosts.local_rank(self.step.rank));
        let hosts = 0..if step.kind.has_parts() { self.hosts.count() } else { 1 };
        match self.chunks.scratch {
            0 => hosts.map(|host| self.piece(step.outputs, chunk, host, index)).collect(),
            _ => scratch.split(hosts.map(|host| self.piece(step.inputs, chunk, host, index).len())),
        }
    }

    async fn fan_out(&self, slots: &mut Slots, chunk: usize, scratch: Buffer<'_>) -> RoundResult {
        let (step, blocks) = (self.step, self.blocks(chunk, scratch));
        if step.kind == Kind::ReduceScatter {
            self.window(step.output(), chunk).copy_from(blocks[self.own_host()]);
            return Continue(());
        }
        // An all-gather's parts of this host were shared in the fan-in.
        for host in (0..blocks.len()).filter(|&host| step.op.is_some() || host != self.own_host()) {
            let recv_from = |from| self.piece(step.outputs, chunk, host, from);
            all_gather(slots, blocks[host], recv_from).await?;
        }
        Continue(())
    }
}
