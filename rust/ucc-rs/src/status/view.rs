//! What `ucc-rs status --json` prints. `docs/debugging.md` describes the format.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;

use super::causes::{Cause, Kind, SHORTEST_WAIT};
use super::job::{Job, Pending, ProcessIndex, State, Team};
use super::report::Timing;
use crate::base::id::ProcessId;

/// It changes only if a key goes, or changes its meaning.
pub(super) const VERSION: u32 = 1;

/// This user's jobs on this host. Read it by serialising it.
#[derive(Serialize)]
pub struct HostStatus {
    pub(super) version: u32,
    pub(super) jobs: Vec<JobView>,
    /// The processes of this host that gave no report, and that no job accounts for.
    pub(super) unanswered: Vec<Unanswered>,
}

#[derive(Serialize)]
pub(super) struct Unanswered {
    pub(super) pid: u32,
    pub(super) reason: &'static str,
}

#[derive(Serialize)]
pub(super) struct JobView {
    ranks: Vec<RankView>,
    groups: Vec<GroupView>,
    causes: Vec<CauseView>,
    verdict: String,
}

#[derive(Serialize)]
struct RankView {
    rank: usize,
    host: Option<String>,
    pid: Option<u32>,
    state: State,
    stack: Option<String>,
}

#[derive(Serialize)]
struct GroupView {
    name: String,
    forming: bool,
    error: Option<String>,
    members: Vec<MemberView>,
    pending: Vec<CallView>,
    stragglers: Vec<usize>,
}

#[derive(Serialize)]
struct MemberView {
    rank: usize,
    host: Option<String>,
    pid: Option<u32>,
    last_call: Option<String>,
    waiting: Option<Timing>,
}

#[derive(Serialize)]
struct CallView {
    call: String,
    ranks: Vec<usize>,
    seconds: f64,
    waits_for: Vec<usize>,
}

#[derive(Serialize)]
struct CauseView {
    kind: Kind,
    ranks: Vec<usize>,
    waiting: Vec<usize>,
    seconds: f64,
    text: String,
}

impl Job<'_> {
    pub(super) fn view(&self, causes: &[Cause], stacks: &HashMap<ProcessId, String>) -> JobView {
        let mut ranks = Vec::from_iter(self.processes.iter().map(|process| RankView {
            rank: process.rank,
            host: process.identity().map(|identity| identity.host.clone()),
            pid: process.identity().map(|identity| identity.pid),
            state: process.state(),
            stack: process.member.and_then(|member| stacks.get(&member.id)).cloned(),
        }));
        ranks.sort_by_key(|view| view.rank);
        let mut groups = Vec::from_iter(self.teams.iter().map(|team| self.group_view(team)));
        groups.sort_by_cached_key(|GroupView { members, name, .. }| {
            (std::cmp::Reverse(members.len()), name.clone(), members.first().map(|m| m.rank))
        });
        let verdict = if causes.is_empty() { self.without_hang() } else { Cause::verdict(causes) };
        let causes = causes.iter().map(|cause| CauseView {
            kind: cause.kind,
            ranks: self.ranks(cause.culprits.iter().copied()),
            waiting: self.ranks(cause.waiting.iter().copied()),
            seconds: cause.longest_wait.as_secs_f64(),
            text: cause.text.clone(),
        });
        JobView { ranks, groups, causes: causes.collect(), verdict }
    }

    fn group_view(&self, team: &Team<'_>) -> GroupView {
        let members = team.members.iter().map(|&(process, group)| MemberView {
            rank: self.processes[process].rank,
            host: self.processes[process].identity().map(|identity| identity.host.clone()),
            pid: self.processes[process].identity().map(|identity| identity.pid),
            last_call: group.and_then(|group| group.last_call.clone()),
            waiting: group.map(|group| group.timing),
        });
        let call_view = |call: &Pending| CallView {
            call: call.name.clone(),
            ranks: self.ranks(call.posters.iter().map(|poster| poster.process)),
            seconds: call.posters.iter().map(|p| p.age.as_secs_f64()).fold(0.0, f64::max),
            waits_for: self.ranks(call.missing.iter().copied()),
        };
        GroupView {
            name: team.name.to_owned(),
            forming: team.is_forming,
            error: team.members.iter().find_map(|(_, group)| (*group)?.error.clone()),
            members: members.collect(),
            pending: self.calls[team.calls.clone()].iter().map(call_view).collect(),
            stragglers: self.ranks(stragglers(team)),
        }
    }

    /// The verdict on a job in which no rank is held up for long.
    fn without_hang(&self) -> String {
        let mut findings = vec![format!("no wait has lasted {} s", SHORTEST_WAIT.as_secs())];
        let silent =
            (0..self.processes.len()).filter(|&p| self.processes[p].state() == State::Silent);
        let silent = Vec::from_iter(silent);
        if !silent.is_empty() {
            findings
                .push(format!("no answer came from {} (stopped, or cut off)", self.label(&silent)));
        }
        let has_failed =
            |team: &&Team| team.members.iter().flat_map(|m| m.1).any(|g| g.error.is_some());
        let failed =
            BTreeSet::from_iter(self.teams.iter().filter(has_failed).map(|team| team.name));
        findings.extend(failed.into_iter().map(|name| format!("group {name:?} has failed")));
        let mut named = BTreeSet::new();
        for team in &self.teams {
            for straggler in stragglers(team).filter(|&straggler| named.insert(straggler)) {
                let who = self.label(&[straggler]);
                findings.push(format!("{who} is a straggler on group {:?}", team.name));
            }
        }
        findings.join("; ")
    }
}

fn stragglers(team: &Team<'_>) -> impl Iterator<Item = ProcessIndex> {
    let named = team.members.iter().find_map(|&(_, group)| group).map(|group| &group.stragglers);
    named.into_iter().flatten().filter_map(|&rank| Some(team.members.get(rank)?.0))
}
