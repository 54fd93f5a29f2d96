//! Serves `ucc-rs status`.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use super::{Asker, Inspector, surveyed};
use crate::base::id::TeamId;
use crate::context::coverage::Coverage;
use crate::context::forming::FormingTeam;
use crate::fault::control::Purpose;
use crate::fault::query::Standing;
use crate::fault::timing::{ANSWER_TIME, STACK_TIME};
use crate::status::protocol::{Request, Response, decode, encode};
use crate::status::report::Member;
use crate::transport::local::connection::Connection;

/// A request that waits for other ranks to answer.
pub(super) struct ClientTask {
    client: Arc<Connection>,
    began: Instant,
    awaited: Awaited,
}

enum Awaited {
    /// The teams whose surveys are still to end, and the members of the others.
    Surveys(Vec<TeamId>, Vec<Member>),
    /// That of this rank of the team.
    Stack(TeamId, usize),
}

impl Inspector<'_> {
    pub(crate) fn answer_client(&mut self, client: Arc<Connection>, request: &[u8]) {
        let (coverage, began) = (Coverage::new(&self.context.teams), Instant::now());
        let awaited = match decode(request) {
            None => return client.respond(&[]),
            Some(Request::Own) => {
                let teams = coverage.teams().map(|team| team.group_id());
                let teams = teams.chain(self.uncovered().map(|forming| forming.id())).collect();
                return client.respond(&encode(&Response::Own(self.own(began), teams)));
            }
            Some(Request::Survey) => {
                self.uncovered().for_each(|forming| forming.is_asked.store(true, Relaxed));
                for team in coverage.teams() {
                    team.monitor().with(|detector, now| detector.survey(Purpose::Inspection, now));
                }
                Awaited::Surveys(coverage.teams().map(|team| team.id()).collect(), Vec::new())
            }
            Some(Request::Stack(id)) if id == self.id() => {
                return self.stacks.ask(Asker::Client(client), began);
            }
            Some(Request::Stack(id)) => {
                let asked = self.context.teams.ask_for_stack(id, Purpose::Inspection);
                let Some((team, rank)) = asked else { return };
                Awaited::Stack(team.id(), rank)
            }
        };
        self.client_tasks.push(ClientTask { client, began, awaited });
    }

    pub(super) fn poll_clients(&mut self, now: Instant) {
        for mut task in std::mem::take(&mut self.client_tasks) {
            let response = match &mut task.awaited {
                Awaited::Surveys(teams, members) => {
                    self.end_surveys(teams, members, task.began, now)
                }
                Awaited::Stack(..) if now - task.began >= STACK_TIME => continue,
                &mut Awaited::Stack(team, rank) => self.stack_of(team, rank),
            };
            match response {
                Some(response) => task.client.respond(&encode(&response)),
                None => self.client_tasks.push(task),
            }
        }
    }

    fn end_surveys(
        &self,
        teams: &mut Vec<TeamId>,
        members: &mut Vec<Member>,
        began: Instant,
        now: Instant,
    ) -> Option<Response> {
        // In order, so that the widest team names each process.
        while let Some(&id) = teams.first() {
            if let Some(team) = self.context.teams.team(id) {
                members.extend(surveyed(&*team)?);
            }
            teams.remove(0);
        }
        if now - began < ANSWER_TIME && self.uncovered().any(|team| team.is_asked.load(Acquire)) {
            return None;
        }
        let mut members = Vec::from_iter(self.own(now).into_iter().chain(members.drain(..)));
        members.sort_by_key(|member| member.report().is_none());
        let mut seen = HashSet::new();
        members.retain(|member| seen.insert(member.id));
        Some(Response::Survey(members))
    }

    fn stack_of(&self, team: TeamId, rank: usize) -> Option<Response> {
        let team = self.context.teams.team(team)?;
        let stack = team.monitor().with(|detector, _| detector.stack_of(rank).cloned())?;
        Some(Response::Stack(team.processes()[rank], stack))
    }

    /// The teams being formed that no survey covers.
    fn uncovered(&self) -> impl Iterator<Item = Arc<FormingTeam>> {
        self.context.forming().into_iter().filter(|forming| forming.processes.get().is_none())
    }

    /// `None` between two teams.
    fn own(&self, now: Instant) -> Option<Member> {
        let widest = Coverage::new(&self.context.teams).teams().next().cloned();
        let formed = widest.map(|team| team.roster().members[team.roster().rank].clone());
        let identity = formed.or_else(|| Some(self.context.forming().first()?.identity.clone()))?;
        Some(Member { id: self.id(), identity, standing: Standing::Answered(self.report(now)) })
    }
}
