//! Chooses between two ways of doing the same work, by timing both as it runs.
//!
//! It may only choose what a rank does alone. Peers never learn of the choice.

use std::time::Duration;

/// One run in this many goes the slower way, so that a change is noticed. The interval doubles
/// each time that the choice stands, up to [`MOST_DOUBLINGS`] times.
const PROBE_EVERY: u32 = 32;
const MOST_DOUBLINGS: u32 = 4;

#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    /// The alternative must be faster by this factor, for the costs that the clock does not see.
    pub(crate) margin: f32,
    /// One run in this many is timed.
    pub(crate) time_every: u32,
}

/// How to do one run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Choice {
    pub(crate) is_alternative: bool,
    pub(crate) is_timed: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tuner {
    /// Since the last probe.
    runs: u32,
    doublings: u32,
    prefers_alternative: bool,
    /// Seconds per byte of the last two timed runs, the usual way and the other.
    costs: [[f32; 2]; 2],
}

impl Tuner {
    pub(crate) const NEW: Self =
        Self { runs: 0, doublings: 0, prefers_alternative: false, costs: [[0.0; 2]; 2] };

    pub(crate) fn choose(&mut self, Tuning { margin, time_every }: Tuning) -> Choice {
        // The better of two, since an interrupt can land in either.
        let [usual, alternative] = self.costs.map(|[a, b]| a.min(b));
        let prefers_alternative = usual > margin * alternative;
        if std::mem::replace(&mut self.prefers_alternative, prefers_alternative)
            != prefers_alternative
        {
            self.doublings = 0;
        }
        self.runs += 1;
        let is_timed = self.runs.is_multiple_of(time_every);
        let is_probe = is_timed && self.runs >= PROBE_EVERY << self.doublings;
        if is_probe {
            (self.runs, self.doublings) = (0, MOST_DOUBLINGS.min(self.doublings + 1));
        }
        Choice { is_alternative: prefers_alternative != is_probe, is_timed }
    }

    /// A run that was to be timed has taken so long.
    pub(crate) fn note(&mut self, choice: Choice, time: Duration, bytes: usize) {
        let costs = &mut self.costs[usize::from(choice.is_alternative)];
        *costs = [costs[1], time.as_secs_f32() / bytes as f32];
    }
}

/// A [`Tuner`] for each power of two from `SHORTEST` bytes on. The last takes all that are longer.
#[derive(Clone, Copy)]
pub(crate) struct TunersBySize<const SHORTEST: usize>([Tuner; 8]);

impl<const SHORTEST: usize> TunersBySize<SHORTEST> {
    pub(crate) const NEW: Self = Self([Tuner::NEW; 8]);

    pub(crate) fn of(&mut self, bytes: usize) -> &mut Tuner {
        let class = (bytes / SHORTEST).max(1).ilog2() as usize;
        &mut self.0[class.min(self.0.len() - 1)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 5,120 runs go the other way, once the tuner has had 2,000 to settle.
    fn alternatives(tuner: &mut Tuner, usual_us: u64, alternative_us: u64) -> usize {
        let mut run = || {
            let choice = tuner.choose(Tuning { margin: 1.6, time_every: 4 });
            let time = if choice.is_alternative { alternative_us } else { usual_us };
            if choice.is_timed {
                tuner.note(choice, Duration::from_micros(time), 1000);
            }
            choice.is_alternative
        };
        (0..7120).map(|_| run()).skip(2000).filter(|&is_alternative| is_alternative).count()
    }

    #[test]
    fn it_follows_the_faster_way_as_that_changes() {
        let mut tuner = Tuner::NEW;
        for _ in 0..2 {
            assert_eq!(alternatives(&mut tuner, 10, 13), 10);
            assert_eq!(alternatives(&mut tuner, 40, 13), 5110);
            assert_eq!(alternatives(&mut tuner, 15, 13), 10, "that is within the margin");
        }
    }
}
