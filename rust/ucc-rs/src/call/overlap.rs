//! Finds the tensors of a call that share memory, so that its steps meet the rule of `Collective`.

use smallvec::SmallVec;

/// One tensor of a call. Only addresses are compared, so its memory may be a device's.
#[derive(Clone, Debug)]
pub struct Operand<'a> {
    /// The address of the first element.
    pub address: usize,
    /// The bytes of one element. A dense tensor may count as a single element with no dimensions.
    pub element_size: usize,
    /// The length of each dimension, which is positive.
    pub sizes: &'a [i64],
    /// The distance between neighbours along each dimension, in elements. None is negative.
    pub strides: &'a [i64],
    /// Whether the call writes it.
    pub is_output: bool,
    /// Whether the engine works on a copy of it, as it must if the tensor has dimensions.
    pub is_staged: bool,
    /// The index of its step.
    pub step: usize,
    /// It consists of so many equal parts, one of which is this rank's own. Zero if none is.
    pub parts: usize,
}

/// Why a call cannot run.
#[derive(Debug, PartialEq, Eq)]
pub enum OverlapError {
    /// The output with this index shares an element with itself or with another output.
    Output(usize),
    /// There was no memory for the check.
    OutOfMemory,
}

/// The indices of the inputs that an output would overwrite, and that must therefore be staged.
///
/// Outputs that only interleave, such as the columns of one matrix, are allowed.
pub fn inputs_to_stage(operands: &[Operand], rank: usize) -> Result<Vec<usize>, OverlapError> {
    let occupied = || operands.iter().enumerate().filter(|(_, operand)| operand.element_size > 0);
    let mut outputs: SmallVec<[_; 8]> = occupied().filter(|(_, each)| each.is_output).collect();
    outputs.sort_unstable_by_key(|&(index, output)| (output.address, index));
    // Outputs can share an element only within a cluster whose address ranges chain together.
    let mut end = 0;
    for cluster in outputs.chunk_by(|(_, left), (_, right)| {
        end = left.end().max(end);
        right.address < end
    }) {
        check_disjoint(cluster)?;
    }

    // Staged outputs are written only after every input has been read. The others are dense and
    // disjoint, and so sorted by their ends too.
    outputs.retain(|(_, output)| !output.is_staged);
    let is_overwritten = |input: &Operand| {
        let first = outputs.partition_point(|(_, output)| output.end() <= input.address);
        let mut hits = outputs[first..].iter().take_while(|(_, hit)| hit.address < input.end());
        hits.any(|(_, output)| input.parts == 0 || input.own_part(rank) != output.own_part(rank))
    };
    let inputs = occupied().filter(|(_, operand)| !operand.is_output && !operand.is_staged);
    Ok(inputs.filter(|(_, input)| is_overwritten(input)).map(|(index, _)| index).collect())
}

/// A distance in bytes, and how many times something is repeated at that distance.
type Axis = (usize, usize);

impl Operand<'_> {
    fn axes(&self) -> impl Iterator<Item = Axis> {
        let dimensions = self.strides.iter().zip(self.sizes).filter(|&(_, &size)| size > 1);
        dimensions.map(|(&stride, &size)| (stride as usize * self.element_size, size as usize))
    }

    /// The step, address and length of this rank's part of a dense tensor.
    fn own_part(&self, rank: usize) -> Option<(usize, usize, usize)> {
        let len = self.element_size.checked_div(self.parts)?;
        Some((self.step, self.address + rank % self.parts * len, len))
    }

    fn end(&self) -> usize {
        let last = self.axes().map(|(stride, count)| stride * (count - 1)).sum::<usize>();
        self.address + last + self.element_size
    }

    /// The longest run of adjacent bytes, and the axes along which it repeats, by rising stride.
    fn runs(&self) -> (usize, SmallVec<[Axis; 4]>) {
        let (mut run, mut axes) = (self.element_size, self.axes().collect::<SmallVec<[_; 4]>>());
        axes.sort_unstable();
        while axes.first().is_some_and(|&(stride, _)| stride == run) {
            run *= axes.remove(0).1;
        }
        (run, axes)
    }

    /// Whether each axis steps over all the smaller ones, as in any slice of a dense tensor.
    fn is_nested(&self) -> bool {
        let (run, axes) = self.runs();
        let grow = |extent, &(stride, count): &Axis| {
            (stride >= extent).then_some(extent + stride * (count - 1))
        };
        axes.iter().try_fold(run, grow).is_some()
    }
}

