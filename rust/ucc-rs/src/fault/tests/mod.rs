//! The detector on virtual time: direct cases for each timer, and random faults in a simulated job.

mod job;
mod network;
mod program;
mod random_faults;
mod scale;
mod timers;

use std::sync::Arc;

use super::roster::{Identity, Roster};

/// The rosters of a team's members, given their global ranks.
pub(crate) fn rosters(global_ranks: &[usize]) -> Vec<Arc<Roster>> {
    let identity = |&global_rank| Identity { global_rank, host: "n07".to_owned(), pid: 5120 };
    let members: Arc<[Identity]> = global_ranks.iter().map(identity).collect();
    let roster = |rank| Roster { rank, name: "dp".to_owned().into(), members: members.clone() };
    (0..global_ranks.len()).map(roster).map(Arc::new).collect()
}
