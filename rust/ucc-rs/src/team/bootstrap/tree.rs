//! The binary tree along which a team forms, with rank 0 above its root.
//!
//! It is laid out in order. So a subtree is a range of ranks, and neighbours are a power of two
//! apart, which is where the algorithms connect too.

/// Ascending. `rank` must be less than `size`.
pub(super) fn children(rank: usize, size: usize) -> Vec<usize> {
    let reach = if rank == 0 { usize::MAX } else { lowest_bit(rank) / 2 };
    let left = (rank > 0 && reach > 0).then(|| rank - reach);
    let right = reach.min(size - 1 - rank).checked_ilog2().map(|bit| rank + (1 << bit));
    left.into_iter().chain(right).collect()
}

pub(super) fn parent(rank: usize, size: usize) -> Option<usize> {
    let bit = Some(rank).filter(|&rank| rank > 0).map(lowest_bit)?;
    let is_left_child = (rank / bit) & 2 == 0 && size - rank > bit;
    Some(if is_left_child { rank + bit } else { rank - bit })
}

pub(super) fn neighbours(rank: usize, size: usize) -> Vec<usize> {
    parent(rank, size).into_iter().chain(children(rank, size)).collect()
}

fn lowest_bit(rank: usize) -> usize {
    1 << rank.trailing_zeros()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The subtree's ranks in order, and its height.
    fn walk(rank: usize, size: usize) -> (Vec<usize>, u32) {
        let (mut before, mut after, mut height) = (Vec::new(), Vec::new(), 0);
        for child in children(rank, size) {
            assert_eq!(parent(child, size), Some(rank));
            assert!(child.abs_diff(rank).is_power_of_two());
            let (ranks, below) = walk(child, size);
            if child < rank { &mut before } else { &mut after }.extend(ranks);
            height = height.max(below + 1);
        }
        ([before, vec![rank], after].concat(), height)
    }

    #[test]
    fn every_tree_holds_each_rank_once_and_in_order_and_is_low() {
        for size in 1..300 {
            let (ranks, height) = walk(0, size);
            assert_eq!(ranks, Vec::from_iter(0..size));
            assert!(height <= size.next_power_of_two().ilog2());
        }
    }
}
