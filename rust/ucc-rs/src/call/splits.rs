//! Divides one tensor into a part for each rank.

use crate::memory::buffer::{Buffer, Buffers};

/// Checks the split sizes of `all_to_all_single`'s tensor `name`, and turns them from rows into
/// elements. No sizes at all stand for equal parts. Returns the elements of the part of `rank`.
pub fn count_splits(
    name: &str,
    rows: i64,
    elements: i64,
    splits: &mut [i64],
    rank: usize,
    ranks: usize,
) -> Result<i64, String> {
    let refuse = |reason| Err(format!("`{name}_split_sizes` {reason}"));
    match splits.len() {
        0 if rows % ranks as i64 == 0 => return Ok(elements / ranks as i64),
        0 => {
            let fact = format!("`{name}` has {rows} rows, which do not divide among {ranks} ranks");
            return Err(format!("{fact}. Pad it, or pass `{name}_split_sizes`."));
        }
        len if len != ranks => {
            let fact = format!("has length {len}, but the group has {ranks} ranks");
            return refuse(format!("{fact}. Pass one entry for each rank."));
        }
        _ => {}
    }
    // Stopping at the first size that is too large keeps the sum from overflowing.
    let mut left = rows;
    for &split in &*splits {
        match split {
            _ if left < 0 => break,
            ..0 => return refuse(format!("holds {split}. Pass sizes that are not negative.")),
            _ => left -= split,
        }
    }
    if left != 0 {
        return refuse(format!("is {splits:?}. It must add up to the {rows} rows of `{name}`."));
    }
    let row = elements.checked_div(rows).unwrap_or(0);
    splits.iter_mut().for_each(|split| *split *= row);
    Ok(splits[rank])
}

/// Each rank's part of `whole`: `counts[rank]` elements, or an equal share if there are no counts.
pub fn split_buffer<'a>(
    whole: Buffer<'a>,
    element_size: usize,
    counts: &[i64],
    ranks: usize,
) -> Buffers<'a> {
    let (share, mut end) = (whole.len() / ranks, 0);
    let part = |rank| {
        let len = counts.get(rank).map_or(share, |&count| count as usize * element_size);
        end += len;
        whole.part(end - len, len)
    };
    (0..ranks).map(part).collect()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::{count_splits, split_buffer};
    use crate::memory::buffer::Scratch;

    #[test]
    fn each_part_holds_exactly_the_rows_that_its_rank_was_given() {
        for seed in 0..2000 {
            let mut rng = Rng::with_seed(seed);
            let (ranks, width, size) = (rng.usize(1..9), rng.usize(..4), 1 << rng.usize(..4));
            let (is_even, share) = (rng.bool(), rng.usize(..4));
            let rows =
                Vec::from_iter((0..ranks).map(|_| if is_even { share } else { rng.usize(..4) }));
            let owner_of_byte =
                Vec::from_iter((0..ranks).flat_map(|rank| vec![rank; rows[rank] * width * size]));

            let total = rows.iter().sum::<usize>() as i64;
            let mut counts = Vec::from_iter(rows.iter().filter(|_| !is_even).map(|&n| n as i64));
            let rank = rng.usize(..ranks);
            let own = count_splits("input", total, total * width as i64, &mut counts, rank, ranks);
            assert_eq!(own, Ok((rows[rank] * width) as i64), "seed {seed}");
            let mut found = vec![usize::MAX; owner_of_byte.len()];
            let scratch = Scratch::new(vec![0; found.len()]);
            let whole = scratch.buffer();
            let parts = split_buffer(whole, size, &counts, ranks);
            assert_eq!(parts.len(), ranks, "seed {seed}");
            for (rank, part) in parts.iter().enumerate() {
                found[part.as_ptr().addr() - whole.as_ptr().addr()..][..part.len()].fill(rank);
            }
            assert_eq!(found, owner_of_byte, "seed {seed}");
        }
    }

    #[test]
    fn bad_split_sizes_are_named_with_what_to_do() {
        let error = |splits: &[i64]| count_splits("output", 4, 8, &mut splits.to_vec(), 0, 3);
        for (splits, expected) in [
            (
                &[][..],
                "`output` has 4 rows, which do not divide among 3 ranks. Pad it, or pass \
                 `output_split_sizes`.",
            ),
            (
                &[2, 2],
                "`output_split_sizes` has length 2, but the group has 3 ranks. Pass one entry for \
                 each rank.",
            ),
            (&[3, -1, 2], "`output_split_sizes` holds -1. Pass sizes that are not negative."),
            (
                &[1, 1, 1],
                "`output_split_sizes` is [1, 1, 1]. It must add up to the 4 rows of `output`.",
            ),
            (
                &[5, -1, 0],
                "`output_split_sizes` is [5, -1, 0]. It must add up to the 4 rows of `output`.",
            ),
        ] {
            assert_eq!(error(splits), Err(expected.to_owned()));
        }
        assert!(error(&[i64::MAX, i64::MAX, 6]).is_err(), "that sum wraps around to 4");
    }
}