/// Names the first of these outputs, which are sorted by address, to land on covered memory.
///
/// The bitmap is as coarse as the layouts allow, so wide blocks cost one bit per row.
fn check_disjoint(outputs: &[(usize, &Operand)]) -> Result<(), OverlapError> {
    if matches!(outputs, [(_, only)] if only.sizes.is_empty() || only.is_nested()) {
        return Ok(());
    }
    let (start, mut end, mut grain) = (outputs[0].1.address, 0, 0);
    for (_, output) in outputs {
        let (run, axes) = output.runs();
        let distances = axes.iter().map(|axis| axis.0).chain([run, output.address - start]);
        (end, grain) = (output.end().max(end), distances.fold(grain, gcd));
    }
    let (mut bitmap, len) = (Vec::new(), ((end - start) / grain).div_ceil(8));
    bitmap.try_reserve_exact(len).map_err(|_| OverlapError::OutOfMemory)?;
    bitmap.resize(len, 0);
    let overlapping = outputs.iter().find(|(_, output)| {
        let (run, mut axes) = output.runs();
        axes.iter_mut().for_each(|(stride, _)| *stride /= grain);
        !cover(&mut bitmap, (output.address - start) / grain, run / grain, &axes)
    });
    overlapping.map_or(Ok(()), |&(index, _)| Err(OverlapError::Output(index)))
}

