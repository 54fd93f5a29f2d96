//! Lowering: what each collective sends to each rank, and receives from each.
//!
//! Everything below the team works on the [`Lowered`] form, and never on a [`Collective`].

use std::slice::from_ref as one;

use super::{Collective, Step};
use crate::base::dtype::DType;
use crate::base::host_map::HostMap;
use crate::memory::buffer::Buffer;
use crate::reduce::Kernel;
use crate::reduce::op::ReduceOp;

/// Which collective a step is. The number is its code in a signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// No data, and a signature which tells the peers that this rank rejected its arguments.
    Refusal,
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
}

impl Kind {
    /// Whether a sender has a separate input for each rank.
    pub(crate) fn scatters(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Scatter | Self::AllToAll)
    }

    /// Whether a receiver has a separate output for each rank.
    pub(crate) fn gathers(self) -> bool {
        matches!(self, Self::AllGather | Self::Gather | Self::AllToAll)
    }

    /// Whether the data has a part for each rank, and is not one whole.
    pub(crate) fn has_parts(self) -> bool {
        self.scatters() || self.gathers()
    }
}

/// One rank's side of a step, among the `size` ranks of a team or of a subgroup.
#[derive(Clone, Copy)]
pub(crate) struct Lowered<'a> {
    pub(crate) kind: Kind,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) root: Option<usize>,
    pub(crate) op: Option<ReduceOp>,
    /// What an average divides by. A subgroup's share of a reduction may differ from `size`.
    pub(crate) divisor: usize,
    /// What the inputs have been divided by already. See [`Self::on_host`].
    pub(crate) scale: u32,
    pub(crate) dtype: DType,
    pub(crate) declared: DType,
    pub(crate) remaining: u32,
    /// The buffers that this rank reads: none, one, or one for each rank.
    pub(crate) inputs: &'a [Buffer<'a>],
    /// The buffers that this rank writes, likewise.
    pub(crate) outputs: &'a [Buffer<'a>],
}

/// What all ranks of a matching step know about it, and so all that may decide its algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) kind: Kind,
    pub(crate) size: usize,
    pub(crate) op: Option<ReduceOp>,
    pub(crate) dtype: DType,
    /// How many parts the data has: one, or one for each rank.
    pub(crate) parts: usize,
    /// The bytes of the longest part, and of all parts. See [`Lowered::part_len`].
    pub(crate) longest: usize,
    pub(crate) total: usize,
    /// Whether the parts may differ in length.
    pub(crate) is_uneven: bool,
}

impl Step<'_> {
    /// The side of `rank`, in a team of `size` ranks.
    #[inline(always)]
    pub(crate) fn lower(&self, rank: usize, size: usize) -> Lowered<'_> {
        use Collective as C;
        let (kind, inputs, outputs, op, root): (_, &[_], &[_], _, _) = match &self.collective {
            C::Barrier => (Kind::Barrier, &[], &[], None, None),
            C::Broadcast { data, root } => {
                (Kind::Broadcast, one(data), one(data), None, Some(*root))
            }
            C::AllReduce { input, output, op } => {
                (Kind::AllReduce, one(input), one(output), Some(*op), None)
            }
            C::Reduce { input, output, op, root } => {
                (Kind::Reduce, one(input), one(output), Some(*op), Some(*root))
            }
            C::AllGather { input, outputs } => (Kind::AllGather, one(input), outputs, None, None),
            C::ReduceScatter { inputs, output, op } => {
                (Kind::ReduceScatter, inputs, one(output), Some(*op), None)
            }
            C::Gather { input, outputs, root } => {
                (Kind::Gather, one(input), outputs, None, Some(*root))
            }
            C::Scatter { inputs, output, root } => {
                (Kind::Scatter, inputs, one(output), None, Some(*root))
            }
            C::AllToAll { inputs, outputs } => (Kind::AllToAll, inputs, outputs, None, None),
        };
        let Self { dtype, declared, remaining, .. } = *self;
        Lowered { kind, root, op, dtype, declared, remaining, ..Lowered::refusal(rank, size) }
            .with(inputs, outputs)
    }
}

impl<'a> Lowered<'a> {
    pub(crate) fn refusal(rank: usize, size: usize) -> Self {
        let (kind, dtype, root, op) = (Kind::Refusal, DType::U8, None, None);
        let (divisor, declared, remaining, inputs, outputs) = (size, dtype, 0, &[], &[]);
        Self {
            kind,
            rank,
            size,
            root,
            op,
            divisor,
            scale: 1,
            dtype,
            declared,
            remaining,
            inputs,
            outputs,
        }
    }

