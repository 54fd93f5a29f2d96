//! Calls that own their memory, as PyTorch's do, and the values that they must give.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use ucc_rs::Error;
use ucc_rs::engine::*;

use crate::job::{LIMIT, Rank};

/// float32 elements that a test may look at while a call writes them.
#[derive(Clone)]
pub struct Tensor(Arc<Scratch>);

/// What no call computes.
pub const UNTOUCHED: f32 = -1.0;

/// A rank's input. It is small enough for exact sums, and its period divides no chunk.
pub fn input(rank: usize, index: usize) -> f32 {
    (index % 65_521 + 100_000 * rank) as f32
}

pub fn sum(size: usize, index: usize) -> f32 {
    (size * (index % 65_521) + 50_000 * size * (size - 1)) as f32
}

impl Tensor {
    pub fn new(len: usize, value: impl Fn(usize) -> f32) -> Self {
        let tensor = Self(Arc::new(Scratch::new(vec![0; 4 * len])));
        tensor.fill(value);
        tensor
    }

    fn elements(&self) -> &[AtomicU32] {
        // SAFETY: the bytes live as long as `self`, and any four of them are a valid atomic.
        let (before, elements, _) = unsafe {
            std::slice::from_raw_parts(self.whole().as_ptr().cast::<AtomicU8>(), self.whole().len())
                .align_to()
        };
        assert!(before.is_empty());
        elements
    }

    pub fn len(&self) -> usize {
        self.whole().len() / 4
    }

    pub fn get(&self, index: usize) -> f32 {
        f32::from_bits(self.elements()[index].load(Relaxed))
    }

    pub fn fill(&self, value: impl Fn(usize) -> f32) {
        self.elements()
            .iter()
            .enumerate()
            .for_each(|(i, element)| element.store(value(i).to_bits(), Relaxed));
    }

    #[track_caller]
    pub fn assert_is(&self, what: &str, value: impl Fn(usize) -> f32) {
        if let Some(at) = self
            .elements()
            .iter()
            .enumerate()
            .position(|(i, e)| e.load(Relaxed) != value(i).to_bits())
        {
            panic!("{what}: element {at} of {} is {}, not {}", self.len(), self.get(at), value(at));
        }
    }

    pub fn whole(&self) -> Buffer<'_> {
        self.0.buffer()
    }

    /// Equal parts. An empty tensor, as off the root, has none.
    pub fn parts(&self, count: usize) -> Buffers<'_> {
        if self.len() == 0 { Buffers::default() } else { split_buffer(self.whole(), 4, &[], count) }
    }
}

/// Makes a collective of an input, an output and the number of ranks.
pub type Operation = for<'a> fn(&'a Tensor, &'a Tensor, usize) -> Collective<'a>;

pub const ALL_REDUCE: Operation = |input, output, _| Collective::AllReduce {
    input: input.whole(),
    output: output.whole(),
    op: ReduceOp::Sum,
};

struct Call {
    input: Tensor,
    output: Tensor,
    operation: Operation,
    size: usize,
}

impl Owner for Call {
    fn end(self: Box<Self>, _: &Outcome) {}
}

impl Plan for Call {
    fn next_step(&mut self) -> Result<Step<'_>, String> {
        Ok(Step::new((self.operation)(&self.input, &self.output, self.size), DType::F32))
    }
}

impl Owner for Tensor {
    fn end(self: Box<Self>, _: &Outcome) {}
}

pub fn send(team: &Team, data: &Tensor, peer: usize) -> Request {
    // SAFETY: the owner keeps the memory.
    unsafe { team.send(data.whole(), peer, 7, Box::new(data.clone()), Mode::Background) }
}

pub fn recv(team: &Team, data: &Tensor, peer: Option<usize>) -> Request {
    // SAFETY: the owner keeps the memory.
    unsafe { team.recv(data.whole(), peer, 7, Box::new(data.clone()), Mode::Background) }
}

#[track_caller]
pub fn wait(request: Request) -> Result<Option<usize>, Error> {
    assert!(request.wait(2 * LIMIT), "the call hangs");
    request.outcome().unwrap().clone()
}

impl Rank {
    pub fn input(&self, len: usize) -> Tensor {
        Tensor::new(len, |index| input(self.rank, index))
    }

    pub fn post(
        &self,
        team: &Team,
        operation: Operation,
        input: &Tensor,
        output: &Tensor,
    ) -> Request {
        let call =
            Call { input: input.clone(), output: output.clone(), operation, size: self.size };
        team.post("collective", Box::new(call), None, Mode::Background)
    }

    /// An all-reduce, whose result must be exact if it has one.
    pub fn all_reduce(&self, team: &Team, len: usize) -> Result<(), Error> {
        let data = self.input(len);
        wait(self.post(team, ALL_REDUCE, &data, &data))?;
        data.assert_is("all_reduce", |index| sum(self.size, index));
        Ok(())
    }
}
