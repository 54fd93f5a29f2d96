//! What the crate's tests share: seeded properties, simulated timing, and a model of collectives.

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::base::dtype::DType;
use crate::call::lower::Lowered;
use crate::call::origin::Origin;
use crate::call::signature::{CallId, Signature};
use crate::call::{Collective, Step};
use crate::memory::buffer::{Buffer, Buffers, Scratch};
use crate::memory::segment::Segment;
use crate::reduce::op::ReduceOp;
use crate::transport::shm::team::{Layout, Member, ShmTeam};

/// Property tests draw the same cases in every run. `MOST_CASES` cuts them short under valgrind.
pub(crate) fn seeded(cases: u32) -> Config {
    let most = std::env::var("MOST_CASES").map(|text| text.parse().expect("a whole number"));
    let cases = cases.min(most.unwrap_or(cases));
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Each rank's view of one host, all in this process.
pub(crate) fn host_views(layout: Layout, size: usize) -> Vec<Arc<ShmTeam>> {
    let segments =
        Vec::from_iter((0..size).map(|_| Arc::new(Segment::create(layout.len()).unwrap().0)));
    let neighbour = |segment: &Arc<Segment>| Member { segment: segment.clone(), peer: None };
    let view = |rank| ShmTeam { rank, layout, members: segments.iter().map(neighbour).collect() };
    (0..size).map(view).map(Arc::new).collect()
}

/// Polls ranks in a random order, in which some are far slower than others, until all have ended.
pub(crate) fn run_shuffled<T>(
    ranks: Vec<Pin<Box<dyn Future<Output = T> + '_>>>,
    seed: u64,
) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut results = Vec::from_iter(ranks.iter().map(|_| None));
    let mut running = Vec::from_iter(ranks.into_iter().enumerate().map(|r| (r, rng.u8(1..8))));
    for _ in 0..200_000_000u64 {
        if running.is_empty() {
            return results.into_iter().flatten().collect();
        }
        let at = rng.usize(..running.len());
        let ((rank, future), sloth) = &mut running[at];
        if rng.u8(..*sloth) == 0
            && let Poll::Ready(result) =
                future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            results[*rank] = Some(result);
            drop(running.swap_remove(at));
        }
    }
    panic!("the ranks are deadlocked");
}

/// One collective on float32, with the inputs that every rank passes and the outputs it must get.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Case {
    pub(crate) operation: &'static str,
    pub(crate) size: usize,
    pub(crate) root: usize,
    pub(crate) count: usize,
    pub(crate) is_uneven: bool,
    pub(crate) is_in_place: bool,
    /// Whether the values are whole numbers, whose sum does not depend on the order.
    pub(crate) is_exact: bool,
}

pub(crate) const OPERATIONS: [&str; 9] = [
    "barrier",
    "broadcast",
    "all_reduce",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "gather",
    "scatter",
    "all_to_all",
];

thread_local! {
/// All ranks expect the same all-reduce, and a thousand should not each work it out.
static LAST_SUM: RefCell<(Option<Case>, Vec<f32>)> = RefCell::default();
}

/// One rank's memory for a [`Case`].
pub(crate) struct Posed {
    /// It borrows from the fields below.
    step: Step<'static>,
    rank: usize,
    size: usize,
    inputs: Vec<Scratch>,
    outputs: Vec<Scratch>,
}

impl Posed {
    pub(crate) fn lowered(&self) -> Lowered<'_> {
        self.step.lower(self.rank, self.size)
    }

    pub(crate) fn signature(&self, sequence: u64) -> Signature {
        Signature::of(&self.lowered(), CallId { sequence, origin: Origin::Program })
    }

    pub(crate) fn step(&self) -> &Step<'_> {
        &self.step
    }
}

impl Case {
    pub(crate) fn any(size: usize, max_count: usize) -> impl Strategy<Value = Self> {
        let count = prop_oneof![0..20usize, 0..max_count];
        (prop::sample::select(&OPERATIONS[..]), 0..size, count, any::<[bool; 2]>()).prop_map(
            move |(operation, root, count, [is_uneven, is_in_place])| Self {
                operation,
                size,
                root,
                count,
                is_uneven,
                is_in_place,
                is_exact: false,
            },
        )
    }

