//! Who owns memory, and the [`buffer::Buffer`] through which the other layers borrow it.

pub(crate) mod bounce;
pub(crate) mod buffer;
mod copy;
pub(crate) mod intra_op;
pub(crate) mod loan;
pub(crate) mod one_way_copy;
pub(crate) mod segment;
pub(crate) mod shared_heap;
pub(crate) mod stream;
