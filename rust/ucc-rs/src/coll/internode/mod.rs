//! Our collectives between hosts, over tagged messages, and the choice between them.

pub(crate) mod agreement;
mod binomial_tree;
pub(crate) mod bruck;
mod pairwise;
mod recursive_doubling;
mod ring;
pub(crate) mod subgroup;

use self::pairwise::all_to_all;
use self::subgroup::Subgroup;
use crate::base::dtype::DType;
use crate::call::{Collective, Step};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::reduce::Kernel;
use crate::reduce::op::ReduceOp;
use crate::transport::ucx::tagged::Tagged;

/// Up to this many bytes in all, fewer steps beat fewer bytes.
const SHORT: usize = 64 << 10;

/// Algorithms that need memory of their own go through a long part in slabs of this size.
const SLAB: usize = 1 << 20;

/// How to reduce.
#[derive(Clone, Copy)]
pub(crate) struct Fold {
    partial: Kernel,
    /// For the last term, which also divides an average.
    last: Kernel,
    /// Whether all terms must meet in one place: to add in rank order, or to round only once.
    is_one_pass: bool,
}

impl Fold {
    /// `ranks` is what an average divides by.
    pub(crate) fn new(dtype: DType, op: ReduceOp, ranks: usize, in_rank_order: bool) -> Self {
        let kernel = |divisor| Kernel::new(dtype, op, divisor).expect("the step was checked");
        let is_narrow = matches!(dtype, DType::F16 | DType::BF16 | DType::Complex32);
        Self { partial: kernel(1), last: kernel(ranks), is_one_pass: in_rank_order || is_narrow }
    }

    pub(crate) fn kernel(self, is_last: bool) -> Kernel {
        if is_last { self.last } else { self.partial }
    }
}

/// Runs a checked step among two or more ranks. It does not compare signatures.
pub(crate) async fn run(subgroup: Subgroup<'_, impl Tagged>, step: &Step<'_>, fold: Option<Fold>) {
    let (rank, size) = (subgroup.rank, subgroup.size());
    let fold = || fold.expect("a reduction has a fold");
    let only = |root: usize, peer: usize, buffer| if peer == root { buffer } else { Buffer::EMPTY };
    let nth = |parts, peer: usize| <[_]>::get(parts, peer).copied().unwrap_or(Buffer::EMPTY);
    match step.collective {
        Collective::Barrier => {}
        Collective::Broadcast { data, root } if data.len() <= SHORT => {
            binomial_tree::broadcast(subgroup, data, root).await;
        }
        Collective::Broadcast { data, root } => ring::broadcast(subgroup, data, root).await,
        Collective::AllReduce { input, output, .. } => {
            all_reduce(subgroup, input, output, fold()).await
        }
        Collective::Reduce { input, output, root, .. } => {
            reduce(subgroup, input, only(root, rank, output), root, fold()).await;
        }
        Collective::AllGather { input, ref outputs } => {
            all_gather(subgroup, input, |peer| outputs[peer]).await;
        }
        Collective::ReduceScatter { ref inputs, output, .. } => {
            let total = inputs.iter().map(|input| input.len()).sum();
            if total <= SHORT && size > 3 && !fold().is_one_pass {
                let packed = BounceBuffer::new(total);
                let parts = packed.buffer().split(inputs.iter().map(|input| input.len()));
                parts.iter().zip(&**inputs).for_each(|(part, input)| part.copy_from(*input));
                all_reduce(subgroup, packed.buffer(), packed.buffer(), fold()).await;
                output.copy_from(parts[rank]);
            } else {
                reduce_scatter(subgroup, |peer| inputs[peer], output, fold()).await;
            }
        }
        Collective::Gather { input, ref outputs, root } => {
            let outputs = if rank == root { &outputs[..] } else { &[] };
            all_to_all(subgroup, |to| only(root, to, input), |from| nth(outputs, from)).await;
        }
        Collective::Scatter { ref inputs, output, root } => {
            let inputs = if rank == root { &inputs[..] } else { &[] };
            all_to_all(subgroup, |to| nth(inputs, to), |from| only(root, from, output)).await;
        }
        Collective::AllToAll { ref inputs, ref outputs } => {
            all_to_all(subgroup, |to| inputs[to], |from| outputs[from]).await;
        }
    }
}

