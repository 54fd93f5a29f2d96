//! The counts of traffic that `describe` reports.

use std::ops::Add;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Traffic {
    pub(crate) calls: u64,
    pub(crate) bytes: u64,
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, bytes: self.bytes + other.bytes }
    }
}

/// Counts the calls that this rank has made on a route, and the size of their buffers.
#[derive(Default)]
pub(crate) struct TrafficCounter {
    calls: AtomicU64,
    bytes: AtomicU64,
}

impl TrafficCounter {
    pub(crate) fn count(&self, bytes: usize) {
        self.calls.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }

    /// The same, faster, for a counter that only the holder of one lock adds to.
    #[inline]
    pub(crate) fn count_alone(&self, bytes: usize) {
        self.calls.store(self.calls.load(Relaxed) + 1, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + bytes as u64, Relaxed);
    }

    pub(crate) fn read(&self) -> Traffic {
        Traffic { calls: self.calls.load(Relaxed), bytes: self.bytes.load(Relaxed) }
    }
}
