//! Spreads a blocking call's long copies and sums over threads that its caller lends.
//!
//! Each thread gets a range of whole elements, so the result has the same bits.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::counter::TrafficCounter;
use crate::base::tuner::{Tuner, TunersBySize, Tuning};

/// The least that is worth waking a thread for, in bytes.
const SMALLEST_PART: usize = 16 << 10;

/// A shorter call is never spread.
pub(crate) const SHORTEST_CALL: usize = 16 * SMALLEST_PART;

/// The threads could have slept, so they must win clearly.
const TUNING: Tuning = Tuning { margin: 1.1, time_every: 1 };

/// Threads that are idle while their owner is in a blocking call.
pub trait ThreadPool {
    /// How many there are, with the caller's own.
    fn threads(&self) -> usize;

    /// Runs `work` once for each index below `parts`, and returns when all have ended.
    fn run(&self, parts: usize, work: &(dyn Fn(usize) + Sync));
}

#[derive(Clone, Copy)]
struct Scope {
    /// `None` if the call's work is only timed.
    pool: Option<&'static dyn ThreadPool>,
    time: Duration,
    bytes: usize,
}

thread_local! {
    static SCOPE: Cell<Option<Scope>> = const { Cell::new(None) };
}

/// Whether spreading pays, by the name of a call and its size.
#[derive(Default)]
pub(crate) struct Tuners {
    by_name: Mutex<BTreeMap<&'static str, TunersBySize<SHORTEST_CALL>>>,
    /// The calls that have been spread.
    pub(crate) spread: TrafficCounter,
}

impl Tuners {
    fn with<T>(&self, name: &'static str, bytes: usize, action: impl FnOnce(&mut Tuner) -> T) -> T {
        action(self.by_name.lock().entry(name).or_insert(TunersBySize::NEW).of(bytes))
    }
}

/// Runs a `call` of `bytes` bytes, and spreads its work if that has been faster for such calls.
///
/// Only this rank's own work is timed, and not its waits for peers.
pub(crate) fn with_pool<T>(
    pool: &dyn ThreadPool,
    (tuners, name): (&Tuners, &'static str),
    bytes: usize,
    call: impl FnOnce() -> T,
) -> T {
    struct Restore(Option<Scope>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SCOPE.set(self.0);
        }
    }

    let choice = tuners.with(name, bytes, |tuner| tuner.choose(TUNING));
    // SAFETY: only the lifetime changes, and `_restore` takes the reference out of `SCOPE` again.
    let pool = unsafe { std::mem::transmute::<&dyn ThreadPool, &'static dyn ThreadPool>(pool) };
    let scope =
        Scope { pool: choice.is_alternative.then_some(pool), time: Duration::ZERO, bytes: 0 };
    let _restore = Restore(SCOPE.replace(Some(scope)));
    let result = call();
    if let Some(Scope { time, bytes: done @ 1.., .. }) = SCOPE.get() {
        tuners.with(name, bytes, |tuner| tuner.note(choice, time, done));
        if choice.is_alternative {
            tuners.spread.count(bytes);
        }
    }
    result
}

/// How many threads this thread's work is spread over just now.
pub(crate) fn threads() -> usize {
    SCOPE.get().and_then(|scope| scope.pool).map_or(1, ThreadPool::threads)
}

/// Runs `work` on each offset and length of some ranges that make up `len` bytes.
#[inline]
pub(crate) fn in_parts(len: usize, work: impl Fn(usize, usize) + Sync) {
    match (len >= 2 * SMALLEST_PART).then(|| SCOPE.take()).flatten() {
        Some(scope) => SCOPE.set(Some(scope.run(len, &work))),
        None => work(0, len),
    }
}

impl Scope {
    fn run(self, len: usize, work: &(dyn Fn(usize, usize) + Sync)) -> Self {
        let start = Instant::now();
        if let Some(pool) = self.pool {
            let part = len.div_ceil(pool.threads()).next_multiple_of(SMALLEST_PART);
            pool.run(len.div_ceil(part), &|nth| work(nth * part, part.min(len - nth * part)));
        } else {
            work(0, len);
        }
        Self { time: self.time + start.elapsed(), bytes: self.bytes + len, ..self }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use proptest::prelude::*;

    use super::*;
    use crate::base::dtype::DType;
    use crate::memory::buffer::Scratch;
    use crate::reduce::Kernel;
    use crate::reduce::op::ReduceOp;
    use crate::testing::seeded;

    struct Spawning {
        threads: usize,
        runs: AtomicUsize,
    }

    impl ThreadPool for Spawning {
        fn threads(&self) -> usize {
            self.threads
        }

        fn run(&self, parts: usize, work: &(dyn Fn(usize) + Sync)) {
            assert!(parts <= self.threads);
            self.runs.fetch_add(1, Relaxed);
            std::thread::scope(|scope| (0..parts).for_each(|n| _ = scope.spawn(move || work(n))));
        }
    }

    proptest! {
        #![proptest_config(seeded(30))]

        #[test]
        fn spread_copies_and_sums_have_the_bits_of_one_thread(
            threads in 2..9usize,
            elements in SMALLEST_PART..150_000usize,
            dtype in prop::sample::select(&[DType::BF16, DType::F32, DType::Complex128][..]),
            seed: u64,
        ) {
            let (mut rng, len) = (fastrand::Rng::with_seed(seed), elements * dtype.size());
            let terms = [(); 3].map(|()| Scratch::new((0..len).map(|_| rng.u8(..)).collect()));
            let call = || {
                let [sum, second, copy] = [(); 3].map(|()| Scratch::zeroed(len));
                let kernel = Kernel::new(dtype, ReduceOp::Avg, 3).unwrap();
                sum.buffer().reduce(kernel, Some(second.buffer()), terms.iter().map(Scratch::buffer));
                copy.buffer().copy_from(sum.buffer());
                [sum, second, copy].map(|result| result.buffer().to_vec())
            };
            let (pool, tuners) = (Spawning { threads, runs: 0.into() }, Tuners::default());
            let expected = call();
            // The first two calls time one thread, and the next two the pool.
            for _ in 0..4 {
                prop_assert!(with_pool(&pool, (&tuners, "call"), len, call) == expected);
            }
            prop_assert_eq!((pool.runs.into_inner(), super::threads()), (4, 1));
        }
    }
}
