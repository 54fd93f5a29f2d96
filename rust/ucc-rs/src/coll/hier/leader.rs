//! Hierarchical collectives: up to each host's leader, across the leaders, and down again.
//!
//! A byte crosses the network once per host, not once per rank.

use super::pipeline::Schedule;
use crate::base::host_map::HostMap;
use crate::call::{Collective, Step};
use crate::coll::intranode;
use crate::coll::intranode::all_gather::all_gather;
use crate::coll::intranode::all_to_all::all_to_all;
use crate::memory::buffer::{Buffer, Buffers};
use crate::reduce::Kernel;
use crate::transport::shm::rounds::{Agreed, Rounds};

/// The leader's number on its host.
const LEADER: usize = 0;

/// One rank's part in one layered step.
pub(super) struct LeaderBased<'a> {
    step: &'a Step<'a>,
    hosts: &'a HostMap,
    rank: usize,
    /// The bytes that a chunk takes of each buffer.
    width: usize,
    chunks: usize,
    stage_len: usize,
}

/// Where the parts of one chunk lie in its stage: host by host, and rank by rank within a host.
struct Packing<'a> {
    by_host: Buffers<'a>,
    by_rank: Buffers<'a>,
}

impl<'a> LeaderBased<'a> {
    /// For any step but a barrier or an all-to-all. A chunk fills at most `stage` bytes.
    pub(super) fn new(step: &'a Step<'_>, hosts: &'a HostMap, rank: usize, stage: usize) -> Self {
        let mut leader_based = Self { step, hosts, rank, width: 0, chunks: 0, stage_len: 0 };
        let longest =
            hosts.everyone.iter().map(|&rank| leader_based.part_len(rank)).max().unwrap_or(0);
        let parts = match step.collective {
            Collective::AllGather { .. }
            | Collective::ReduceScatter { .. }
            | Collective::Gather { .. }
            | Collective::Scatter { .. } => hosts.everyone.len(),
            _ => 1,
        };

        leader_based.width = (stage / parts / 64 * 64).max(64);
        leader_based.chunks = longest.div_ceil(leader_based.width).max(1);
        leader_based.stage_len = longest.min(leader_based.width) * parts;
        leader_based
    }

    /// Whether the leaders gather or scatter parts of different lengths, which libucc does not.
    pub(super) fn has_uneven_rooted_parts(&self) -> bool {
        matches!(self.step.collective, Collective::Gather { .. } | Collective::Scatter { .. })
            && !self.hosts.are_alike()
    }

    /// The whole length of `rank`'s part, which every rank knows.
    fn part_len(&self, rank: usize) -> usize {
        match &self.step.collective {
            Collective::AllGather { outputs: parts, .. }
            | Collective::ReduceScatter { inputs: parts, .. } => parts[rank].len(),
            Collective::Scatter { output, .. } => output.len(),
            other => other.buffers().0[0].len(),
        }
    }

    fn window<'b>(&self, buffer: Buffer<'b>, chunk: usize) -> Buffer<'b> {
        buffer.window(chunk * self.width, self.width)
    }

    fn pack<'b>(&self, chunk: usize, stage: Buffer<'b>) -> Packing<'b> {
        let len =
            |&rank: &usize| self.part_len(rank).saturating_sub(chunk * self.width).min(self.width);
        let hosts = (0..self.hosts.count()).map(|host| self.hosts.ranks_of(host));
        let by_host = stage.split(hosts.clone().map(|ranks| ranks.iter().map(len).sum()));
        let mut by_rank = Buffers::from_iter(self.hosts.everyone.iter().map(|_| Buffer::EMPTY));
        for (ranks, block) in hosts.zip(&*by_host) {
            ranks
                .iter()
                .zip(&*block.split(ranks.iter().map(len)))
                .for_each(|(&r, &part)| by_rank[r] = part);
        }
        Packing { by_host, by_rank }
    }

    /// The part of the stage that this chunk uses.
    fn used<'b>(&self, chunk: usize, stage: Buffer<'b>) -> Buffer<'b> {
        match self.step.collective {
            Collective::AllReduce { input, .. } | Collective::Reduce { input, .. } => {
                stage.part(0, self.window(input, chunk).len())
            }
            _ => stage.part(0, self.pack(chunk, stage).by_host.iter().map(|b| b.len()).sum()),
        }
    }

    /// The root's number on this host, if it is here.
    fn local_root(&self) -> Option<usize> {
        self.hosts.local_peer(self.rank, self.step.collective.root()?)
    }
}

