//! The agreement between hosts: the signatures are reduced along the [`Pattern`].
//!
//! Each step adds one header to a message. Its 80 bytes stand for all ranks that the sender has
//! heard from, and after the last step every rank has heard from all.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::pattern::Pattern;
use crate::coll::agree::{Summary, Verdict};
use crate::memory::buffer::Buffer;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    summary: Summary,
    /// The bytes of the step's data.
    len: u64,
    differs: u32,
    /// How many of [`Agreement::checksums`] follow.
    checksums: u32,
}

const WORD: usize = size_of::<u64>();

/// The most bytes that [`Agreement::write`] writes.
pub(super) const LONGEST_HEADER: usize = size_of::<Header>() + WORD * u32::BITS as usize;

/// What one rank knows of the calls of the ranks that it has heard from.
#[derive(Clone)]
pub(super) struct Agreement {
    /// With this rank's own signature.
    pub(super) summary: Summary,
    /// Whether any two of their signatures differ.
    pub(super) differs: bool,
    /// Entry `n` is the checksum of counts of the rank that lies `n` short of the farthest. Each
    /// must be added exactly once, so a step that gains one rank fewer than its skip takes the
    /// farthest out again. Trailing zeros are left out, so calls with even parts have no entries.
    checksums: Vec<u64>,
}

impl Agreement {
    pub(super) fn new(summary: Summary) -> Self {
        let checksums = Vec::from_iter(Some(summary.counts_checksum).filter(|&sum| sum != 0));
        Self { summary, differs: false, checksums }
    }

    /// Whether the call may yet turn out to run, or with `is_complete`, does.
    pub(super) fn may_run(&self, is_complete: bool) -> bool {
        let is_stopped = match is_complete {
            true => self.summary.verdict() != Verdict::Run,
            false => self.summary.signature.is_on_device(),
        };
        !self.differs && !is_stopped
    }

    /// The entries that this step and the later ones take out.
    fn sent_checksums(&self, pattern: Pattern, step: usize) -> &[u64] {
        let overlaps = (step..pattern.steps).filter(|&k| pattern.gain(k) < pattern.skip(k));
        &self.checksums[..overlaps.take(self.checksums.len()).count()]
    }

    pub(super) fn header_len(&self, pattern: Pattern, step: usize) -> usize {
        size_of::<Header>() + size_of_val(self.sent_checksums(pattern, step))
    }

    /// Starts `message` with the header of a step that sends `len` bytes.
    pub(super) fn write(&self, message: Buffer<'_>, pattern: Pattern, step: usize, len: usize) {
        let (summary, words) = (self.summary, self.sent_checksums(pattern, step));
        let (differs, checksums) = (self.differs.into(), words.len() as u32);
        message.write(&Header { summary, len: len as u64, differs, checksums });
        message.part(size_of::<Header>(), size_of_val(words)).write(words);
    }

    /// The length of the data that a message announces, and what follows its header.
    pub(super) fn open(message: Buffer<'_>) -> (usize, Buffer<'_>) {
        let Header { len, checksums, .. } = message.read();
        (len as usize, message.window(size_of::<Header>() + WORD * checksums as usize, usize::MAX))
    }

    /// Takes in the header that this step has received.
    pub(super) fn merge(&mut self, message: Buffer<'_>, pattern: Pattern, step: usize) {
        let Header { mut summary, differs, checksums, .. } = message.read();
        let theirs = |nth: usize| match nth < checksums as usize {
            true => message.part(size_of::<Header>() + WORD * nth, WORD).read(),
            false => 0u64,
        };
        let overlap = pattern.skip(step) - pattern.gain(step);
        if overlap == 1 {
            summary.counts_checksum = summary.counts_checksum.wrapping_sub(theirs(0));
        }
        self.differs |= differs != 0 || !self.summary.absorb(summary);
        if step + 1 < pattern.steps && (checksums > 0 || !self.checksums.is_empty()) {
            // The sender's ranks are now the farthest.
            let gained = (overlap..pattern.skip(step)).map(theirs);
            self.checksums = gained.chain(self.checksums.drain(..)).take(pattern.steps).collect();
            while self.checksums.pop_if(|sum| *sum == 0).is_some() {}
        }
    }
}
