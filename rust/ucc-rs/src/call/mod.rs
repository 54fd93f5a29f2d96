//! What a caller hands to a team.

pub(crate) mod arrivals;
pub(crate) mod lower;
pub(crate) mod origin;
pub(crate) mod overlap;
pub(crate) mod owner;
pub(crate) mod signature;
pub(crate) mod splits;

use self::lower::Lowered;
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

    pub(crate) fn check(&self, rank: usize, size: usize) -> Result<(), String> {
        self.lower(rank, size).check()
    }
}

impl Lowered<'_> {
    /// Checks all that one rank can check alone. The algorithms rely on it.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), String> {
        let Self { kind, rank, size, root, op, dtype, inputs, outputs, .. } = *self;
        if let Some(root) = root.filter(|&root| root >= size) {
            return Err(format!("the root is {root}, but the ranks are 0 to {}.", size - 1));
        }
        if let Some(op) = op.filter(|op| !op.supports(dtype)) {
            return Err(format!("{op} is not defined on {dtype}."));
        }
        // Every size is a power of two, and a division would take long.
        let is_odd = |buffer: &&Buffer| buffer.len() & (dtype.size() - 1) != 0;
        if let Some(odd) = inputs.iter().find(is_odd).or_else(|| outputs.iter().find(is_odd)) {
            return Err(format!("{} bytes are not a whole number of {dtype} elements.", odd.len()));
        }
        if root.is_some_and(|root| root != rank) {
            return Ok(());
        }
        // The buffers of one side whose lengths must equal those of the other side.
        let paired = |buffers: &[Buffer], is_per_rank: bool| match buffers.len() {
            len if is_per_rank && len != size => {
                Err(format!("{len} buffers were passed. Pass one for each of {size} ranks."))
            }
            _ if is_per_rank && root.is_none() => Ok(rank..rank + 1),
            len => Ok(0..len),
        };
        let (ins, outs) = (paired(inputs, kind.scatters())?, paired(outputs, kind.gathers())?);
        for input in &inputs[ins] {
            if let Some(output) = outputs[outs.clone()].iter().find(|o| o.len() != input.len()) {
                let (a, b) = (input.len() / dtype.size(), output.len() / dtype.size());
                return Err(format!("an input has {a} elements, but its output has {b}."));
            }
        }
        Ok(())
    }
}
