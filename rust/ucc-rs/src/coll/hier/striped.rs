//! A long all-reduce on hosts with equal numbers of ranks, in which every rank uses the network.
//!
//! Each rank sums one stripe of a chunk for its host, all-reduces it with the same local rank of the
//! other hosts, and all-gathers the result. As many bytes cross as through a leader, but the work,
//! which over TCP is mostly the CPU's, is spread over all cores and all network cards.

use super::pipeline::Schedule;
use crate::call::lower::Lowered;
use crate::coll::agree::RoundResult;
use crate::coll::intranode::all_gather::all_gather;
use crate::coll::intranode::all_to_all::reduce_scatter;
use crate::coll::select::Chunks;
use crate::memory::buffer::{Buffer, Buffers};
use crate::transport::shm::slots::Slots;

pub(super) struct Striped<'a> {
    pub(super) step: &'a Lowered<'a>,
    pub(super) chunks: Chunks,
    /// This rank's stripe, and how many a chunk has.
    pub(super) index: usize,
    pub(super) stripes: usize,
}

impl Striped<'_> {
    fn stripe<'a>(&self, buffer: Buffer<'a>, chunk: usize, index: usize) -> Buffer<'a> {
        buffer.window((chunk * self.stripes + index) * self.chunks.bytes, self.chunks.bytes)
    }

    fn sum<'a>(&self, chunk: usize, scratch: Buffer<'a>) -> Buffer<'a> {
        scratch.part(0, self.stripe(self.step.input(), chunk, self.index).len())
    }
}

impl Schedule for Striped<'_> {
    fn step(&self) -> (&Lowered<'_>, Chunks) {
        (self.step, self.chunks)
    }

    async fn fan_in(&self, slots: &mut Slots, chunk: usize, scratch: Buffer<'_>) -> RoundResult {
        let send_to = |to| self.stripe(self.step.input(), chunk, to);
        reduce_scatter(slots, send_to, self.sum(chunk, scratch), self.step.partial().kernel()).await
    }

    fn blocks<'a>(&'a self, chunk: usize, scratch: Buffer<'a>) -> Buffers<'a> {
        Buffers::from_iter([self.sum(chunk, scratch)])
    }

    async fn fan_out(&self, slots: &mut Slots, chunk: usize, scratch: Buffer<'_>) -> RoundResult {
        let recv_from = |from| self.stripe(self.step.output(), chunk, from);
        all_gather(slots, self.sum(chunk, scratch), recv_from).await
    }
}
