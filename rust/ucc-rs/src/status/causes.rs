//! Follows a job's waits to where they end: at a rank that waits for nobody, or in a cycle.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use serde::Serialize;

use super::job::{Job, Pending, Poster, ProcessIndex, State};
use super::report::Stall;
use crate::base::id::ProcessId;
use crate::fault::roster::MOST_NAMED;
use crate::progress::lane::Needs;

/// A shorter wait is no sign of a hang. Reports are not taken at one instant, so shorter ones could
/// also show a cycle that never was.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Late,
    Silent,
    Gone,
    NotAsked,
    Cycle,
    /// A call that lacks no rank in particular, and yet does not end.
    Blocked,
}

pub(crate) struct Cause {
    pub(crate) kind: Kind,
    pub(crate) culprits: Vec<ProcessIndex>,
    /// All that wait for it, also through others.
    pub(crate) waiting: Vec<ProcessIndex>,
    pub(crate) longest_wait: Duration,
    /// Whether it has stalled a wait, and no earlier warning can have named it.
    pub(crate) is_new_stall: bool,
    pub(crate) text: String,
}

impl Cause {
    pub(crate) fn verdict(causes: &[Self]) -> String {
        let mut texts = Vec::from_iter(causes.iter().take(MOST_NAMED).map(|c| c.text.clone()));
        let rest = causes.len() - texts.len();
        texts.extend((rest > 0).then(|| format!("and {rest} more")));
        texts.join("; ")
    }
}

impl Poster {
    /// Whether its process can do nothing else.
    fn is_blocked(&self) -> bool {
        self.wait.is_some_and(|wait| wait.length >= SHORTEST_WAIT || wait.stall.is_some())
    }

    fn length(&self) -> Duration {
        self.wait.map_or(self.age, |wait| wait.length)
    }
}

impl Pending {
    /// A program may poll a collective, or wait for it in a way that we do not see.
    pub(super) fn waiters(&self) -> impl Iterator<Item = &Poster> {
        let is_old = |poster: &Poster| poster.is_head && poster.length() >= SHORTEST_WAIT;
        self.posters.iter().filter(move |p| p.is_blocked() || is_old(p) && !self.missing.is_empty())
    }

    fn longest_wait(&self) -> Option<Duration> {
        self.waiters().map(Poster::length).max()
    }
}

/// By process: the calls that it is blocked in, and those that lack it.
struct Edges {
    blocked_in: Vec<Vec<usize>>,
    lacked_by: Vec<Vec<usize>>,
}

