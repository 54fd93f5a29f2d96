//! The memory that libucc is shown in place of the caller's.

use ucc_sys::ucc::*;

use super::reduction::Reduction;
use crate::memory::buffer::{Buffer, MemoryKind};

/// How libucc wants one side of a request described.
#[derive(Clone, Copy)]
pub(super) enum Layout {
    Whole,
    /// Part by part, with counts and displacements of this many bits.
    Parts32,
    Parts64,
}

pub(super) fn describe_whole(
    start: *mut u8,
    bytes: usize,
    reduction: Reduction,
) -> ucc_coll_buffer_union {
    let (buffer, count) = (start.cast(), (bytes / reduction.element_size) as u64);
    let mut described = ucc_coll_buffer_union { info_v: Default::default() };
    described.info = ucc_coll_buffer_info_t {
        buffer,
        count,
        datatype: reduction.datatype,
        mem_type: UCC_MEMORY_TYPE_HOST,
    };
    described
}

/// One side of a request: parts that lie end to end, and their description for libucc.
#[derive(Default)]
pub(super) struct Staging {
    /// Words, because libucc's reductions need aligned elements.
    words: Vec<u64>,
    counts: Vec<ucc_count_t>,
    displacements: Vec<ucc_aint_t>,
    /// The counts and then the displacements, for [`Layout::Parts32`].
    narrow: Vec<u32>,
    bytes: usize,
    reduction: Reduction,
}

impl Staging {
    /// Makes room for parts of these sizes in bytes.
    pub(super) fn arrange(
        &mut self,
        lens: impl Iterator<Item = usize>,
        reduction: Reduction,
    ) -> Result<(), std::collections::TryReserveError> {
        self.reduction = reduction;
        self.counts.clear();
        self.displacements.clear();
        let mut end = 0;
        for len in lens {
            self.counts.push((len / reduction.element_size) as u64);
            self.displacements.push((end / reduction.element_size) as u64);
            end += len;
        }
        self.bytes = end;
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

    /// Valid until the next `arrange`.
    pub(super) fn describe(&mut self, layout: Layout) -> ucc_coll_buffer_union {
        let start = self.words.as_mut_ptr();
        let (counts, displacements) = match layout {
            Layout::Whole => return describe_whole(start.cast(), self.bytes, self.reduction),
            Layout::Parts64 => (self.counts.as_mut_ptr(), self.displacements.as_mut_ptr()),
            Layout::Parts32 => {
                let narrow = |&wide: &u64| u32::try_from(wide).expect("a chunk is below 4 GiB");
                self.narrow = self.counts.iter().chain(&self.displacements).map(narrow).collect();
                let counts = self.narrow.as_mut_ptr();
                (counts.cast(), counts.wrapping_add(self.counts.len()).cast())
            }
        };
        let (buffer, datatype, mem_type) =
            (start.cast(), self.reduction.datatype, UCC_MEMORY_TYPE_HOST);
        let info_v = ucc_coll_buffer_info_v_t { buffer, counts, displacements, datatype, mem_type };
        ucc_coll_buffer_union { info_v }
    }
}
