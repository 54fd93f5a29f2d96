//! Pipelined broadcast along the [`Pattern`], by Träff's round-optimal schedule.
//!
//! With `q = ceil(log2(size))`, going through the pattern `passes` times moves `(passes - 1) q + 1`
//! blocks, one each way in each step. No algorithm moves as many blocks in fewer steps. A single
//! pass is a binomial tree.
//!
//! In step `k` of a pass the root sends that pass's block `k`, which spreads to the ranks whose
//! routes from the root begin with that step. A rank so gets one block of each pass in that pass,
//! and the other `q - 1` in the other steps of the next. All blocks of the last pass are the same.

use std::ops::ControlFlow::Continue;

use super::exchanges::{Exchanges, Flow, Sink};
use super::pattern::Pattern;
use crate::coll::select::LINE;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

pub(super) async fn run(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    data: Buffer<'_>,
    root: usize,
    passes: usize,
) -> Flow {
    let (pattern, steps) = (exchanges.pattern, exchanges.pattern.steps);
    let schedule = Schedule { pattern, routes: pattern.routes(), is_pipelined: passes > 1 };
    let me = pattern.behind(exchanges.group.rank, root);
    let blocks = Vec::from_iter((0..steps).map(|step| {
        [pattern.ahead(me, pattern.skip(step)), me].map(|rank| schedule.block(rank, step))
    }));
    let last = (passes - 1) * steps;
    let len = data.len().div_ceil(last + 1).next_multiple_of(LINE);
    for first in (0..=last).step_by(steps) {
        for pair in &blocks {
            let [outgoing, incoming] = pair.map(|block| {
                let index = block.and_then(|block| (first + block).checked_sub(steps));
                index.map_or(Buffer::EMPTY, |index| data.window(index.min(last) * len, len))
            });
            exchanges.exchange(outgoing, Sink::Fill(incoming)).await?;
        }
    }
    Continue(())
}

/// Ranks are numbered by their distance from the root.
struct Schedule {
    pattern: Pattern,
    routes: Vec<u32>,
    is_pipelined: bool,
}

impl Schedule {
    /// The block that `rank` receives in `step`, counted from the start of the pass before.
    fn block(&self, rank: usize, step: usize) -> Option<usize> {
        let (Self { pattern, .. }, route) = (self, self.routes[rank]);
        if route >> step == 1 {
            return Some(pattern.steps + route.trailing_zeros() as usize);
        } else if rank == 0 || !self.is_pipelined {
            return None;
        } else if pattern.is_hypercube() {
            let later = route >> (step + 1) << (step + 1);
            return Some(if route >> step & 1 == 0 {
                step
            } else {
                later.trailing_zeros() as usize
            });
        }
        // The blocks that the ranks at these distances behind got first, as bits.
        let first_blocks = |distances: std::ops::Range<usize>| {
            let routes = distances.map(|far| self.routes[pattern.behind(rank, far % pattern.size)]);
            routes.fold(0, |blocks, route| blocks | route & route.wrapping_neg())
        };
        let (mut missing, mut reach, mut block) =
            (((1 << pattern.steps) - 1) ^ first_blocks(0..1), 0, 0);
        for step in 0..=step {
            let (near, far) = (pattern.skip(step), pattern.skip(step + 1));
            reach += near;
            if route >> step == 1 {
                continue;
            }
            // The latest missing block that has reached the sender from the ranks behind it.
            let mut offered = missing;
            if step + 1 < pattern.steps {
                offered &= first_blocks(near..far);
            }
            if offered == 0 {
                offered = missing & first_blocks(far..reach + 1);
            }
            block = offered.ilog2() as usize;
            missing ^= 1 << block;
        }
        Some(block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_gets_each_block_once_from_a_rank_that_has_it() {
        for size in (2..400).chain([513, 1000, 1023, 1024, 1025, 1537, 2047, 2048, 2049]) {
            let (pattern, passes) = (Pattern::new(size), 3);
            let schedule = Schedule { pattern, routes: pattern.routes(), is_pipelined: true };
            let (steps, last) = (pattern.steps, (passes - 1) * pattern.steps);
            let blocks =
                Vec::from_iter((0..size * steps).map(|n| schedule.block(n / steps, n % steps)));
            let (all, mut held) = ((2u64 << last) - 1, vec![0; size]);
            held[0] = all;
            for round in 0..passes * steps {
                let (step, before) = (round % steps, held.clone());
                for rank in 1..size {
                    let block = blocks[rank * steps + step].unwrap();
                    let Some(index) = (round - step + block).checked_sub(steps) else { continue };
                    let (bit, from) =
                        (1 << index.min(last), pattern.behind(rank, pattern.skip(step)));
                    assert_eq!(before[from] & !before[rank] & bit, bit, "rank {rank} of {size}");
                    held[rank] |= bit;
                }
            }
            assert_eq!(held, vec![all; size]);
        }
    }
}
