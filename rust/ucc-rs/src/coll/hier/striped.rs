//! A long all-reduce on hosts with equal numbers of ranks, in which every rank uses the network.
//!
//! Each rank sums one stripe of a chunk for its host, all-reduces it with the ranks in the same
//! place on the other hosts, and shares the result. As many bytes cross as through a leader, but the
//! work, which over TCP is mostly the CPU's, is spread over all cores and all network cards.

use super::pipeline::Schedule;
use crate::base::host_map::HostMap;
use crate::call::{Collective, Step};
use crate::coll::intranode::all_gather::all_gather;
use crate::coll::intranode::reduce_scatter::reduce_scatter;
use crate::memory::buffer::Buffer;
use crate::reduce::Kernel;
use crate::transport::shm::rounds::{Agreed, Rounds};

pub(super) struct Striped<'a> {
    step: &'a Step<'a>,
    /// The ranks in this rank's place, host by host.
    pub(super) counterparts: Vec<usize>,
    place: usize,
    ranks: usize,
    /// The bytes of a stripe, which is also the size of a stage.
    width: usize,
}

impl<'a> Striped<'a> {
    /// `None` unless the step is an all-reduce longer than a `stage`, and the hosts are alike.
    pub(super) fn new(
        step: &'a Step<'_>,
        hosts: &HostMap,
        rank: usize,
        stage: usize,
    ) -> Option<Self> {
        let Collective::AllReduce { input, .. } = step.collective else { return None };
        let (place, ranks) = (hosts.local_rank(rank), hosts.local_ranks(rank).len());
        (input.len() > stage && hosts.are_alike()).then(|| Self {
            step,
            counterparts: (0..hosts.count()).map(|host| hosts.ranks_of(host)[place]).collect(),
            place,
            ranks,
            width: input.len().div_ceil(ranks).min(stage).next_multiple_of(64),
        })
    }

    fn input(&self) -> Buffer<'_> {
        self.step.collective.buffers().0[0]
    }

    fn stripe<'b>(&self, buffer: Buffer<'b>, chunk: usize, place: usize) -> Buffer<'b> {
        buffer.window((chunk * self.ranks + place) * self.width, self.width)
    }

    fn used<'b>(&self, chunk: usize, stage: Buffer<'b>) -> Buffer<'b> {
        stage.part(0, self.stripe(self.input(), chunk, self.place).len())
    }
}

impl Schedule for Striped<'_> {
    fn chunks(&self) -> usize {
        self.input().len().div_ceil(self.width * self.ranks)
    }

    fn stage_len(&self) -> usize {
        self.width
    }

    async fn up(
        &self,
        slots: &mut impl Rounds,
        chunk: usize,
        stage: Buffer<'_>,
        kernel: Option<Kernel>,
    ) -> Agreed {
        let (stripe, kernel) = (
            |place| self.stripe(self.input(), chunk, place),
            kernel.expect("a reduction has a kernel"),
        );
        reduce_scatter(slots, stripe, self.used(chunk, stage), kernel).await
    }

    fn across<'b>(&'b self, chunk: usize, stage: Buffer<'b>) -> Step<'b> {
        let mut step = self.step.clone();
        if let Collective::AllReduce { input, output, .. } = &mut step.collective {
            (*input, *output) = (self.used(chunk, stage), self.used(chunk, stage));
        }
        step
    }

    async fn down(&self, slots: &mut impl Rounds, chunk: usize, stage: Buffer<'_>) -> Agreed {
        let output = self.step.collective.buffers().1[0];
        all_gather(slots, self.used(chunk, stage), |place| self.stripe(output, chunk, place)).await
    }
}
