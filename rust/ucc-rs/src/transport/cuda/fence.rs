//! Points on a stream that the host can test without the driver.
//!
//! Querying an event blocks while another thread holds the driver's lock, and that thread may be
//! waiting for a kernel that waits for our data. So the stream itself writes a counter into pinned
//! memory. It does so by a copy from a table of constants, which every vendor's device can do.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use crate::memory::buffer::{Buffer, MemoryKind};
use crate::memory::stream::{Allocation, DeviceResult, Stream};

/// The counter's modulus. At most half as many fences are pending, so that it is never ambiguous.
const VALUES: u64 = 4096;
const WORD: usize = size_of::<u32>();

/// Makes the fences of one stream.
pub(crate) struct Fences {
    counter: Arc<Counter>,
    /// The values of the counter, on the device. Its lock keeps fences in the stream's order.
    table: Mutex<Allocation>,
}

struct Counter {
    word: Allocation,
    queued: AtomicU64,
}

#[derive(Clone)]
pub(crate) struct Fence(Arc<Counter>, u64);

impl Counter {
    /// How many fences the stream has passed.
    fn passed(&self) -> u64 {
        // SAFETY: the word is aligned and lives as long as `self`, and a device stores it whole.
        let word = unsafe { AtomicU32::from_ptr(self.word.buffer().as_ptr().cast()) }.load(SeqCst);
        let queued = self.queued.load(SeqCst);
        queued - (queued - u64::from(word)) % VALUES
    }
}

impl Fences {
    pub(crate) fn new(
        stream: &dyn Stream,
        allocate: impl Fn(MemoryKind, usize) -> DeviceResult<Allocation>,
    ) -> DeviceResult<Self> {
        let values = Vec::from_iter(0..VALUES as u32);
        let len = values.as_bytes().len();
        let (pinned, table) =
            (allocate(MemoryKind::Pinned, len)?, allocate(MemoryKind::Device, len)?);
        pinned.buffer().write(&*values);
        stream.copy(table.buffer(), pinned.buffer())?;
        let counter = Counter { word: pinned.part(0, WORD), queued: AtomicU64::new(0) };
        Ok(Self { counter: Arc::new(counter), table: Mutex::new(table) })
    }

    /// Asks `question` about some memory of the stream's device.
    pub(super) fn with_sample<T>(&self, question: impl FnOnce(Buffer<'_>) -> T) -> T {
        let table = self.table.lock().clone();
        question(table.buffer())
    }

    /// Queues a fence behind all that `stream` has. It calls the driver.
    pub(crate) fn queue(&self, stream: &dyn Stream) -> DeviceResult<Fence> {
        let (table, counter) = (self.table.lock(), &self.counter);
        while counter.queued.load(SeqCst) - counter.passed() >= VALUES / 2 {
            std::thread::sleep(Duration::from_micros(100));
        }
        let number = counter.queued.fetch_add(1, SeqCst) + 1;
        let value = table.buffer().part((number % VALUES) as usize * WORD, WORD);
        stream.copy(counter.word.buffer(), value)?;
        Ok(Fence(counter.clone(), number))
    }
}

impl Fence {
    /// Whether the device has done all that was queued before it.
    pub(crate) fn is_passed(&self) -> bool {
        self.0.passed() >= self.1
    }
}
