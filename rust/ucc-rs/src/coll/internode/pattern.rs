//! Who exchanges with whom in the `ceil(log2(size))` steps of the logarithmic algorithms.
//!
//! In step `k` every rank sends to the rank `skip(k)` ahead of it. The skips come from halving the
//! size and rounding up: 1, 2, 3, 6 for 11 ranks. This is a circulant graph, and no size costs an
//! extra step. For a power of two, "ahead" is an exclusive or, so that ranks exchange in pairs.

use std::ops::Range;

#[derive(Clone, Copy)]
pub(super) struct Pattern {
    pub(super) size: usize,
    pub(super) steps: usize,
}

impl Pattern {
    pub(super) fn new(size: usize) -> Self {
        Self { size, steps: size.next_power_of_two().ilog2() as usize }
    }

    pub(super) fn is_hypercube(self) -> bool {
        self.size.is_power_of_two()
    }

    /// Also the number of ranks that a rank has heard from before this step, itself included.
    pub(super) fn skip(self, step: usize) -> usize {
        ((self.size - 1) >> (self.steps - step)) + 1
    }

    /// How many more ranks it hears from in this step: the skip, or one fewer.
    pub(super) fn gain(self, step: usize) -> usize {
        self.skip(step + 1) - self.skip(step)
    }

    pub(super) fn ahead(self, rank: usize, distance: usize) -> usize {
        if self.is_hypercube() { rank ^ distance } else { (rank + distance) % self.size }
    }

    pub(super) fn behind(self, rank: usize, distance: usize) -> usize {
        if self.is_hypercube() {
            rank ^ distance
        } else {
            (rank + self.size - distance) % self.size
        }
    }

    /// The ranks less than `len` behind `rank`, ascending. On a hypercube `len` is a skip.
    pub(super) fn window(self, rank: usize, len: usize) -> [Range<usize>; 2] {
        match len {
            _ if len >= self.size => [0..self.size, 0..0],
            _ if self.is_hypercube() => [rank / len * len..(rank / len + 1) * len, 0..0],
            _ if len <= rank + 1 => [rank + 1 - len..rank + 1, 0..0],
            _ => [0..rank + 1, self.size + rank + 1 - len..self.size],
        }
    }

    /// For each distance, the steps whose skips add up to it, as bits. The larger skips are
    /// preferred, so a route without its first step is the route of the distance that remains.
    pub(super) fn routes(self) -> Vec<u32> {
        let mut routes = vec![0; self.size];
        for step in 0..self.steps {
            let (known, new) = routes.split_at_mut(self.skip(step));
            new.iter_mut()
                .zip(&known[..self.gain(step)])
                .for_each(|(new, rest)| *new = rest | 1 << step);
        }
        routes
    }
}
