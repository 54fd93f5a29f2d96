//! Recursive doubling: a reduction of a short buffer, or an all-reduce of any between two ranks.
//!
//! `log2(size)` steps, in each of which a rank sends the whole buffer. Two steps more if the size
//! is not a power of two: the extra ranks first hand their input to a neighbour, and last get the
//! result from it.

use super::subgroup::{Subgroup, concat};
use crate::call::lower::{Kind, Lowered};
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// A reduce or a reduce-scatter is an all-reduce of its packed inputs, of which a rank keeps its part.
pub(super) async fn run(group: Subgroup<'_, impl Tagged>, step: &Lowered<'_>) {
    if step.kind == Kind::AllReduce {
        return all_reduce(group, step, step.input(), step.output()).await;
    }
    let packed = concat(step.inputs);
    all_reduce(group, step, packed.buffer(), packed.buffer()).await;
    let parts = packed.buffer().split(step.inputs.iter().map(|input| input.len()));
    step.output().copy_from(parts[if step.kind.scatters() { step.rank } else { 0 }]);
}

async fn all_reduce<'a>(
    group: Subgroup<'_, impl Tagged>,
    step: &Lowered<'_>,
    input: Buffer<'a>,
    output: Buffer<'a>,
) {
    let (rank, pow2) = (step.rank, 1 << step.size.ilog2());
    let extra = step.size - pow2;
    let is_paired = rank < 2 * extra;
    if is_paired && rank % 2 == 0 {
        group.send(rank + 1, input).await;
        return group.recv(rank + 1, output).await;
    }
    // Both sides of a step add the lower rank's term first, so they compute the same bits.
    let add = |peer: usize, mine: Buffer<'a>, is_last: bool| {
        let kernel = if is_last { step.kernel() } else { step.partial().kernel() };
        move |offset, theirs: Buffer<'_>| {
            let mine = mine.part(offset, theirs.len());
            let terms = if peer < rank { [theirs, mine] } else { [mine, theirs] };
            output.part(offset, theirs.len()).reduce(kernel, None, terms.into_iter());
        }
    };
    let mut mine = input;
    if is_paired {
        let add = add(rank - 1, mine, false);
        group.sendrecv_with((rank - 1, Buffer::EMPTY), (rank - 1, input.len()), add).await;
        mine = output;
    }
    // The ranks that remain, numbered from 0 to `pow2`.
    let index = if is_paired { rank / 2 } else { rank - extra };
    for bit in (0..pow2.ilog2()).map(|step| 1 << step) {
        let other = index ^ bit;
        let peer = if other < extra { 2 * other + 1 } else { other + extra };
        let add = add(peer, mine, 2 * bit == pow2);
        group.sendrecv_with((peer, mine), (peer, input.len()), add).await;
        mine = output;
    }
    if is_paired {
        group.send(rank - 1, output).await;
    }
}
