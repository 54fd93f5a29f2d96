//! How many fragments to leave with UCX at once.
//!
//! On RDMA each fragment takes a round trip, so the window must cover the link's bandwidth-delay
//! product. Over TCP the socket does that, and a larger window would only leave the cache and hold
//! other teams' messages up. One rule serves both: the window moves towards twice what the link
//! is seen to hold, and shrinks only while fragments queue. It affects timing alone.

use std::time::Duration;

const SMALLEST: usize = 2;

/// 16 MiB of bounce buffers, which fill 100 Gbit/s up to a round trip of 1.3 ms.
const LARGEST: usize = 64;

pub(super) struct Window {
    fragments: usize,
    quickest: Duration,
}

impl Default for Window {
    fn default() -> Self {
        Self { fragments: SMALLEST, quickest: Duration::MAX }
    }
}

impl Window {
    pub(super) fn has_room(&self, in_flight: usize) -> bool {
        in_flight < self.fragments
    }

    /// A whole fragment has ended after `time`. It was one of `in_flight` when it started.
    pub(super) fn record(&mut self, time: Duration, in_flight: usize) {
        self.quickest = self.quickest.min(time);
        // As many fragments end within the quickest time as the link holds.
        let held = in_flight as f64 * self.quickest.div_duration_f64(time);
        let wanted = ((2.0 * held).round() as usize).clamp(SMALLEST, LARGEST);
        if wanted > self.fragments {
            self.fragments += 1;
        } else if wanted < self.fragments && time > self.quickest * 3 / 2 {
            self.fragments -= 1;
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    /// Sends fragments over a link that carries one in each microsecond and reports it `delay` later.
    /// Gives the share of the link that the second half of them used, and their largest window.
    fn run(delay: u64) -> (f64, usize) {
        const FRAGMENTS: usize = 8000;
        let (mut window, mut in_flight) = (Window::default(), VecDeque::new());
        let (mut now, mut link_free, mut half_time, mut largest) = (0, 0, 0, 0);
        for ended in 0..FRAGMENTS {
            while window.has_room(in_flight.len()) {
                link_free = link_free.max(now) + 1;
                in_flight.push_back((now, link_free + delay, in_flight.len() + 1));
            }
            let (start, end, count) = in_flight.pop_front().unwrap();
            now = end;
            window.record(Duration::from_micros(end - start), count);
            if ended == FRAGMENTS / 2 {
                (half_time, largest) = (now, 0);
            }
            largest = largest.max(window.fragments);
        }
        ((FRAGMENTS / 2) as f64 / (now - half_time) as f64, largest)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(50))]

        #[test]
        fn the_window_fills_a_link_and_holds_little_more_than_that_takes(delay in 0..60u64) {
            let (used, largest) = run(delay);
            prop_assert!(used > 0.95, "{used}");
            prop_assert!(largest <= 3 * (delay as usize + 1), "{largest}");
        }
    }

    #[test]
    fn the_window_is_bounded_on_any_link() {
        assert_eq!(run(100_000).1, LARGEST);
    }
}
