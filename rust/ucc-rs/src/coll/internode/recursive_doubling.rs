//! Recursive doubling: all-reduce of a short buffer, or of any buffer between two ranks.
//!
//! `log2(size)` steps, in each of which a rank sends the whole buffer. Two steps more if the size
//! is not a power of two: the surplus ranks first hand their part to a neighbour, and last get the
//! result from it.

use super::subgroup::Subgroup;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// Combines every rank's `input` into every rank's `output`. There are at least two ranks.
///
/// `merge(target, lower, upper, is_last)` gets its operands in rank order, so both sides of a step
/// compute the same bits.
pub(super) async fn all_reduce<'a>(
    subgroup: Subgroup<'_, impl Tagged>,
    input: Buffer<'a>,
    output: Buffer<'a>,
    merge: impl Fn(Buffer<'_>, Buffer<'_>, Buffer<'_>, bool),
) {
    let (rank, players) = (subgroup.rank, 1 << subgroup.size().ilog2());
    let surplus = subgroup.size() - players;
    let is_paired = rank < 2 * surplus;
    if is_paired && rank % 2 == 0 {
        subgroup.send(rank + 1, input).await;
        return subgroup.receive(rank + 1, output).await;
    }
    let merge_from = |peer: usize, mine: Buffer<'a>, is_last: bool| {
        let merge = &merge;
        move |offset, theirs: Buffer| {
            let (target, mine) =
                (output.part(offset, theirs.len()), mine.part(offset, theirs.len()));
            let (lower, upper) = if peer < rank { (theirs, mine) } else { (mine, theirs) };
            merge(target, lower, upper, is_last);
        }
    };
    let mut mine = input;
    if is_paired {
        let sink = merge_from(rank - 1, mine, false);
        subgroup.sendrecv_with((rank - 1, Buffer::EMPTY), (rank - 1, input.len()), sink).await;
        mine = output;
    }
    let player = if is_paired { rank / 2 } else { rank - surplus };
    for bit in (0..players.ilog2()).map(|step| 1 << step) {
        let other = player ^ bit;
        let peer = if other < surplus { 2 * other + 1 } else { other + surplus };
        let sink = merge_from(peer, mine, 2 * bit == players);
        subgroup.sendrecv_with((peer, mine), (peer, input.len()), sink).await;
        mine = output;
    }
    if is_paired {
        subgroup.send(rank - 1, output).await;
    }
}