/// Sets `len` bits from `first`, repeated along `axes`. False at the first that was already set.
fn cover(bitmap: &mut [u8], first: usize, len: usize, axes: &[Axis]) -> bool {
    match axes.split_last() {
        Some((&(stride, count), inner)) => {
            (0..count).all(|index| cover(bitmap, first + index * stride, len, inner))
        }
        None => (first..first + len).all(|bit| {
            bitmap[bit / 8] ^= 1 << (bit % 8);
            bitmap[bit / 8] & 1 << (bit % 8) != 0
        }),
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use fastrand::Rng;

    use super::{Operand, OverlapError, inputs_to_stage};

    fn dense(address: usize, bytes: usize, is_output: bool) -> Operand<'static> {
        let (sizes, strides, element_size) = (&[], &[], bytes);
        Operand {
            address,
            element_size,
            sizes,
            strides,
            is_output,
            is_staged: false,
            step: 0,
            parts: 0,
        }
    }

    fn strided<'a>(address: usize, sizes: &'a [i64], strides: &'a [i64]) -> Operand<'a> {
        Operand { sizes, strides, is_staged: true, ..dense(address, 4, true) }
    }

    /// Every byte of every element, repeats included.
    fn bytes(operand: &Operand) -> Vec<usize> {
        let mut bytes = Vec::from_iter(operand.address..operand.address + operand.element_size);
        for (&size, &stride) in operand.sizes.iter().zip(operand.strides) {
            let step = stride as usize * operand.element_size;
            let moved = |index| bytes.iter().map(move |byte| byte + index * step);
            bytes = (0..size as usize).flat_map(moved).collect();
        }
        bytes
    }

    fn brute_force(operands: &[Operand], rank: usize) -> Result<Vec<usize>, OverlapError> {
        let (mut outputs, inputs): (Vec<_>, Vec<_>) =
            (0..operands.len()).partition(|&index| operands[index].is_output);
        outputs.sort_by_key(|&index| operands[index].address);
        let mut written = HashSet::new();
        for &index in &outputs {
            if !bytes(&operands[index]).into_iter().all(|byte| written.insert(byte)) {
                return Err(OverlapError::Output(index));
            }
        }
        let own_bytes = |operand: &Operand| match operand.parts {
            0 => None,
            1 => Some(bytes(operand)),
            _ => bytes(operand).chunks(operand.element_size / 2).nth(rank).map(<[_]>::to_vec),
        };
        let overwrites = |output: &Operand, input: &Operand| {
            !(output.is_staged || input.is_staged)
                && bytes(output).iter().any(|byte| bytes(input).contains(byte))
                && (input.step != output.step
                    || input.parts == 0
                    || own_bytes(input) != own_bytes(output))
        };
        let is_overwritten =
            |&input: &usize| outputs.iter().any(|&o| overwrites(&operands[o], &operands[input]));
        Ok(inputs.into_iter().filter(is_overwritten).collect())
    }

    #[test]
    fn random_layouts_give_what_comparing_every_byte_gives() {
        let (mut refused, mut staged, mut untouched) = (0, 0, 0);
        for seed in 0..20_000 {
            let mut rng = Rng::with_seed(seed);
            let layouts: Vec<(Vec<_>, Vec<_>)> = (0..rng.usize(1..6))
                .map(|_| {
                    let dimensions = rng.usize(..6).saturating_sub(2);
                    (0..dimensions).map(|_| (rng.i64(1..4), rng.i64(0..9))).unzip()
                })
                .collect();
            let (unit, rank) = (1 << rng.usize(..3), rng.usize(..2));
            let operands = Vec::from_iter(layouts.iter().map(|(sizes, strides)| {
                let address = 4096 + unit * rng.usize(..24);
                let count = if sizes.is_empty() { rng.usize(..9) } else { rng.usize(1..3) };
                Operand {
                    sizes,
                    strides,
                    is_staged: !sizes.is_empty() || rng.u8(..8) == 0,
                    step: rng.usize(..8) / 7,
                    parts: rng.usize(..=2 - unit * count % 2),
                    ..dense(address, unit * count, rng.bool())
                }
            }));
            let found = inputs_to_stage(&operands, rank);
            assert_eq!(found, brute_force(&operands, rank), "seed {seed}: {operands:?}");
            match found.as_deref() {
                Err(_) => refused += 1,
                Ok([]) => untouched += 1,
                Ok(_) => staged += 1,
            }
        }
        assert!(refused.min(staged).min(untouched) > 500, "{refused} {staged} {untouched}");
    }

    #[test]
    fn the_columns_of_a_matrix_may_be_outputs_but_not_one_column_twice() {
        let column = |index: usize| strided(64 + 4 * index, &[1000], &[3]);
        assert_eq!(inputs_to_stage(&[column(2), column(0), column(1)], 0), Ok(vec![]));
        let twice = [column(1), column(0), column(1)];
        assert_eq!(inputs_to_stage(&twice, 0), Err(OverlapError::Output(2)));
    }

    #[test]
    fn an_expanded_view_overlaps_itself() {
        assert_eq!(
            inputs_to_stage(&[strided(64, &[5, 2], &[1, 0])], 0),
            Err(OverlapError::Output(0))
        );
    }

    #[test]
    fn an_input_is_left_in_place_only_as_the_own_part_of_its_own_step() {
        let output = Operand { parts: 2, ..dense(64, 32, true) };
        for (step, address, expected) in [(0, 80, vec![]), (1, 80, vec![1]), (0, 64, vec![1])] {
            let input = Operand { step, parts: 1, ..dense(address, 16, false) };
            assert_eq!(inputs_to_stage(&[output.clone(), input], 1), Ok(expected));
        }
    }

    #[test]
    fn a_bitmap_that_cannot_be_allocated_is_an_error() {
        let huge = strided(64, &[2, 2], &[1 << 58, (1 << 58) + 1]);
        let operands = [huge, dense(65, 1, true)];
        assert_eq!(inputs_to_stage(&operands, 0), Err(OverlapError::OutOfMemory));
    }
}
