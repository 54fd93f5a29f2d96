//! Leader-based collectives: in to each host's leader, between the leaders, and out again.
//!
//! A byte crosses the network once per host, not once per rank.

use std::ops::ControlFlow::Continue;

use super::pipeline::Schedule;
use super::{LEADER, only_if};
use crate::base::host_map::HostMap;
use crate::call::lower::{Kind, Lowered};
use crate::coll::agree::RoundResult;
use crate::coll::intranode::all_gather::all_gather;
use crate::coll::intranode::all_to_all::all_to_all;
use crate::coll::select::Chunks;
use crate::coll::{intranode, select};
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::shm::rounds::Rounds;
use crate::transport::shm::slots::Slots;

/// For any step but a barrier or an all-to-all.
pub(super) struct LeaderBased<'a> {
    pub(super) step: &'a Lowered<'a>,
    pub(super) hosts: &'a HostMap,
    pub(super) chunks: Chunks,
}

impl LeaderBased<'_> {
    fn window<'a>(&self, buffer: Buffer<'a>, chunk: usize) -> Buffer<'a> {
        buffer.window(chunk * self.chunks.bytes, self.chunks.bytes)
    }

    /// The bytes that a chunk has of the parts of these ranks.
    fn len(&self, chunk: usize, ranks: &[usize]) -> usize {
        let rest = |rank| self.step.part_len(rank).saturating_sub(chunk * self.chunks.bytes);
        ranks.iter().map(|&rank| rest(rank).min(self.chunks.bytes)).sum()
    }

    /// As much of `scratch` as a chunk fills.
    fn packed<'a>(&self, chunk: usize, scratch: Buffer<'a>) -> Buffer<'a> {
        let ranks = if self.step.kind.has_parts() { &self.hosts.everyone[..] } else { &[0] };
        scratch.part(0, self.len(chunk, ranks))
    }

    /// Each rank's part of a chunk. They are packed host by host, and rank by rank within a host.
    fn parts<'a>(&self, chunk: usize, scratch: Buffer<'a>) -> Buffers<'a> {
        let order = (0..self.hosts.count()).flat_map(|host| self.hosts.ranks_of(host));
        let packed = scratch.split(order.clone().map(|&rank| self.len(chunk, &[rank])));
        let mut parts = packed.clone();
        order.zip(packed.iter()).for_each(|(&rank, &part)| parts[rank] = part);
        parts
    }

    /// The root's local rank, if it is on this host.
    fn local_root(&self) -> Option<usize> {
        self.hosts.local_peer(self.step.rank, self.step.root?)
    }
}

impl Schedule for LeaderBased<'_> {
    fn step(&self) -> (&Lowered<'_>, Chunks) {
        (self.step, self.chunks)
    }

    async fn fan_in(&self, slots: &mut Slots, chunk: usize, scratch: Buffer<'_>) -> RoundResult {
        let (step, packed) = (self.step, self.packed(chunk, scratch));
        let (rank, mut input) = (slots.rank(), self.window(step.input(), chunk));
        if step.kind.scatters() {
            for (part, &input) in self.parts(chunk, scratch).iter().zip(step.inputs) {
                part.copy_from(self.window(input, chunk));
            }
            input = packed;
        }
        match step.kind {
            Kind::Broadcast => {
                broadcast(slots, self.local_root(), input, self.window(step.output(), chunk)).await
            }
            Kind::Scatter => {
                let root = self.local_root().filter(|&root| root != LEADER);
                broadcast(slots, root, input, only_if(rank == LEADER, packed)).await
            }
            Kind::AllGather | Kind::Gather => {
                let (parts, ranks) =
                    (self.parts(chunk, scratch), self.hosts.local_ranks(step.rank));
                all_gather(slots, input, |from| only_if(rank == LEADER, parts[ranks[from]])).await
            }
            _ => {
                let (kind, size, root, sides) =
                    (Kind::Reduce, slots.size(), Some(LEADER), [input, packed]);
                let step = Lowered { kind, rank, size, root, ..step.on_host(self.hosts) }
                    .with(&sides[..1], &sides[1..]);
                let algorithm = select::intranode(step.shape(), slots.host());
                intranode::run(slots, algorithm, &step).await
            }
        }
    }

    fn blocks<'a>(&'a self, chunk: usize, scratch: Buffer<'a>) -> Buffers<'a> {
        let hosts = (0..self.hosts.count()).map(|host| self.hosts.ranks_of(host));
        match self.step.kind {
            Kind::Broadcast => Buffers::from_iter([self.window(self.step.data(), chunk)]),
            Kind::AllReduce | Kind::Reduce => Buffers::from_iter([self.packed(chunk, scratch)]),
            _ => scratch.split(hosts.map(|ranks| self.len(chunk, ranks))),
        }
    }

    async fn fan_out(&self, slots: &mut Slots, chunk: usize, scratch: Buffer<'_>) -> RoundResult {
        let (step, packed) = (self.step, self.packed(chunk, scratch));
        let (rank, output) = (slots.rank(), self.window(step.output(), chunk));
        let sender = (step.root.is_none() || self.local_root().is_some()).then_some(LEADER);
        match step.kind {
            // The root's own host got the data in the fan-in.
            Kind::Broadcast => broadcast(slots, sender.xor(Some(LEADER)), output, output).await,
            Kind::AllReduce | Kind::Reduce => broadcast(slots, sender, packed, output).await,
            Kind::AllGather | Kind::Gather => {
                broadcast(slots, sender, packed, only_if(!step.outputs.is_empty(), packed)).await?;
                for (&output, &part) in step.outputs.iter().zip(self.parts(chunk, scratch).iter()) {
                    self.window(output, chunk).copy_from(part);
                }
                Continue(())
            }
            _ => {
                let (parts, ranks) =
                    (self.parts(chunk, scratch), self.hosts.local_ranks(step.rank));
                let send_to = |to: usize| only_if(rank == LEADER, parts[ranks[to]]);
                all_to_all(slots, send_to, |from| only_if(from == LEADER, output)).await
            }
        }
    }
}

/// Copies the `input` of local rank `root` into each rank's `output`. With no root, a barrier.
async fn broadcast(
    slots: &mut Slots,
    root: Option<usize>,
    input: Buffer<'_>,
    output: Buffer<'_>,
) -> RoundResult {
    let input = only_if(root == Some(slots.rank()), input);
    all_gather(slots, input, |from| only_if(root == Some(from), output)).await
}