impl Schedule for LeaderBased<'_> {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn stage_len(&self) -> usize {
        self.stage_len
    }

    async fn up(
        &self,
        slots: &mut impl Rounds,
        chunk: usize,
        stage: Buffer<'_>,
        kernel: Option<Kernel>,
    ) -> Agreed {
        let window = |buffer| self.window(buffer, chunk);
        let is_leader = slots.rank() == LEADER;
        let leaders = |buffer| if is_leader { buffer } else { Buffer::EMPTY };
        let fill = |parts: &[Buffer]| {
            let places = self.pack(chunk, stage).by_rank;
            places
                .iter()
                .zip(parts)
                .for_each(|(place, &part)| place.copy_from(self.window(part, chunk)));
            self.used(chunk, stage)
        };
        let terms = match self.step.collective {
            Collective::AllReduce { input, .. } | Collective::Reduce { input, .. } => window(input),
            Collective::ReduceScatter { ref inputs, .. } => fill(inputs),
            Collective::Broadcast { data, .. } => {
                return pass(slots, self.local_root(), window(data), window(data)).await;
            }
            Collective::Scatter { ref inputs, root, .. } => {
                let used = if self.rank == root { fill(inputs) } else { self.used(chunk, stage) };
                return pass(
                    slots,
                    self.local_root().filter(|&r| r != LEADER),
                    used,
                    leaders(used),
                )
                .await;
            }
            Collective::AllGather { input, .. } | Collective::Gather { input, .. } => {
                let (places, ranks) =
                    (self.pack(chunk, stage).by_rank, self.hosts.local_ranks(self.rank));
                return all_gather(slots, window(input), |nth| leaders(places[ranks[nth]])).await;
            }
            Collective::Barrier | Collective::AllToAll { .. } => unreachable!("not layered"),
        };
        let kernel = kernel.expect("a reduction has a kernel");
        intranode::reduce_to(slots, LEADER, terms, leaders(stage.part(0, terms.len())), kernel)
            .await
    }

    fn across<'b>(&'b self, chunk: usize, stage: Buffer<'b>) -> Step<'b> {
        let host = self.hosts.host_of(self.rank);
        let root = self.step.collective.root().map_or(0, |root| self.hosts.host_of(root));
        let blocks = || self.pack(chunk, stage).by_host;
        let roots_blocks = || if host == root { blocks() } else { Buffers::default() };
        let used = || self.used(chunk, stage);
        let collective = match self.step.collective {
            Collective::Broadcast { data, .. } => {
                Collective::Broadcast { data: self.window(data, chunk), root }
            }
            Collective::AllReduce { op, .. } => {
                Collective::AllReduce { input: used(), output: used(), op }
            }
            Collective::Reduce { op, .. } => {
                Collective::Reduce { input: used(), output: used(), op, root }
            }
            Collective::AllGather { .. } => {
                Collective::AllGather { input: blocks()[host], outputs: blocks() }
            }
            Collective::ReduceScatter { op, .. } => {
                Collective::ReduceScatter { inputs: blocks(), output: blocks()[host], op }
            }
            Collective::Gather { .. } => {
                Collective::Gather { input: blocks()[host], outputs: roots_blocks(), root }
            }
            Collective::Scatter { .. } => {
                Collective::Scatter { inputs: roots_blocks(), output: blocks()[host], root }
            }
            Collective::Barrier | Collective::AllToAll { .. } => unreachable!("not layered"),
        };
        Step { collective, ..*self.step }
    }

    async fn down(&self, slots: &mut impl Rounds, chunk: usize, stage: Buffer<'_>) -> Agreed {
        let window = |buffer| self.window(buffer, chunk);
        let (place, local_root) = (slots.rank(), self.local_root());
        let to_root = local_root.map(|_| LEADER);
        let roots = |buffer| if local_root == Some(place) { buffer } else { Buffer::EMPTY };
        match self.step.collective {
            Collective::Broadcast { data, .. } => {
                let from = local_root.is_none().then_some(LEADER);
                pass(slots, from, window(data), window(data)).await
            }
            Collective::AllReduce { output, .. } => {
                pass(slots, Some(LEADER), self.used(chunk, stage), window(output)).await
            }
            Collective::Reduce { output, .. } => {
                pass(slots, to_root, self.used(chunk, stage), roots(window(output))).await
            }
            Collective::AllGather { ref outputs, .. } | Collective::Gather { ref outputs, .. } => {
                let used = self.used(chunk, stage);
                let is_for_all = self.step.collective.root().is_none();
                let (from, target) =
                    if is_for_all { (Some(LEADER), used) } else { (to_root, roots(used)) };
                pass(slots, from, used, target).await?;
                if !target.is_empty() {
                    let places = self.pack(chunk, stage).by_rank;
                    outputs
                        .iter()
                        .zip(&*places)
                        .for_each(|(&part, &place)| window(part).copy_from(place));
                }
                Ok(())
            }
            Collective::ReduceScatter { output, .. } | Collective::Scatter { output, .. } => {
                let (places, ranks) =
                    (self.pack(chunk, stage).by_rank, self.hosts.local_ranks(self.rank));
                let source =
                    |to: usize| if place == LEADER { places[ranks[to]] } else { Buffer::EMPTY };
                let sink = |from| if from == LEADER { window(output) } else { Buffer::EMPTY };
                all_to_all(slots, source, sink).await
            }
            Collective::Barrier | Collective::AllToAll { .. } => unreachable!("not layered"),
        }
    }
}

/// Copies the `source` of this host's rank `from` into each `target`. With no `from`, a barrier.
pub(super) async fn pass(
    slots: &mut impl Rounds,
    from: Option<usize>,
    source: Buffer<'_>,
    target: Buffer<'_>,
) -> Agreed {
    let source = if from == Some(slots.rank()) { source } else { Buffer::EMPTY };
    all_gather(slots, source, |rank| if from == Some(rank) { target } else { Buffer::EMPTY }).await
}