impl Job<'_> {
    /// The likeliest first cause comes first.
    pub(crate) fn causes(&self) -> Vec<Cause> {
        let empty = vec![Vec::new(); self.processes.len()];
        let mut edges = Edges { blocked_in: empty.clone(), lacked_by: empty };
        let mut awaited = Vec::from_iter(
            self.calls.iter().enumerate().filter_map(|(n, call)| Some((call.longest_wait()?, n))),
        );
        awaited.sort_by_key(|&(length, index)| (std::cmp::Reverse(length), index));
        for &(_, index) in &awaited {
            let blocked = self.calls[index].posters.iter().filter(|poster| poster.is_blocked());
            blocked.for_each(|poster| edges.blocked_in[poster.process].push(index));
            self.calls[index].missing.iter().for_each(|&late| edges.lacked_by[late].push(index));
        }

        // Each late process is named once, with the call that has waited longest for it.
        let mut late = BTreeMap::<_, Vec<ProcessIndex>>::new();
        for (index, process) in self.processes.iter().enumerate() {
            if let (Some(&call), []) =
                (edges.lacked_by[index].first(), &edges.blocked_in[index][..])
            {
                late.entry((process.state(), call)).or_default().push(index);
            }
        }
        let mut causes = Vec::from_iter(
            late.into_iter().map(|((state, call), late)| self.late(&edges, state, call, late)),
        );
        causes.extend(awaited.iter().filter_map(|&(_, call)| self.blocked(&edges, call)));

        let waiting = causes.iter().flat_map(|cause| &cause.waiting);
        let mut explained = BTreeSet::from_iter(waiting.copied());
        // A receive from any rank may wait for ever, and is a cause only if others wait behind it.
        causes.retain(|cause| !cause.text.is_empty());
        for start in (0..self.processes.len()).filter(|&p| !edges.blocked_in[p].is_empty()) {
            if !explained.contains(&start) {
                let cause = self.cycle(&edges, start);
                explained.extend(&cause.waiting);
                causes.push(cause);
            }
        }
        causes.sort_by_key(|cause| cause.kind == Kind::NotAsked);
        causes
    }

    /// The processes of these causes whose stacks are worth asking for.
    pub(crate) fn culprits(&self, causes: &[Cause]) -> Vec<ProcessId> {
        let culprits = causes.iter().flat_map(|cause| &cause.culprits);
        let members = culprits.filter_map(|&culprit| self.processes[culprit].member);
        members.filter(|m| m.report().is_some()).map(|m| m.id).take(MOST_NAMED).collect()
    }

    /// A cause with no text, which directly holds up `calls` and has done so for `age`.
    fn follow(
        &self,
        edges: &Edges,
        (kind, culprits): (Kind, Vec<ProcessIndex>),
        mut calls: Vec<usize>,
        age: Duration,
    ) -> Cause {
        let (mut seen, mut waiting, mut passed) =
            <(BTreeSet<_>, BTreeSet<_>, BTreeSet<_>)>::default();
        let (mut longest_wait, mut is_new, mut is_known) = (Duration::ZERO, false, false);
        while let Some(call) = calls.pop() {
            if !seen.insert(call) {
                continue;
            }
            for poster in self.calls[call].waiters() {
                waiting.insert(poster.process);
                longest_wait = longest_wait.max(poster.length());
                if let Some(wait) = poster.wait {
                    is_new |= wait.stall == Some(Stall::New);
                    is_known |= wait.stall == Some(Stall::Known) && wait.overdue() <= Some(age);
                }
                if poster.is_blocked() && passed.insert(poster.process) {
                    calls.extend(&edges.lacked_by[poster.process]);
                }
            }
        }
        let (waiting, is_new_stall) = (waiting.into_iter().collect(), is_new && !is_known);
        Cause { kind, culprits, waiting, longest_wait, is_new_stall, text: String::new() }
    }

    fn late(&self, edges: &Edges, state: State, call: usize, late: Vec<ProcessIndex>) -> Cause {
        let Pending { title, needs, posters, .. } = &self.calls[call];
        let (who, mut title) = (self.label(&late), title.clone());
        if let Needs::Peer(_) = needs {
            title = format!("rank {}'s {title}", self.processes[posters[0].process].rank);
        }
        let [is, has, does, was, it] = match late.len() {
            1 => ["is", "has", "does", "was", "it"],
            _ => ["are", "have", "do", "were", "them"],
        };
        let (kind, finding) = match state {
            State::Answers => (Kind::Late, format!("{is} late for")),
            State::Absent => (Kind::Late, format!("{has} not arrived for")),
            State::Silent => (
                Kind::Silent,
                format!("{does} not answer (stopped, or cut off) and {is} needed for"),
            ),
            State::Died => (Kind::Gone, format!("{has} died and {is} needed for")),
            State::Left => (Kind::Gone, format!("{has} left and {is} needed for")),
            State::NotAsked => (Kind::NotAsked, format!("{was} not reached and may be late for")),
        };
        let calls = late.iter().flat_map(|&process| &edges.lacked_by[process]).copied().collect();
        let age = self.calls[call].longest_wait().unwrap_or_default();
        let cause = self.follow(edges, (kind, late), calls, age);
        let text = format!("{who} {finding} {title}, and {} for {it}", wait(cause.waiting.len()));
        Cause { text, ..cause }
    }

    fn blocked(&self, edges: &Edges, index: usize) -> Option<Cause> {
        let call = Some(&self.calls[index]).filter(|call| call.missing.is_empty())?;
        let posters = Vec::from_iter(call.waiters().map(|poster| poster.process));
        let (who, title) = (self.label(&posters), &call.title);
        let cause = self.follow(edges, (Kind::Blocked, posters), vec![index], call.longest_wait()?);
        let text = match (call.needs, cause.waiting.len() - 1) {
            (Needs::Everyone(_), others) => format!(
                "every rank has come to {title}, but its data does not move, and {} for it",
                wait(others + 1)
            ),
            (Needs::AnyPeer, 0) => String::new(),
            (_, 0) => format!("{who} is blocked in {title}"),
            (_, others) => format!("{who} is blocked in {title}, and {} for it", wait(others)),
        };
        Some(Cause { text, ..cause })
    }

    /// The cycle that the waits of `process` lead to, if they lead to no other cause.
    fn cycle(&self, edges: &Edges, mut process: ProcessIndex) -> Cause {
        let (mut path, mut places) = (Vec::new(), HashMap::new());
        while !places.contains_key(&process) {
            places.insert(process, path.len());
            let call = edges.blocked_in[process][0];
            path.push((process, call));
            process = self.calls[call].missing[0];
        }
        let mut cycle = path.split_off(places[&process]);
        let lowest = (0..cycle.len()).min_by_key(|&nth| self.processes[cycle[nth].0].rank);
        cycle.rotate_left(lowest.unwrap_or(0));
        let steps = cycle.iter().enumerate().take(MOST_NAMED).map(|(nth, &(process, call))| {
            let next = self.processes[cycle[(nth + 1) % cycle.len()].0].rank;
            let title = &self.calls[call].title;
            format!("{} waits in {title} for rank {next}", self.label(&[process]))
        });
        let mut text = format!("a cycle of waits: {}", Vec::from_iter(steps).join(", and "));
        if cycle.len() > MOST_NAMED {
            text += &format!(", and so on through {} ranks", cycle.len());
        }
        let (culprits, calls): (Vec<_>, Vec<_>) = cycle.into_iter().unzip();
        let age = calls.iter().filter_map(|&call| self.calls[call].longest_wait()).min();
        let cause = self.follow(edges, (Kind::Cycle, culprits), calls, age.unwrap_or_default());
        Cause { text: format!("{text}. In all, {}", wait(cause.waiting.len())), ..cause }
    }
}

fn wait(ranks: usize) -> String {
    if ranks == 1 { "1 rank waits".to_owned() } else { format!("{ranks} ranks wait") }
}
