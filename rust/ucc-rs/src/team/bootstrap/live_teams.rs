//! Learns from the live teams of this process that a member of a new team has died.
//!
//! Such a member may never have begun to form, so only its global rank says which process it is.

use std::collections::HashMap;
use std::sync::Arc;

use super::io::{Evidence, Suspect};
use super::tree;
use crate::base::error::Error;
use crate::base::id::{ProcessId, TeamId};
use crate::context::Context;
use crate::context::directory::Process;
use crate::context::team_table::{Numbering, TeamHandle};
use crate::fault::blame::{died, gone, unreachable};
use crate::team::{TeamOptions, TeamSpec};
use crate::transport::ucx::team::{Target, UcxLink};

/// The most processes that a rank connects to, just to see whether they are there.
const MOST_PROBES: usize = 16;

pub(super) struct LiveTeams {
    context: Arc<Context>,
    teams: Vec<Arc<dyn TeamHandle>>,
    /// The other members that they know, with their global ranks.
    members: HashMap<ProcessId, usize>,
    /// By rank in the new team.
    pub(super) processes: Vec<Option<ProcessId>>,
    /// Those of them that are this rank's neighbours in the tree.
    neighbours: Vec<ProcessId>,
    /// Whether every member must hold one of `teams` to come here. If not, it may have closed all
    /// its teams, and so its connections, and come with a new context.
    is_held_by_all: bool,
    /// Each with whether it is the second to that process.
    probes: HashMap<ProcessId, (UcxLink, bool)>,
}

impl LiveTeams {
    pub(super) fn new(context: Arc<Context>, spec: &TeamSpec, options: &TeamOptions) -> Self {
        let former_ranks = &options.former_ranks[..];
        let globals = if former_ranks.is_empty() { &spec.global_ranks[..] } else { former_ranks };
        let mut teams = context.teams.all();
        teams.retain(|team| !options.is_standalone && team.numbering() != Numbering::Standalone);
        let world = teams.iter().rposition(|team| team.numbering() == Numbering::World);
        teams.drain(..world.unwrap_or(0));
        teams.retain(|team| {
            Some(&team.roster().global(team.roster().rank)) == globals.get(spec.rank)
        });
        let has_world = teams.first().is_some_and(|team| team.numbering() == Numbering::World);

        let mut processes = HashMap::new();
        for team in &teams {
            let ids = team.monitor().control.members.iter().enumerate();
            processes.extend(ids.map(|(rank, &(id, _))| (team.roster().global(rank), id)));
        }
        let process = |rank: usize| processes.get(globals.get(rank)?).copied();
        let others = (0..globals.len()).filter(|&rank| rank != spec.rank);
        Self {
            members: others.filter_map(|rank| Some((process(rank)?, globals[rank]))).collect(),
            processes: (0..spec.size).map(process).collect(),
            neighbours: Vec::from_iter(
                tree::neighbours(spec.rank, spec.size).into_iter().filter_map(process),
            ),
            is_held_by_all: has_world || !former_ranks.is_empty(),
            probes: HashMap::new(),
            context,
            teams,
        }
    }

    pub(super) fn knows_a_member(&self) -> bool {
        !self.members.is_empty()
    }

    pub(super) fn find_death(&mut self, report: Option<Suspect>) -> Option<(Suspect, Error)> {
        let mut suspects = Vec::from_iter(report);
        for monitor in self.teams.iter().map(|team| team.monitor()) {
            let suspect = |(rank, is_certain): (usize, bool)| {
                let evidence = if is_certain { Evidence::Died } else { Evidence::Unreachable };
                (evidence, monitor.control.members[rank].0)
            };
            suspects.extend(monitor.with(|d, now| d.deaths(now)).into_iter().map(suspect));
        }
        // Every rank has left a team that failed, and its detector takes no note of their deaths.
        if self.is_held_by_all {
            let lost = self.context.listener.lost();
            suspects.extend(lost.into_iter().map(|id| (Evidence::Gone, id)));
            suspects.extend(self.neighbours.iter().map(|&id| (Evidence::Unreachable, id)));
        }
        // A rank may have exited because of the death that has been reported.
        suspects.sort_by_key(|&suspect| (Some(suspect) != report, suspect.0));
        suspects.into_iter().find_map(|suspect| Some((suspect, self.confirm(suspect)?)))
    }

    fn confirm(&mut self, (evidence, id): Suspect) -> Option<Error> {
        let (&global, process) = (self.members.get(&id)?, self.context.directory.get(id)?);
        let who = process.identity(global).to_string();
        match evidence {
            Evidence::Died => Some(died(&who)),
            Evidence::Gone => Some(gone(&who)),
            Evidence::Unreachable if self.context.listener.has_lost(id) => Some(gone(&who)),
            Evidence::Unreachable if matches!(self.context.listener.peer(id), Ok(Some(_))) => None,
            Evidence::Unreachable => Some(unreachable(&who, &self.probe(&process)?)),
        }
    }

    /// UCX's reason, once two connections in a row have failed. The link may have come back since a
    /// live team lost it, and the first connection may be one from before that.
    fn probe(&mut self, process: &Process) -> Option<String> {
        let id = process.address.id;
        let is_second = match self.probes.get(&id) {
            Some((link, true)) => return link.lost(),
            Some((link, false)) => link.lost().is_some().then_some(true)?,
            None => (self.probes.len() < MOST_PROBES).then_some(false)?,
        };
        let target = Target::new(id, TeamId::MAX, process.ucx.clone()?.0);
        self.probes.insert(id, (UcxLink::connect(self.context.network()?, 0, target), is_second));
        self.context.reactor.wake();
        None
    }
}
