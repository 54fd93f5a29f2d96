//! Another process's heap, as far as this one has mapped it.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::base::error::{Error, Result};
use crate::base::fork::PrivateFd;
use crate::memory::segment::Segment;
use crate::progress::task::backoff;

/// At this many mappings over all peers, one peer's are dropped, and made again when needed.
/// Linux allows a process 65,530.
const MOST_MAPPINGS: usize = 16 << 10;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub(crate) struct PeerHeap {
    /// Set when the owner first exports a buffer. `None` if the descriptor was lost on the way.
    file: OnceLock<Option<PrivateFd>>,
    blocks: Mutex<Blocks>,
}

#[derive(Default)]
struct Blocks {
    by_offset: BTreeMap<u64, Arc<Segment>>,
    /// How many mappings, and bytes in them, have been added since the last sweep or were kept by it.
    added: (usize, usize),
    kept: (usize, usize),
}

impl PeerHeap {
    pub(crate) fn receive(&self, file: Option<OwnedFd>) {
        self.file.get_or_init(|| file.map(PrivateFd::new));
    }

    /// The block at `offset`. The first call waits for the progress thread to receive the file.
    pub(crate) async fn map(&self, offset: u64, len: usize) -> Result<Arc<Segment>> {
        let mut since = None;
        loop {
            if let Some(mapping) = self.try_map(offset, len) {
                return mapping;
            }
            backoff(*since.get_or_insert_with(Instant::now)).await;
        }
    }

    /// The same, or `None` if the file is still on its way.
    pub(crate) fn try_map(&self, offset: u64, len: usize) -> Option<Result<Arc<Segment>>> {
        // The kernel drops a passed descriptor when the receiver has no room for it.
        let file = self.file.get()?.as_ref();
        let file = file.ok_or_else(|| Error::os("receive shared memory", Errno::MFILE));
        Some(file.and_then(|file| self.map_from(file, offset, len)))
    }

    fn map_from(&self, file: &PrivateFd, offset: u64, len: usize) -> Result<Arc<Segment>> {
        let mut blocks = self.blocks.lock();
        if let Some(mapping) = blocks.by_offset.get(&offset) {
            return Ok(mapping.clone());
        }
        blocks.sweep(file);
        let mapping = Arc::new(Segment::map_range(file, offset, len)?);
        blocks.added = (blocks.added.0 + 1, blocks.added.1 + len);
        if blocks.by_offset.insert(offset, mapping.clone()).is_none() {
            MAPPINGS.fetch_add(1, Relaxed);
        }
        Ok(mapping)
    }
}

impl Blocks {
    /// Unmaps what the owner has freed, whenever the mappings have doubled. They hold no memory,
    /// but do hold address space and page tables.
    fn sweep(&mut self, file: &PrivateFd) {
        let is_full = MAPPINGS.load(Relaxed) >= MOST_MAPPINGS;
        if is_full || self.added.0 > self.kept.0 || self.added.1 > self.kept.1 {
            let before = self.by_offset.len();
            let has_pages = |offset| seek(file, SeekFrom::Data(offset)) == Ok(offset);
            self.by_offset.retain(|&offset, _| !is_full && has_pages(offset));
            MAPPINGS.fetch_sub(before - self.by_offset.len(), Relaxed);
            let bytes = self.by_offset.values().map(|mapping| mapping.len()).sum();
            (self.added, self.kept) = ((0, 0), (self.by_offset.len(), bytes));
        }
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(self.by_offset.len(), Relaxed);
    }
}
