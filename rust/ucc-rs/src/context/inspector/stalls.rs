//! Finds this process's stalled waits, and warns if `status::stall` says so.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Asker, Inspector, surveyed};
use crate::base::id::TeamId;
use crate::base::interpreter::note_hang;
use crate::context::coverage::Coverage;
use crate::fault::control::Purpose;
use crate::fault::query::Standing;
use crate::fault::timing::PROGRESS_TICK;
use crate::status::report::Report;
use crate::status::stall::{Rounds, warning};

pub(super) struct Stalls {
    /// By the team that covers the waits.
    rounds: BTreeMap<TeamId, Rounds>,
    /// The teams on which this rank's survey is under way.
    pub(super) surveys: Vec<TeamId>,
    /// When it last asked whether to search, and when it last searched.
    checked: Instant,
    searched: Instant,
    /// How long after that search the first of the waits that it found needs another.
    next_stall: Option<Duration>,
}

impl Stalls {
    pub(super) fn new() -> Self {
        let ((rounds, surveys, next_stall), now) = (Default::default(), Instant::now());
        Self { rounds, surveys, checked: now, searched: now, next_stall }
    }
}

impl Inspector<'_> {
    pub(super) fn poll_stalls(&mut self, now: Instant) {
        if now - self.stalls.checked >= PROGRESS_TICK / 2 {
            self.stalls.checked = now;
            if self.must_search(now) {
                self.search(now);
            }
        }
        for id in std::mem::take(&mut self.stalls.surveys) {
            self.end_survey(id, now);
        }
    }

    /// Answers the survey of a stall on the team `id`.
    pub(super) fn join_round(&mut self, id: TeamId, now: Instant) -> Report {
        self.stalls.rounds.entry(id).or_default().join(now);
        self.marked_report(id, now)
    }

    /// With the waits marked that the team `id` covers.
    fn marked_report(&self, id: TeamId, now: Instant) -> Report {
        let (rounds, coverage) = (&self.stalls.rounds[&id], Coverage::new(&self.context.teams));
        let mut report = Report { is_surveying: rounds.is_surveying, ..Report::default() };
        for team in self.context.teams.all() {
            let mut group = team.report(now);
            if !group.calls.is_empty() && coverage.of(&team.processes()) == Some(id) {
                let waits = group.calls.iter_mut().flat_map(|call| &mut call.wait);
                waits.for_each(|wait| rounds.mark(wait, now));
            }
            report.groups.push(group);
        }
        for team in self.context.forming() {
            let mut forming = team.report(now);
            if team.processes.get().and_then(|processes| coverage.of(processes)) == Some(id) {
                rounds.mark(&mut forming.wait, now);
            }
            report.forming.push(forming);
        }
        report
    }

    /// Whether a wait may have stalled. One that began after the last search needs its whole limit.
    fn must_search(&self, now: Instant) -> bool {
        let (teams, forming) = (self.context.teams.all(), self.context.forming());
        let limits = teams.iter().map(|team| team.stall_time());
        let limits = limits.chain(forming.iter().map(|team| team.stall_time));
        limits
            .chain([self.stalls.next_stall])
            .flatten()
            .any(|time| now - self.stalls.searched >= time)
    }

    fn search(&mut self, now: Instant) {
        let (teams, coverage) = (&self.context.teams, Coverage::new(&self.context.teams));
        let mut waits = Vec::new();
        for team in teams.all() {
            let own = Vec::from_iter(team.calls(now).iter().flat_map(|call| call.wait));
            let covering = (!own.is_empty()).then(|| coverage.of(&team.processes())).flatten();
            waits.extend(own.into_iter().map(|wait| (wait, covering)));
        }
        for team in self.context.forming() {
            let covering = team.processes.get().and_then(|processes| coverage.of(processes));
            waits.push((team.report(now).wait, covering));
        }
        let stalls = &mut self.stalls;
        (stalls.searched, stalls.next_stall) = (now, None);
        stalls.rounds.retain(|&id, _| teams.team(id).is_some());
        for (wait, covering) in waits {
            let mut rest = wait.limit.and_then(|limit| limit.checked_sub(wait.length));
            if let Some(team) = covering.and_then(|id| teams.team(id)) {
                let rounds = stalls.rounds.entry(team.id()).or_default();
                rest = rest.or(rounds.is_unseen(&wait, now).then_some(Duration::ZERO));
                if rounds.is_turn(&wait, (team.roster().rank, team.roster().size()), now)
                    && team.monitor().with(|detector, now| detector.survey(Purpose::Stall, now))
                {
                    rounds.start(now);
                    note_hang();
                    stalls.surveys.push(team.id());
                }
            }
            stalls.next_stall = stalls.next_stall.into_iter().chain(rest).min();
        }
    }

    /// Lists the survey again if it has not ended.
    fn end_survey(&mut self, id: TeamId, now: Instant) {
        let Some(team) = self.context.teams.team(id) else { return };
        let Some(mut members) = surveyed(&*team) else { return self.stalls.surveys.push(id) };
        let own = team.roster().rank;
        members[own].standing = Standing::Answered(self.marked_report(id, now));
        let Some(warning) = warning(&members, own) else { return };
        log::warn!("{}", warning.text);
        for culprit in warning.culprits {
            match culprit == self.id() {
                true => self.stacks.ask(Asker::Rank(id, own, Purpose::Stall), now),
                false => _ = self.context.teams.ask_for_stack(culprit, Purpose::Stall),
            }
        }
    }
}