    /// What rank `from` contributes to rank `to`.
    fn values(&self, from: usize, to: usize) -> Vec<f32> {
        let (key, to) = match self.operation {
            "all_to_all" => (3 * from + to, to),
            "all_gather" => (from, 0),
            "reduce_scatter" => (to, to),
            "scatter" => (1, to),
            _ => (1, 0),
        };
        let count = if self.is_uneven { self.count * (key % 4) / 2 } else { self.count };
        let mut rng = fastrand::Rng::with_seed((from << 20 | to) as u64);
        let mut value = || match self.is_exact {
            true => rng.i16(-999..999).into(),
            false => rng.f32() * 10f32.powi(rng.i32(-3..4)),
        };
        (0..count).map(|_| value()).collect()
    }

    fn input_values(&self, rank: usize) -> Vec<Vec<f32>> {
        match self.operation {
            "barrier" => vec![],
            "scatter" if rank != self.root => vec![],
            "reduce_scatter" | "scatter" | "all_to_all" => {
                (0..self.size).map(|to| self.values(rank, to)).collect()
            }
            _ => vec![self.values(rank, 0)],
        }
    }

    fn output_values(&self, rank: usize) -> Vec<Vec<f32>> {
        let from_all = || (0..self.size).map(|from| self.values(from, rank));
        let add =
            |sum: Vec<f32>, term: Vec<f32>| sum.iter().zip(term).map(|(a, b)| a + b).collect();
        let sum = || from_all().reduce(add).unwrap_or_default();
        match self.operation {
            "barrier" => vec![],
            "gather" | "reduce" if rank != self.root => vec![],
            "broadcast" | "scatter" => vec![self.values(self.root, rank)],
            "all_gather" | "gather" | "all_to_all" => from_all().collect(),
            "reduce_scatter" => vec![sum()],
            _ => LAST_SUM.with_borrow_mut(|(case, last)| {
                if case.as_ref() != Some(self) {
                    (*case, *last) = (Some(self.clone()), sum());
                }
                vec![last.clone()]
            }),
        }
    }

    pub(crate) fn pose(&self, rank: usize) -> Posed {
        let inputs = Vec::from_iter(self.input_values(rank).iter().map(|v| Scratch::new(bytes(v))));
        let poisoned = |values: &Vec<f32>| Scratch::new(vec![0xee; 4 * values.len()]);
        let outputs = Vec::from_iter(self.output_values(rank).iter().map(poisoned));
        let buffers = |all| Buffers::from_iter(<[_]>::iter(all).map(Scratch::buffer));
        let (ins, outs, root, op) = (buffers(&inputs), buffers(&outputs), self.root, ReduceOp::Sum);
        let first = |all| <[_]>::first(all).copied().unwrap_or(Buffer::EMPTY);
        let (mut input, output) = (first(&ins), first(&outs));
        if self.operation == "broadcast" && rank == root
            || self.operation == "all_reduce" && self.is_in_place
        {
            output.copy_from(input);
            input = output;
        }
        let collective = match self.operation {
            "barrier" => Collective::Barrier,
            "broadcast" => Collective::Broadcast { data: output, root },
            "all_reduce" => Collective::AllReduce { input, output, op },
            "reduce" => Collective::Reduce { input, output, op, root },
            "all_gather" => Collective::AllGather { input, outputs: outs },
            "reduce_scatter" => Collective::ReduceScatter { inputs: ins, output, op },
            "gather" => Collective::Gather { input, outputs: outs, root },
            "scatter" => Collective::Scatter { inputs: ins, output, root },
            _ => Collective::AllToAll { inputs: ins, outputs: outs },
        };
        // SAFETY: the step stays beside its memory, and is handed out only for a borrow of both.
        let step = unsafe { Step::new(collective, DType::F32).detach() };
        Posed { step, rank, size: self.size, inputs, outputs }
    }

    /// Asserts that the outputs are right to the bit, and that the inputs are as they were.
    pub(crate) fn verify(&self, rank: usize, posed: &Posed) {
        let same = |memory: &[Scratch], values: Vec<Vec<f32>>| {
            memory.iter().map(|s| s.buffer().to_vec()).eq(values.iter().map(|v| bytes(v)))
        };
        assert!(same(&posed.outputs, self.output_values(rank)), "rank {rank}'s output in {self:?}");
        assert!(same(&posed.inputs, self.input_values(rank)), "rank {rank}'s input in {self:?}");
    }
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}
