//! Which ranks are named after steps of a made-up training.

use std::time::{Duration, Instant};

use fastrand::Rng;
use proptest::prelude::*;

use crate::call::arrivals::{Arrivals, Lateness};
use crate::status::stragglers::Stragglers;
use crate::testing::seeded;

struct Training {
    counted: Stragglers,
    now: Instant,
    rng: Rng,
}

impl Training {
    fn new(size: usize, seed: u64) -> Self {
        let now = Instant::now();
        Self { counted: Stragglers::new(size, now), now, rng: Rng::with_seed(seed) }
    }

    /// Rank `r` comes to the call after `seconds(r)`, give or take `jitter` of that.
    fn call(&mut self, jitter: f64, seconds: impl Fn(usize) -> f64) {
        let gap = |rank| seconds(rank) * (1.0 + jitter * (2.0 * self.rng.f64() - 1.0));
        let gaps =
            Vec::from_iter((0..self.counted.ranks.len()).map(gap).map(Duration::from_secs_f64));
        let mut arrivals = Arrivals::default();
        for (rank, &gap) in gaps.iter().enumerate() {
            arrivals.merge(Arrivals::of(rank, Lateness::of_gap(gap)));
        }
        self.now += *gaps.iter().max().unwrap();
        self.counted.count(arrivals, Lateness::of_gap(gaps[0]), || self.now);
    }

    /// Each step loads data, in which `slow` loses 5% of the step, and then runs `layers`. Every
    /// layer has two calls that follow each other at once.
    fn steps(&mut self, count: usize, seconds: f64, layers: usize, slow: Option<usize>) {
        let part = seconds / (1 + layers) as f64;
        for _ in 0..count {
            self.call(0.01, |rank| part + if Some(rank) == slow { 0.05 * seconds } else { 0.0 });
            for _ in 0..layers {
                self.call(0.01, |_| part);
                self.call(0.5, |_| 1e-5);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn a_rank_that_is_5_percent_slower_is_named_after_100_steps_and_no_other_ever(
        size in prop::sample::select(vec![2, 3, 4, 8, 64]),
        seconds in prop::sample::select(vec![0.02, 0.5, 30.0]),
        layers in prop::sample::select(vec![0, 1, 7, 40]),
        healthy_steps in prop::sample::select(vec![0, 1000]),
        seed: u64,
    ) {
        let mut training = Training::new(size, seed);
        let slow = training.rng.usize(..size);
        // Another rank starts late, and later writes a checkpoint.
        let long_pause = |rank| if rank == (slow + 1) % size { 100.0 * seconds } else { seconds };
        training.call(0.0, long_pause);
        for _ in 0..healthy_steps / 100 {
            training.steps(100, seconds, layers, None);
            assert_eq!(training.counted.named(), [0; 0]);
        }
        training.steps(50, seconds, layers, Some(slow));
        training.call(0.0, long_pause);
        training.steps(50, seconds, layers, Some(slow));
        assert_eq!(training.counted.named(), [slow]);
    }

    #[test]
    fn noise_names_nobody(size in 2..17usize, seed: u64) {
        let mut training = Training::new(size, seed);
        (0..2000).for_each(|_| training.call(0.3, |_| 0.1));
        assert_eq!(training.counted.named(), [0; 0]);
    }

    #[test]
    fn arrivals_give_the_last_and_the_first_however_often_a_rank_is_merged(
        micros in prop::collection::btree_set(-1_000_000..1_000_000i64, 2..9).prop_map(Vec::from_iter).prop_shuffle(),
    ) {
        let mut arrivals = Arrivals::default();
        for (rank, &time) in micros.iter().enumerate().cycle().take(13) {
            let of = if time < 0 { Lateness::of_wait } else { Lateness::of_gap };
            arrivals.merge(Arrivals::of(rank, of(Duration::from_micros(time.unsigned_abs()))));
        }
        let (rank, latest, earliest) = arrivals.last().unwrap();
        assert_eq!(Some(&micros[rank]), micros.iter().max());
        let spread = (micros[rank] - micros.iter().min().unwrap()) as f64;
        assert!((latest.seconds_after(earliest) * 1e6 - spread).abs() < 0.2);
    }
}

#[test]
fn a_rank_that_is_always_last_by_a_trifle_is_counted_and_not_named() {
    let mut training = Training::new(4, 1);
    (0..5000).for_each(|_| training.call(0.0, |rank| if rank == 3 { 0.1005 } else { 0.1 }));
    let Stragglers { ranks, waited, .. } = &training.counted;
    assert_eq!(Vec::from_iter(ranks.iter().map(|rank| rank.0)), [0, 0, 0, 5000]);
    assert!((ranks[3].1 - 2.5).abs() < 1e-3 && (waited - 2.5).abs() < 1e-3);
    assert_eq!(training.counted.named(), [0; 0]);
}

#[test]
fn two_slow_ranks_of_many_are_both_named() {
    let mut training = Training::new(32, 1);
    (0..100).for_each(|_| training.call(0.01, |rank| if rank % 16 == 5 { 1.05 } else { 1.0 }));
    assert_eq!(training.counted.named(), [5, 21]);
}
