//! What a caller hands to a team.

pub(crate) mod origin;
pub(crate) mod owner;
pub(crate) mod signature;

use crate::base::dtype::DType;
use crate::memory::buffer::{Buffer, Buffers};
use crate::reduce::op::ReduceOp;

/// A collective operation and its buffers.
///
/// An output overlaps no other output. It overlaps no input either, except that it may be exactly
/// this rank's own part of the input.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
#[allow(clippy::large_enum_variant, reason = "boxing would cost an allocation per call")]
pub enum Collective<'a> {
    /// Ends once every rank has posted it.
    Barrier,
    /// Copies the root's `data` into every other rank's.
    Broadcast { data: Buffer<'a>, root: usize },
    /// Reduces the inputs into every rank's output.
    AllReduce { input: Buffer<'a>, output: Buffer<'a>, op: ReduceOp },
    /// Reduces the inputs into the root's output. Other ranks' outputs are ignored.
    Reduce { input: Buffer<'a>, output: Buffer<'a>, op: ReduceOp, root: usize },
    /// Copies rank `r`'s input into everyone's `outputs[r]`. Sizes may differ between ranks.
    AllGather { input: Buffer<'a>, outputs: Buffers<'a> },
    /// Reduces everyone's `inputs[r]` into rank `r`'s output. Sizes may differ between ranks.
    ReduceScatter { inputs: Buffers<'a>, output: Buffer<'a>, op: ReduceOp },
    /// Copies rank `r`'s input into the root's `outputs[r]`. Other ranks pass no outputs.
    Gather { input: Buffer<'a>, outputs: Buffers<'a>, root: usize },
    /// Copies the root's `inputs[r]` into rank `r`'s output. Other ranks pass no inputs.
    Scatter { inputs: Buffers<'a>, output: Buffer<'a>, root: usize },
    /// Copies rank `s`'s `inputs[r]` into rank `r`'s `outputs[s]`. Sizes may differ between pairs.
    AllToAll { inputs: Buffers<'a>, outputs: Buffers<'a> },
}

/// One collective of a call. Most calls have one; a coalesced call has several.
#[derive(Clone, Debug)]
pub struct Step<'a> {
    /// The operation.
    pub collective: Collective<'a>,
    /// The type of the elements.
    pub dtype: DType,
    /// The type that the user passed, which ranks must agree on. It differs from `dtype` if the
    /// caller has widened the elements.
    pub declared: DType,
    /// How many steps of this call follow. Ranks must agree on it.
    pub remaining: u32,
}

impl<'a> Collective<'a> {
    pub(crate) fn root(&self) -> Option<usize> {
        match *self {
            Self::Broadcast { root, .. }
            | Self::Reduce { root, .. }
            | Self::Gather { root, .. }
            | Self::Scatter { root, .. } => Some(root),
            _ => None,
        }
    }

    pub(crate) fn reduce_op(&self) -> Option<ReduceOp> {
        match *self {
            Self::AllReduce { op, .. }
            | Self::Reduce { op, .. }
            | Self::ReduceScatter { op, .. } => Some(op),
            _ => None,
        }
    }

    /// The buffers that are read and those that are written. A broadcast's counts as both.
    pub(crate) fn buffers(&self) -> (&[Buffer<'a>], &[Buffer<'a>]) {
        use std::slice::from_ref as one;
        match self {
            Self::Barrier => (&[], &[]),
            Self::Broadcast { data, .. } => (one(data), one(data)),
            Self::AllReduce { input, output, .. } | Self::Reduce { input, output, .. } => {
                (one(input), one(output))
            }
            Self::AllGather { input, outputs } | Self::Gather { input, outputs, .. } => {
                (one(input), outputs)
            }
            Self::ReduceScatter { inputs, output, .. } | Self::Scatter { inputs, output, .. } => {
                (inputs, one(output))
            }
            Self::AllToAll { inputs, outputs } => (inputs, outputs),
        }
    }

    /// The bytes that `describe` counts for this call: the larger of its two sides.
    pub(crate) fn bytes(&self) -> usize {
        let total = |buffers: &[Buffer]| buffers.iter().map(|buffer| buffer.len()).sum::<usize>();
        let (inputs, outputs) = self.buffers();
        total(inputs).max(total(outputs))
    }
}

impl<'a> Step<'a> {
    /// The only step of a call, on elements of the type that the user passed.
    pub fn new(collective: Collective<'a>, dtype: DType) -> Self {
        Self { collective, dtype, declared: dtype, remaining: 0 }
    }

    /// The same step, with a lifetime that the compiler no longer checks.
    ///
    /// # Safety
    ///
    /// The result must be used only while its memory lives.
    pub(crate) unsafe fn detach(self) -> Step<'static> {
        // SAFETY: only the lifetime changes, for which the caller vouches.
        unsafe { std::mem::transmute(self) }
    }

    /// Checks all that one rank can check alone. The algorithms rely on it.
    pub(crate) fn check(&self, rank: usize, size: usize) -> Result<(), String> {
        let Self { collective, dtype, .. } = self;
        if let Some(root) = collective.root().filter(|&root| root >= size) {
            return Err(format!("the root is {root}, but the ranks are 0 to {}.", size - 1));
        }
        if let Some(op) = collective.reduce_op().filter(|op| !op.supports(*dtype)) {
            return Err(format!("{op} is not defined on {dtype}."));
        }
        let (inputs, outputs) = collective.buffers();
        if let Some(odd) = inputs.iter().chain(outputs).find(|b| b.len() % dtype.size() != 0) {
            return Err(format!("{} bytes are not a whole number of {dtype} elements.", odd.len()));
        }
        let same = |a: &Buffer, b: &Buffer| match (a.len() / dtype.size(), b.len() / dtype.size()) {
            (a, b) if a == b => Ok(()),
            (a, b) => Err(format!("an input has {a} elements, but its output has {b}.")),
        };
        let per_rank = |buffers: &[Buffer]| match buffers.len() {
            len if len == size => Ok(()),
            len => Err(format!("{len} buffers were passed. Pass one for each of {size} ranks.")),
        };
        match collective {
            Collective::Barrier | Collective::Broadcast { .. } => Ok(()),
            _ if collective.root().is_some_and(|root| root != rank) => Ok(()),
            Collective::AllReduce { input, output, .. }
            | Collective::Reduce { input, output, .. } => same(input, output),
            Collective::AllGather { input, .. } => {
                per_rank(outputs).and_then(|()| same(input, &outputs[rank]))
            }
            Collective::ReduceScatter { output, .. } => {
                per_rank(inputs).and_then(|()| same(&inputs[rank], output))
            }
            Collective::Gather { input, .. } => {
                per_rank(outputs).and_then(|()| outputs.iter().try_for_each(|o| same(input, o)))
            }
            Collective::Scatter { output, .. } => {
                per_rank(inputs).and_then(|()| inputs.iter().try_for_each(|i| same(i, output)))
            }
            Collective::AllToAll { .. } => {
                per_rank(inputs)?;
                per_rank(outputs)?;
                same(&inputs[rank], &outputs[rank])
            }
        }
    }
}
