//! Which teams a survey must ask, to hear from every process that shares a team with this one.

use std::collections::HashSet;
use std::sync::Arc;

use super::team_table::{TeamHandle, TeamTable};
use crate::base::id::{ProcessId, TeamId};

/// The teams that no other one contains, the widest first. With a world, that is the only one.
pub(crate) struct Coverage(Vec<(Arc<dyn TeamHandle>, HashSet<ProcessId>)>);

impl Coverage {
    pub(crate) fn new(teams: &TeamTable) -> Self {
        let (mut all, mut coverage) = (teams.all(), Self(Vec::new()));
        all.sort_by_key(|team| {
            (team.monitor().failure().is_some(), std::cmp::Reverse(team.roster().size()))
        });
        for team in all {
            let processes = team.processes();
            if coverage.of(&processes).is_none() {
                coverage.0.push((team, processes.into_iter().collect()));
            }
        }
        coverage
    }

    pub(super) fn teams(&self) -> impl Iterator<Item = &Arc<dyn TeamHandle>> {
        self.0.iter().map(|(team, _)| team)
    }

    /// The first of them that has all of `processes`.
    pub(crate) fn of(&self, processes: &[ProcessId]) -> Option<TeamId> {
        let has_all = |members: &HashSet<_>| processes.iter().all(|id| members.contains(id));
        self.0.iter().find(|(_, members)| has_all(members)).map(|(team, _)| team.id())
    }
}
