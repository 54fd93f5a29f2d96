//! Writes bulk data that another core will read, by whichever of two ways is faster just now.
//!
//! A store must first take its line back from the core that read it last. A writer can do that
//! for its next copy while the reader is busy with this one. But between AMD cores that share no
//! L3 it is so slow that data arrives almost three times sooner through memory. In a virtual
//! machine the cores' positions are hidden and can change, so the writer times its own copies.

use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::copy::SHORTEST_TIMED;
use crate::base::tuner::{Choice, Tuner, Tuning};

/// Reading from memory costs the reader too, so streaming must win clearly.
const TUNING: Tuning = Tuning { margin: 1.6, time_every: 4 };

#[derive(Clone, Copy, Default)]
pub(crate) struct OneWayCopy {
    tuner: Tuner,
    /// The alternative is to stream.
    last: Choice,
    /// The time and the bytes of the last copy, if it was timed.
    measured: (Duration, usize),
}

impl OneWayCopy {
    /// Fills `target` from the start of `source`. [`Self::prepare`] follows.
    #[inline]
    pub(crate) fn copy(&mut self, target: Buffer<'_>, source: Buffer<'_>) {
        let is_long = target.len() >= SHORTEST_TIMED;
        self.last = if is_long { self.tuner.choose(TUNING) } else { Choice::default() };
        let start = self.last.is_timed.then(Instant::now);
        if self.last.is_alternative { target.past_cache() } else { target }.copy_from(source);
        if let Some(start) = start {
            self.measured = (start.elapsed(), target.len());
        }
    }

    /// The last copy is published. The next will probably go to `next`, which nobody reads now.
    #[inline]
    pub(crate) fn prepare(&mut self, next: Buffer<'_>) {
        let start = self.last.is_timed.then(Instant::now);
        if !self.last.is_alternative {
            next.expect_write();
        }
        if let Some(start) = start {
            self.tuner.note(self.last, self.measured.0 + start.elapsed(), self.measured.1);
        }
    }
}
