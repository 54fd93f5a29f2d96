//! A team's global ranks, in a few bytes if they are evenly spaced.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct RankList(Vec<Run>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
struct Run {
    first: usize,
    /// It wraps, so that ranks may descend.
    step: usize,
    count: usize,
}

impl Run {
    fn nth(&self, nth: usize) -> usize {
        self.first.wrapping_add(self.step.wrapping_mul(nth))
    }
}

impl RankList {
    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|run| (0..run.count).map(|nth| run.nth(nth)))
    }
}

impl FromIterator<usize> for RankList {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let mut runs = Vec::<Run>::new();
        for rank in ranks {
            match runs.last_mut() {
                Some(run) if run.count == 1 => {
                    (run.step, run.count) = (rank.wrapping_sub(run.first), 2);
                }
                Some(run) if run.nth(run.count) == rank => run.count += 1,
                _ => runs.push(Run { first: rank, step: 0, count: 1 }),
            }
        }
        Self(runs)
    }
}
