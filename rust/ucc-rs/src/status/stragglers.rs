//! Counts who came last to a team's collectives, and names the ranks that keep doing so.
//!
//! Totals cannot name them: one slow start outweighs a hundred slow steps, and most calls follow
//! another at once, with any rank last. So the calls are cut into windows, and each window has at
//! most one loser. Nobody knows how long a step is, so there are windows of every power of two.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use crate::call::arrivals::{Arrivals, Lateness};

/// In seconds. Ranks that arrive closer together than this have held nobody up. In a loop of calls
/// and nothing else, the algorithms themselves keep ranks a few microseconds apart.
const TIE: f64 = 2e-5;

/// In seconds. It keeps calls that follow each other at once from filling windows of their own.
const SHORTEST_WINDOW: f64 = 5e-4;

/// How much more of a window its loser must have cost than the other ranks' mean. Trades naming a
/// rank that is hardly slower against missing one.
const LEAST_SHARE: f64 = 0.02;

/// How many of the latest windows of each length count, and how many lengths there are.
const WINDOWS: usize = 64;
const LENGTHS: usize = 20;

/// A straggler has lost at least so many windows of one length, and more than chance would give
/// any rank of its team once in `1 / CHANCE` times.
const FEWEST_LOSSES: usize = 8;
const CHANCE: f64 = 1e-4;

struct Window {
    seconds: f64,
    /// By rank: the time from the first arrival to its own, in the calls to which it came last.
    delays: BTreeMap<usize, f64>,
}

impl Window {
    fn loser(&self, size: usize) -> Option<usize> {
        let (&rank, &delay) = self.delays.iter().max_by(|a, b| a.1.total_cmp(b.1))?;
        let others = (self.delays.values().sum::<f64>() - delay) / (size - 1) as f64;
        (delay - others >= LEAST_SHARE * self.seconds).then_some(rank)
    }
}

/// The windows of one length.
#[derive(Default)]
struct Series {
    losers: VecDeque<Option<usize>>,
    /// The first half of the next window of twice this length.
    half: Option<Window>,
}

pub(crate) struct Stragglers {
    /// By rank: how often it came last, and how many seconds after the first in all.
    pub(crate) ranks: Vec<(u64, f64)>,
    /// How many seconds this rank came before the last.
    pub(crate) waited: f64,
    /// The start and the delays of the shortest window that is still open.
    opened: Instant,
    delays: BTreeMap<usize, f64>,
    series: Vec<Series>,
}

impl Stragglers {
    pub(crate) fn new(size: usize, now: Instant) -> Self {
        let (waited, delays, series) = Default::default();
        Self { ranks: vec![(0, 0.0); size], waited, opened: now, delays, series }
    }

    /// Counts a collective to which this rank came with the lateness `own`.
    pub(crate) fn count(&mut self, arrivals: Arrivals, own: Lateness, now: impl Fn() -> Instant) {
        let Some((rank, latest, earliest)) = arrivals.last() else { return };
        let Some((calls, delays)) = self.ranks.get_mut(rank) else { return };
        let delay = latest.seconds_after(earliest);
        *calls += 1;
        *delays += delay;
        self.waited += latest.seconds_after(own);
        if delay >= TIE {
            *self.delays.entry(rank).or_default() += delay;
            self.close_window(now());
        }
    }

    fn close_window(&mut self, now: Instant) {
        let seconds = (now - self.opened).as_secs_f64();
        if seconds < SHORTEST_WINDOW {
            return;
        }
        self.opened = now;
        let mut window = Window { seconds, delays: std::mem::take(&mut self.delays) };
        for length in 0..LENGTHS {
            self.series.resize_with(self.series.len().max(length + 1), Series::default);
            let Series { losers, half } = &mut self.series[length];
            losers.truncate(WINDOWS - 1);
            losers.push_front(window.loser(self.ranks.len()));
            let Some(first) = half.take() else { return *half = Some(window) };
            window.seconds += first.seconds;
            for (rank, delay) in first.delays {
                *window.delays.entry(rank).or_default() += delay;
            }
        }
    }

    /// The stragglers, ascending.
    pub(crate) fn named(&self) -> Vec<usize> {
        let size = self.ranks.len() as f64;
        let mut named = BTreeSet::new();
        for Series { losers, .. } in &self.series {
            let mut losses = BTreeMap::<usize, usize>::new();
            losers.iter().flatten().for_each(|&rank| *losses.entry(rank).or_default() += 1);
            losses.retain(|_, &mut lost| {
                lost >= FEWEST_LOSSES && size * at_least(lost, losers.len(), 1.0 / size) < CHANCE
            });
            named.extend(losses.into_keys());
        }
        named.into_iter().collect()
    }
}

/// The binomial distribution's upper tail.
fn at_least(hits: usize, trials: usize, chance: f64) -> f64 {
    let exactly = |hits: usize| {
        let ways = (0..hits).map(|nth| (trials - nth) as f64 / (nth + 1) as f64).product::<f64>();
        ways * chance.powi(hits as i32) * (1.0 - chance).powi((trials - hits) as i32)
    };
    (hits..=trials).map(exactly).sum()
}
