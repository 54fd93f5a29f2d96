//! Passes a timeout's request for stacks on, from a rank that is late only because it waits too.
//!
//! The rank that has timed out knows only its own team. So the one that it names surveys the job,
//! and answers once the ranks at the end of its waits have printed their stacks.

use std::time::Instant;

use super::{Asker, Inspector, surveyed};
use crate::base::id::TeamId;
use crate::context::coverage::Coverage;
use crate::fault::control::Purpose;
use crate::fault::query::Standing;
use crate::fault::timing::{QUERY_TIME, STACK_TIME};
use crate::status::causes::{Cause, Kind};
use crate::status::job::Job;

pub(super) struct Chain {
    asker: Asker,
    began: Instant,
    /// The team that it surveys, until that has ended.
    survey: Option<TeamId>,
    /// The ranks that it has asked, each with a team.
    asked: Vec<(TeamId, usize)>,
}

impl Inspector<'_> {
    /// Answers a timeout's request. Of several at one time, only the first is passed on.
    pub(super) fn follow_chain(&mut self, asker: Asker, now: Instant) {
        let teams = &self.context.teams;
        let is_new = self.last_chain.is_none_or(|at| now - at >= QUERY_TIME);
        let mut all = teams.all().into_iter().filter(|_| is_new);
        let blocked = all.find(|team| team.calls(now).iter().any(|call| call.wait.is_some()));
        let covering = blocked.and_then(|team| Coverage::new(teams).of(&team.processes()));
        let Some(team) = covering.and_then(|id| teams.team(id)) else {
            return self.stacks.ask(asker, now);
        };
        team.monitor().with(|detector, now| detector.survey(Purpose::Inspection, now));
        self.last_chain = Some(now);
        self.chain = Some(Chain { asker, began: now, survey: Some(team.id()), asked: Vec::new() });
    }

    pub(super) fn poll_chain(&mut self, now: Instant) {
        let Some(mut chain) = self.chain.take() else { return };
        if let Some(asked) = chain.survey.and_then(|id| self.ask_culprits(id, now)) {
            (chain.survey, chain.asked) = (None, asked);
        }
        let is_shown = |&(id, rank): &(TeamId, usize)| {
            let team = self.context.teams.team(id);
            team.is_none_or(|team| {
                team.monitor().with(|detector, _| detector.has_shown_stack(rank))
            })
        };
        let is_done = chain.survey.is_none() && chain.asked.iter().all(is_shown);
        if is_done || now - chain.began >= STACK_TIME {
            self.stacks.ask(chain.asker, now);
        } else {
            self.chain = Some(chain);
        }
    }

    /// `None` until the survey has ended.
    fn ask_culprits(&self, id: TeamId, now: Instant) -> Option<Vec<(TeamId, usize)>> {
        let team = self.context.teams.team(id)?;
        let (mut members, own) = (surveyed(&*team)?, team.roster().rank);
        members[own].standing = Standing::Answered(self.report(now));
        let job = Job::new(&members);
        let mut causes = job.causes();
        causes.retain(|cause| cause.kind != Kind::Cycle && cause.waiting.contains(&own));
        if !causes.is_empty() {
            let (who, verdict) = (team.roster().label(own), Cause::verdict(&causes));
            log::warn!("a call has timed out in waiting for {who}, which waits too: {verdict}.");
        }
        let culprits = job.culprits(&causes).into_iter().filter(|&culprit| culprit != self.id());
        let asked =
            culprits.filter_map(|id| self.context.teams.ask_for_stack(id, Purpose::Timeout));
        Some(asked.map(|(team, rank)| (team.id(), rank)).collect())
    }
}
