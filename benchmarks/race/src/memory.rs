//! The buffers of a timed call.

use std::slice;

use ucc_rs::engine::SharedMemory;

/// The alignment that PyTorch gives its tensors.
const ALIGNMENT: usize = 64;

pub enum Memory {
    Ordinary(Vec<u8>),
    Shared(SharedMemory, usize),
}

impl Memory {
    pub fn new(bytes: usize, is_shared: bool) -> Self {
        match is_shared.then(|| SharedMemory::allocate(bytes, false)).flatten() {
            Some(memory) => Self::Shared(memory, bytes),
            None => Self::Ordinary(vec![1; bytes + ALIGNMENT]),
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Ordinary(bytes) => {
                let (start, len) = (bytes.as_ptr().align_offset(ALIGNMENT), bytes.len());
                &mut bytes[start..][..len - ALIGNMENT]
            }
            // SAFETY: the memory is that long and initialised, and `self` is borrowed with it.
            Self::Shared(memory, len) => unsafe {
                slice::from_raw_parts_mut(memory.as_ptr(), *len)
            },
        }
    }
}
