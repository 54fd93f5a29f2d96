//! Writes bulk data that another core will read, by whichever of two ways is faster just now.
//!
//! Between AMD cores that share no L3, taking a line back from its reader is so slow that data
//! which flows one way arrives almost three times sooner through memory. Between cores that share
//! one, it takes half as long again. In a virtual machine the cores' positions are hidden and can
//! change, so the writer times its own copies.

use std::time::Instant;

use super::buffer::Buffer;
use super::copy;

/// A shorter copy is over too soon to be timed, or to earn back the fence of a streaming one.
const SHORTEST: usize = 16 << 10;

/// One copy in this many uses the slower method, so that a change is noticed.
const PROBE_EVERY: u32 = 32;

/// One copy in this many is timed. It divides [`PROBE_EVERY`].
const TIME_EVERY: u32 = 4;

/// Reading from memory costs the reader too, so streaming must win by this factor.
const MARGIN: f32 = 1.6;

#[derive(Clone, Copy, Default)]
pub(crate) struct AdaptiveCopy {
    copies: u32,
    /// Seconds per byte of the last two timed copies, through the cache and past it.
    costs: [[f32; 2]; 2],
}

impl AdaptiveCopy {
    /// Fills `target` from the start of `source`.
    #[inline]
    pub(crate) fn copy(&mut self, target: Buffer<'_>, source: Buffer<'_>) {
        if target.len() < SHORTEST || !copy::is_amd() {
            return target.copy_from(source);
        }
        let (streams, is_timed) = self.next();
        let start = is_timed.then(Instant::now);
        if streams { target.past_cache() } else { target }.copy_from(source);
        if let Some(start) = start {
            self.note(streams, start.elapsed().as_secs_f32() / target.len() as f32);
        }
    }

    /// Whether the next copy streams, and whether it is timed.
    fn next(&mut self) -> (bool, bool) {
        self.copies = self.copies.wrapping_add(1);
        // The better of two, since an interrupt can land in either.
        let [cached, streamed] = self.costs.map(|[a, b]| a.min(b));
        let streaming_wins = cached > MARGIN * streamed;
        let is_probe = self.copies.is_multiple_of(PROBE_EVERY);
        (streaming_wins != is_probe, self.copies.is_multiple_of(TIME_EVERY))
    }

    fn note(&mut self, streamed: bool, cost: f32) {
        let costs = &mut self.costs[usize::from(streamed)];
        *costs = [costs[1], cost];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 320 copies stream, once the copier has had 100 to settle.
    fn streamed(copier: &mut AdaptiveCopy, cached_cost: f32, streamed_cost: f32) -> usize {
        let mut copy = || {
            let (streams, is_timed) = copier.next();
            if is_timed {
                copier.note(streams, if streams { streamed_cost } else { cached_cost });
            }
            streams
        };
        (0..420).map(|_| copy()).skip(100).filter(|&streams| streams).count()
    }

    #[test]
    fn it_follows_the_cores_as_they_move_apart_and_together() {
        let mut copier = AdaptiveCopy::default();
        for _ in 0..2 {
            assert_eq!(streamed(&mut copier, 1.0, 1.3), 10);
            assert_eq!(streamed(&mut copier, 4.0, 1.3), 310);
        }
    }
}
