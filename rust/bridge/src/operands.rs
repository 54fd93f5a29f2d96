//! The engine's checks of a call's tensors, with plain arguments and no panics.

use std::slice::from_raw_parts_mut;

use smallvec::SmallVec;
use ucc_rs::engine::{self, OverlapError, inputs_to_stage};

use crate::convert::slice;
use crate::ffi::{Operand, Splits};
use crate::panic::catch_panic;

/// Sets `is_staged` on each input that an output would overwrite. Returns the index of an output
/// that overlaps itself or another, or -1.
///
/// # Safety
///
/// `first` must point to `len` operands, each with as many sizes and strides as dimensions.
pub unsafe fn find_overlaps(first: *mut Operand, len: usize, rank: usize) -> Result<i64, String> {
    let convert = |each: &Operand| {
        let Operand { address, element_size, dims, is_output, is_staged, step, parts, .. } = *each;
        // SAFETY: the caller vouches for the arrays.
        let (sizes, strides) = unsafe { (slice(each.sizes, dims), slice(each.strides, dims)) };
        engine::Operand { address, element_size, sizes, strides, is_output, is_staged, step, parts }
    };
    // SAFETY: the caller vouches for the array.
    let operands = unsafe { from_raw_parts_mut(first, len) };
    let converted: SmallVec<[_; 4]> = operands.iter().map(convert).collect();
    match catch_panic(|| inputs_to_stage(&converted, rank))? {
        Ok(inputs) => inputs.into_iter().for_each(|input| operands[input].is_staged = true),
        Err(OverlapError::Output(index)) => return Ok(index as i64),
        Err(OverlapError::OutOfMemory) => return Err("out of memory in the overlap check".into()),
    }
    Ok(-1)
}

/// # Safety
///
/// `splits.sizes` must point to `splits.len` values, which this overwrites.
pub unsafe fn count_splits(splits: &Splits, rank: usize, ranks: usize) -> Result<i64, String> {
    let Splits { is_output, rows, elements, sizes, len } = *splits;
    // SAFETY: the caller vouches for the array, which is not null if it has any value.
    let sizes = if len == 0 { &mut [] } else { unsafe { from_raw_parts_mut(sizes, len) } };
    let name = if is_output { "output" } else { "input" };
    catch_panic(|| engine::count_splits(name, rows, elements, sizes, rank, ranks))?
}