async fn all_reduce(
    subgroup: Subgroup<'_, impl Tagged>,
    input: Buffer<'_>,
    output: Buffer<'_>,
    fold: Fold,
) {
    let (len, size) = (input.len(), subgroup.size());
    if size == 2 || len <= SHORT && !fold.is_one_pass {
        let merge = |target: Buffer, lower: Buffer, upper: Buffer, is_last| {
            target.reduce(fold.kernel(is_last), None, [lower, upper].into_iter());
        };
        recursive_doubling::all_reduce(subgroup, input, output, merge).await;
    } else if len * size <= SHORT {
        let terms = BounceBuffer::new(len * size);
        let term = |rank: usize| terms.buffer().part(rank * len, len);
        bruck::all_gather(subgroup, input, term).await;
        output.reduce(fold.last, None, (0..size).map(term));
    } else {
        let mine = slice(output, subgroup.rank, size);
        reduce_scatter(subgroup, |rank| slice(input, rank, size), mine, fold).await;
        all_gather(subgroup, mine, |rank| slice(output, rank, size)).await;
    }
}

/// `output` is empty except on the root.
async fn reduce(
    subgroup: Subgroup<'_, impl Tagged>,
    input: Buffer<'_>,
    output: Buffer<'_>,
    root: usize,
    fold: Fold,
) {
    let size = subgroup.size();
    if size == 2 {
        let part = |to| if to == root { input } else { Buffer::EMPTY };
        return reduce_scatter(subgroup, part, output, fold).await;
    }
    let sum = BounceBuffer::new(input.len().min(SLAB));
    if input.len() <= SHORT {
        all_reduce(subgroup, input, sum.buffer(), fold).await;
        return output.copy_from(sum.buffer());
    }
    for start in (0..input.len()).step_by(SLAB * size) {
        let (input, output) = (input.window(start, SLAB * size), output.window(start, SLAB * size));
        let mine = sum.buffer().part(0, slice(input, subgroup.rank, size).len());
        reduce_scatter(subgroup, |rank| slice(input, rank, size), mine, fold).await;
        let source = |to| if to == root { mine } else { Buffer::EMPTY };
        all_to_all(subgroup, source, |from| slice(output, from, size)).await;
    }
}

async fn reduce_scatter<'a>(
    subgroup: Subgroup<'_, impl Tagged>,
    part: impl Fn(usize) -> Buffer<'a>,
    output: Buffer<'a>,
    fold: Fold,
) {
    if fold.is_one_pass && subgroup.size() > 2 {
        pairwise::reduce_scatter(subgroup, part, output, fold.last).await;
    } else {
        ring::reduce_scatter(subgroup, part, output, fold).await;
    }
}

async fn all_gather<'a>(
    subgroup: Subgroup<'_, impl Tagged>,
    input: Buffer<'a>,
    part: impl Fn(usize) -> Buffer<'a>,
) {
    let total: usize = (0..subgroup.size()).map(|rank| part(rank).len()).sum();
    if total <= SHORT && subgroup.size() > 3 {
        bruck::all_gather(subgroup, input, part).await;
    } else {
        ring::all_gather(subgroup, input, part).await;
    }
}

/// One of `size` near-equal slices of a buffer. They end on cache lines, so elements stay whole.
fn slice(buffer: Buffer<'_>, nth: usize, size: usize) -> Buffer<'_> {
    let width = buffer.len().div_ceil(size).next_multiple_of(64);
    buffer.window(nth * width, width)
}
