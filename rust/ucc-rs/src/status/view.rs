//! What `ucc-rs status --json` prints. `docs/debugging.md` describes the format.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;

use super::causes::{Cause, Kind};
use super::job::{Job, Pending, ProcessIndex, State, Team};
use super::report::Timing;
use crate::base::id::ProcessId;
use crate::progress::lane::Needs;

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
    pub(super) verdict: String,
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
            error: error(team).cloned(),
            members: members.collect(),
            pending: self.calls[team.calls.clone()].iter().map(call_view).collect(),
            stragglers: self.ranks(stragglers(team)),
        }
    }

    /// The verdict on a job in which no rank holds another up for long.
    fn without_hang(&self) -> String {
        let is_silent = |&process: &usize| self.processes[process].state() == State::Silent;
        let silent = Vec::from_iter((0..self.processes.len()).filter(is_silent));
        let open = self.calls.iter().filter(|call| call.needs == Needs::AnyPeer);
        let receivers = open.flat_map(Pending::waiters).map(|poster| poster.process);
        let receivers = Vec::from_iter(BTreeSet::from_iter(receivers));
        let mut findings = Vec::new();
        if !silent.is_empty() {
            findings
                .push(format!("no answer came from {} (stopped, or cut off)", self.label(&silent)));
        }
        if !receivers.is_empty() {
            findings
                .push(format!("a receive from any rank is waiting on {}", self.label(&receivers)));
        }
        if let Some((team, error)) = self.teams.iter().find_map(|team| Some((team, error(team)?))) {
            findings.push(format!(
                "group {:?} has failed: {}",
                team.name,
                error.trim_end_matches('.')
            ));
        }
        findings.extend(findings.is_empty().then(|| "nothing is stuck".to_owned()));
        findings.extend(self.straggler_findings());
        findings.join("; ")
    }

    /// A straggler of one group that waits for another on a second group is left out.
    fn straggler_findings(&self) -> impl Iterator<Item = String> {
        let (mut named, mut held_up) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
        for team in self.teams.iter().filter(|team| stragglers(team).next().is_some()) {
            let slow = BTreeSet::from_iter(stragglers(team));
            slow.iter().for_each(|&rank| _ = named.entry(rank).or_default().insert(team.name));
            held_up.extend(team.members.iter().map(|m| m.0).filter(|rank| !slow.contains(rank)));
        }
        if named.keys().any(|rank| !held_up.contains(rank)) {
            named.retain(|rank, _| !held_up.contains(rank));
        }
        named.into_iter().map(|(rank, groups)| {
            let groups = Vec::from_iter(groups.iter().map(|name| format!("group {name:?}")));
            format!("{} is a straggler on {}", self.label(&[rank]), groups.join(" and "))
        })
    }
}

fn error<'a>(team: &Team<'a>) -> Option<&'a String> {
    team.members.iter().find_map(|&(_, group)| group?.error.as_ref())
}

fn stragglers(team: &Team<'_>) -> impl Iterator<Item = ProcessIndex> {
    let named = team.members.iter().find_map(|&(_, group)| group).map(|group| &group.stragglers);
    named.into_iter().flatten().filter_map(|&rank| Some(team.members.get(rank)?.0))
}
