//! Out-of-band all-gather and start barrier over a mapped file, so that the timing loop does not
//! depend on the library that it times.

use std::cell::Cell;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{hint, slice};

use memmap2::MmapRaw;
use rustix::time::{ClockId, clock_gettime};

use crate::Result;

/// Each rank has two slots, used in turn. Each starts with the number of its round.
const SLOT: usize = 64 << 10;
const HEADER: usize = 8;

/// How long after the last rank is ready the call starts, in nanoseconds. All ranks know by then.
const LEAD_NS: u64 = 2_000;

pub struct Oob {
    pub rank: usize,
    pub size: usize,
    slots: MmapRaw,
    round: Cell<u64>,
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Oob {
    pub fn open(path: &Path, rank: usize, size: usize) -> Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len((2 * size * SLOT) as u64)?;
        Ok(Self { rank, size, slots: MmapRaw::map_raw(&file)?, round: Cell::new(0) })
    }

    /// Shows `mine` to every rank, and hands each rank's to `read` in rank order.
    pub fn all_gather(&self, mine: &[u8], mut read: impl FnMut(&[u8])) {
        assert!(HEADER + mine.len() <= SLOT);
        let round = self.round.get() + 1;
        self.round.set(round);
        let slot = |rank: usize| {
            self.slots.as_mut_ptr().wrapping_add((2 * rank + round as usize % 2) * SLOT)
        };
        // SAFETY: the slots are mapped and aligned. A rank writes one again only after the next
        // round, which every rank enters only when it has read this one.
        unsafe {
            slot(self.rank).add(HEADER).copy_from(mine.as_ptr(), mine.len());
            AtomicU64::from_ptr(slot(self.rank).cast()).store(round, Ordering::Release);
            for rank in 0..self.size {
                while AtomicU64::from_ptr(slot(rank).cast()).load(Ordering::Acquire) != round {
                    hint::spin_loop();
                }
                read(slice::from_raw_parts(slot(rank).add(HEADER), mine.len()));
            }
        }
    }

    pub fn max(&self, mine: u64) -> u64 {
        let mut max = 0;
        self.all_gather(&mine.to_ne_bytes(), |bytes| {
            max = max.max(u64::from_ne_bytes(bytes.try_into().expect("eight bytes")));
        });
        max
    }

    /// Returns at the same instant on every rank.
    pub fn start_barrier(&self) {
        let start = self.max(now()) + LEAD_NS;
        while now() < start {}
    }
}
