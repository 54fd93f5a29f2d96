//! The memory that libucc is shown in place of the caller's.

use ucc_sys::ucc::*;

use super::reduction::Reduction;
use crate::memory::buffer::{Buffer, MemoryKind};

/// One side of a request: parts that lie end to end, and their description for libucc.
#[derive(Default)]
pub(super) struct Staging {
    /// Words, because libucc's reductions need aligned elements.
    words: Vec<u64>,
    counts: Vec<ucc_count_t>,
    displacements: Vec<ucc_aint_t>,
    datatype: ucc_datatype_t,
}

impl Staging {
    /// Makes room for parts of these sizes in bytes.
    pub(super) fn arrange(
        &mut self,
        lens: impl Iterator<Item = usize>,
        reduction: Reduction,
    ) -> Result<(), std::collections::TryReserveError> {
        self.datatype = reduction.datatype;
        self.counts.clear();
        self.displacements.clear();
        let mut end = 0;
        for len in lens {
            self.counts.push((len / reduction.element_size) as u64);
            self.displacements.push((end / reduction.element_size) as u64);
            end += len;
        }
        let words = end.div_ceil(size_of::<u64>()).max(self.words.len());
        self.words.try_reserve_exact(words - self.words.len())?;
        self.words.resize(words, 0);
        Ok(())
    }

    /// Turns the only part into `parts` parts that share its bytes.
    pub(super) fn repeat(&mut self, parts: usize) {
        self.counts.resize(parts, self.counts[0]);
        self.displacements.resize(parts, 0);
    }

    /// Copies `sources`, one after the other, to the start.
    pub(super) fn fill<'a>(&mut self, sources: impl Iterator<Item = Buffer<'a>>) {
        self.pair_with(sources).for_each(|(part, source)| part.copy_from(source));
    }

    /// Fills `targets`, one after the other, from the start.
    pub(super) fn drain<'a>(&mut self, targets: impl Iterator<Item = Buffer<'a>>) {
        self.pair_with(targets).for_each(|(part, target)| target.copy_from(part));
    }

    fn pair_with<'a>(
        &mut self,
        buffers: impl Iterator<Item = Buffer<'a>>,
    ) -> impl Iterator<Item = (Buffer<'_>, Buffer<'a>)> {
        let bytes = size_of_val(self.words.as_slice());
        // SAFETY: the words stay borrowed for as long as the parts.
        let whole = unsafe { Buffer::new(MemoryKind::Host, self.words.as_mut_ptr().cast(), bytes) };
        let mut end = 0;
        buffers.map(move |buffer| {
            end += buffer.len();
            (whole.part(end - buffer.len(), buffer.len()), buffer)
        })
    }

    /// Describes the parts one by one, or else as one buffer. Valid until the next `arrange`.
    pub(super) fn describe(&mut self, is_by_part: bool) -> ucc_coll_buffer_union {
        let (buffer, datatype) = (self.words.as_mut_ptr().cast(), self.datatype);
        let mem_type = UCC_MEMORY_TYPE_HOST;
        let mut described = ucc_coll_buffer_union { info_v: Default::default() };
        if is_by_part {
            let (counts, displacements) =
                (self.counts.as_mut_ptr(), self.displacements.as_mut_ptr());
            described.info_v =
                ucc_coll_buffer_info_v_t { buffer, counts, displacements, datatype, mem_type };
        } else {
            let count = self.counts.iter().sum();
            described.info = ucc_coll_buffer_info_t { buffer, count, datatype, mem_type };
        }
        described
    }
}