    /// The same step on other buffers, less those that this rank's role does not use.
    #[inline(always)]
    pub(crate) fn with(self, inputs: &'a [Buffer<'a>], outputs: &'a [Buffer<'a>]) -> Self {
        match (self.kind, self.root == Some(self.rank)) {
            (Kind::Broadcast, true) | (Kind::Reduce | Kind::Gather, false) => {
                Self { inputs, outputs: &[], ..self }
            }
            (Kind::Broadcast | Kind::Scatter, false) => Self { inputs: &[], outputs, ..self },
            _ => Self { inputs, outputs, ..self },
        }
    }

    /// What this rank sends to `peer`, which may be itself. Empty if nothing.
    pub(crate) fn send_to(&self, peer: usize) -> Buffer<'a> {
        let is_to_root = matches!(self.kind, Kind::Reduce | Kind::Gather);
        if is_to_root && self.root != Some(peer) { Buffer::EMPTY } else { nth(self.inputs, peer) }
    }

    /// Where what `peer` sends to this rank is copied, or reduced. Empty if it sends nothing.
    pub(crate) fn recv_from(&self, peer: usize) -> Buffer<'a> {
        let is_from_root = matches!(self.kind, Kind::Broadcast | Kind::Scatter);
        if is_from_root && self.root != Some(peer) {
            Buffer::EMPTY
        } else {
            nth(self.outputs, peer)
        }
    }

    /// The input of a step that does not scatter. Empty if this rank has none.
    pub(crate) fn input(&self) -> Buffer<'a> {
        nth(self.inputs, 0)
    }

    /// The output of a step that does not gather. Empty if this rank has none.
    pub(crate) fn output(&self) -> Buffer<'a> {
        nth(self.outputs, 0)
    }

    /// The input, or else the output. In a broadcast, this is the data on every rank.
    pub(crate) fn data(&self) -> Buffer<'a> {
        if self.inputs.is_empty() { self.output() } else { self.input() }
    }

    /// The bytes of `rank`'s part. Zero in an all-to-all, whose lengths only their pair knows.
    pub(crate) fn part_len(&self, rank: usize) -> usize {
        match self.kind {
            Kind::AllToAll => 0,
            Kind::AllGather => self.outputs[rank].len(),
            Kind::ReduceScatter => self.inputs[rank].len(),
            _ => self.data().len(),
        }
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> Shape {
        let Self { kind, size, op, dtype, .. } = *self;
        let parts = if kind.has_parts() { size } else { 1 };
        let lens = (0..parts).map(|rank| self.part_len(rank));
        let (longest, total) = lens.fold((0, 0), |(max, sum), len| (len.max(max), sum + len));
        let is_uneven = kind == Kind::AllToAll || total != longest * parts;
        Shape { kind, size, op, dtype, parts, longest, total, is_uneven }
    }

    /// The bytes that `describe` counts for this step: the larger of its two sides.
    pub(crate) fn bytes(&self) -> usize {
        let total = |buffers: &[Buffer]| buffers.iter().map(|buffer| buffer.len()).sum::<usize>();
        total(self.inputs).max(total(self.outputs))
    }

    /// The kernel that completes a reduction, and so divides an average.
    pub(crate) fn kernel(&self) -> Kernel {
        let kernel = self.op.and_then(|op| Kernel::new(self.dtype, op, self.divisor));
        kernel.expect("the step is a checked reduction")
    }

    /// The same reduction of only some of the terms, which leaves an average undivided.
    pub(crate) fn partial(&self) -> Self {
        Self { divisor: 1, ..*self }
    }

    /// The same reduction of one host's terms. A float16 sum of those may overflow although the
    /// average of all does not, so it is divided by a power of two, which is exact.
    pub(crate) fn on_host(&self, hosts: &HostMap) -> Self {
        let is_narrow = matches!(self.dtype, DType::F16 | DType::Complex32);
        match is_narrow && self.op == Some(ReduceOp::Avg) {
            true => Self { divisor: hosts.most_ranks.next_power_of_two(), ..*self },
            false => self.partial(),
        }
    }

    /// The same step among one rank of each host, on the results of [`Self::on_host`].
    pub(crate) fn between_hosts(&self, hosts: &HostMap) -> Self {
        let (divisor, scale) = match self.on_host(hosts).divisor {
            done if self.divisor.is_multiple_of(done) => (self.divisor / done, 1),
            done => (self.divisor, done as u32),
        };
        let (rank, root) = (hosts.host_of(self.rank), self.root.map(|root| hosts.host_of(root)));
        Self { rank, size: hosts.count(), root, divisor, scale, ..*self }
    }
}

fn nth<'a>(buffers: &[Buffer<'a>], rank: usize) -> Buffer<'a> {
    match buffers {
        [] => Buffer::EMPTY,
        [for_all] => *for_all,
        by_rank => by_rank[rank],
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use crate::testing::{Case, seeded};

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn moving_each_pairs_part_directly_gives_the_collectives_result(
            case in (1..7usize).prop_flat_map(|size| Case::any(size, 50)),
        ) {
            // Not in place, so that no rank overwrites an input that another has yet to read.
            let case = Case { is_in_place: false, ..case };
            let posed = Vec::from_iter((0..case.size).map(|rank| case.pose(rank)));
            for (rank, step) in posed.iter().map(|posed| posed.lowered()).enumerate() {
                let sent = |peer: usize| posed[peer].lowered().send_to(rank);
                for peer in (0..case.size).filter(|&peer| peer != rank) {
                    prop_assert_eq!(step.recv_from(peer).len(), sent(peer).len());
                }
                if step.op.is_some() {
                    step.output().reduce(step.kernel(), None, (0..case.size).map(sent));
                } else {
                    (0..case.size).for_each(|peer| step.recv_from(peer).copy_from(sent(peer)));
                }
                case.verify(rank, &posed[rank]);
            }
        }
    }
}
