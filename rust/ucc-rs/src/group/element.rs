//! The types that a group's slices may hold.

use half::{bf16, f16};

use crate::base::dtype::DType;
use crate::memory::buffer::{Buffer, Buffers, MemoryKind};

/// An integer of 8 to 64 bits, or a float of 16 to 64.
pub trait Element: Copy + sealed::Plain {}

mod sealed {
    /// It has no padding, and any bytes are a valid value.
    pub trait Plain {
        const DTYPE: super::DType;
    }
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        impl Element for $type {}

        impl sealed::Plain for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(u8: U8, u16: U16, u32: U32, u64: U64, i8: I8, i16: I16, i32: I32, i64: I64);
elements!(f16: F16, bf16: BF16, f32: F32, f64: F64);

/// For a call that does not write to it.
pub(super) fn read<T: Element>(values: &[T]) -> Buffer<'_> {
    // SAFETY: nothing writes to the slice while it is borrowed.
    unsafe { Buffer::new(MemoryKind::Host, values.as_ptr().cast_mut().cast(), size_of_val(values)) }
}

pub(super) fn written<T: Element>(values: &mut [T]) -> Buffer<'_> {
    // SAFETY: the borrow is exclusive, and any bytes are an element.
    unsafe { Buffer::new(MemoryKind::Host, values.as_mut_ptr().cast(), size_of_val(values)) }
}

pub(super) fn equal_parts(whole: Buffer<'_>, count: usize) -> Buffers<'_> {
    whole.split(std::iter::repeat_n(whole.len() / count, count))
}
