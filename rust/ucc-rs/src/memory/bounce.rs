//! Reusable memory of the engine's own, for data on its way between hosts.
//!
//! UCX and libucc cannot cancel a transfer with a stopped peer. So they are given no address in the
//! user's memory to write to, only bounce buffers, which they keep if the call fails.

use parking_lot::Mutex;
use rustix::io::Errno;

use super::buffer::{Buffer, Scratch};
use crate::base::error::Error;

/// Reuse spares the page faults of fresh memory, and RDMA's registration of it.
const MOST_KEPT: usize = 64 << 20;
const SMALLEST: usize = 256;

struct Pool {
    /// By the logarithm of their size. The last freed comes first, as it is likeliest in cache.
    free: [Vec<Scratch>; usize::BITS as usize],
    bytes: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool::EMPTY);

impl Pool {
    const EMPTY: Self = Self { free: [const { Vec::new() }; usize::BITS as usize], bytes: 0 };
}

pub(crate) struct BounceBuffer {
    memory: Option<Scratch>,
    len: usize,
}

impl BounceBuffer {
    /// Its content is unspecified. With no memory left, this unwinds with an [`Error`], which the
    /// lane turns into the team's failure.
    pub(crate) fn new(len: usize) -> Self {
        // A message's header should not push a power of two into the next class.
        let class = len.saturating_sub(SMALLEST).max(1).next_power_of_two();
        let kept = {
            let mut pool = POOL.lock();
            let kept = pool.free[class.ilog2() as usize].pop();
            pool.bytes -= kept.as_ref().map_or(0, |memory| memory.buffer().len());
            kept
        };
        let memory = kept.unwrap_or_else(|| {
            let mut bytes = Vec::new();
            if bytes.try_reserve_exact(class + SMALLEST).is_err() {
                std::panic::resume_unwind(Box::new(Error::os("allocate a buffer", Errno::NOMEM)));
            }
            bytes.resize(class + SMALLEST, 0);
            Scratch::new(bytes)
        });
        Self { memory: Some(memory), len }
    }

    pub(crate) fn copy_of(data: Buffer<'_>) -> Self {
        let bounce = Self::new(data.len());
        bounce.buffer().copy_from(data);
        bounce
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        let bounce = Self::new(bytes.len());
        bounce.buffer().write(bytes);
        bounce
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub(crate) fn buffer(&self) -> Buffer<'_> {
        self.memory.as_ref().map_or(Buffer::EMPTY, |memory| memory.buffer().part(0, self.len))
    }

    /// Returns the memory that is kept for reuse to the system.
    pub(crate) fn free_pool() {
        *POOL.lock() = Pool::EMPTY;
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else { return };
        let (len, mut pool) = (memory.buffer().len(), POOL.lock());
        if pool.bytes + len <= MOST_KEPT {
            pool.bytes += len;
            pool.free[(len - SMALLEST).ilog2() as usize].push(memory);
        }
    }
}
