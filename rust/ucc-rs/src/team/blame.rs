//! Turns what is known about a failure into the error that names the rank at fault.

use std::collections::BTreeMap;
use std::time::Duration;

use super::roster::{MOST_NAMED, Roster};
use crate::base::error::{Error, ErrorKind};
use crate::call::origin::Origin;
use crate::call::signature::Signature;
use crate::context::message::Status;

/// Shows each side of a disagreement, the smallest first.
pub(crate) fn mismatch(roster: &Roster, signatures: &[(usize, Signature)]) -> Error {
    let mut sides: Vec<(Signature, Vec<usize>)> = Vec::new();
    for &(rank, signature) in signatures {
        match sides.iter_mut().find(|(side, _)| side.matches(signature)) {
            Some((_, ranks)) => ranks.push(rank),
            None => sides.push((signature, vec![rank])),
        }
    }
    sides.sort_by_key(|(_, ranks)| ranks.len());
    let origins_differ = sides.windows(2).any(|pair| pair[0].0.origin() != pair[1].0.origin());
    let shown = sides.iter().take(MOST_NAMED).map(|(signature, ranks)| {
        let call = signature.describe(|root| roster.global(root));
        let from =
            if origins_differ { format!(", from {}", signature.origin()) } else { String::new() };
        format!("{} {call}{from}", roster.label_all(ranks))
    });
    let cure = match origins_differ {
        true => {
            "Every rank must post a call from the same place: check that all attach the callback \
             at the same point, and that it has raised on none. Its collectives keep the program's \
             order only on the group of its future, and elsewhere they race with other calls. Wait \
             for the future that `then` returns before you post there, or give the callback a \
             group of its own."
        }
        false => {
            "Every rank must make the same call, with the same size, dtype, root and reduce op."
        }
    };
    let message = format!("{}. {cure}", Vec::from_iter(shown).join("; "));
    Error::new(ErrorKind::Mismatch, message)
}

/// Finds the pair that disagrees. `counts[a][b]` is what `a` sends to `b` and expects from it.
pub(crate) fn uneven_counts(roster: &Roster, counts: &[Vec<(usize, usize)>]) -> Error {
    let ranks = || 0..counts.len();
    let mut pairs = ranks().flat_map(|from| ranks().map(move |to| (from, to)));
    let side = match pairs.find(|&(from, to)| counts[from][to].0 != counts[to][from].1) {
        Some((from, to)) => format!(
            "{} sends {} elements to {}, which expects {}",
            roster.label(from),
            counts[from][to].0,
            roster.label(to),
            counts[to][from].1
        ),
        None => "the ranks' sizes differ".to_owned(),
    };
    Error::new(ErrorKind::Mismatch, format!("{side}. Each pair of ranks must agree on its sizes."))
}

pub(super) fn died(roster: &Roster, rank: usize) -> Error {
    let message = format!(
        "{} died: it crashed or was killed. Its own log, or its host's, says why.",
        roster.label(rank)
    );
    Error::new(ErrorKind::PeerLost, message)
}

pub(super) fn unreachable(roster: &Roster, rank: usize, reason: &str) -> Error {
    let message = format!(
        "{} died, or the network to it failed (UCX: {reason}). Its own log, or its host's, says which.",
        roster.label(rank)
    );
    Error::new(ErrorKind::PeerLost, message)
}

pub(super) fn left(roster: &Roster, rank: usize) -> Error {
    let message = format!(
        "{} exited or destroyed the group without taking part. Look for an error in its log.",
        roster.label(rank)
    );
    Error::new(ErrorKind::PeerLost, message)
}

pub(super) fn left_early(roster: &Roster) -> Error {
    let message = format!(
        "{} exited before its GPU had finished the group's calls. Call destroy_process_group() first.",
        roster.label(roster.rank)
    );
    Error::new(ErrorKind::Closed, message)
}

pub(super) fn declined(roster: &Roster, rank: usize) -> Error {
    let who = roster.label(rank);
    let message = format!("{who} exited or destroyed the group without receiving it.");
    Error::new(ErrorKind::PeerLost, message)
}

/// `witness` has left after `cause` failed another of its groups.
pub(super) fn reported(roster: &Roster, witness: usize, cause: &Error) -> Error {
    let witness = roster.label(witness);
    Error::new(cause.kind(), format!("{cause} (Reported by {witness} before it left.)"))
}

pub(super) fn aborted(roster: &Roster) -> Error {
    Error::new(ErrorKind::Closed, format!("{} aborted the group.", roster.label(roster.rank)))
}

/// What a call that timed out was waiting for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    /// Every rank, to post this collective.
    Collective(u64),
    /// One rank or any, to match a message.
    Message(Option<usize>),
    /// A callback of this rank, to return.
    Callback(Origin),
}

/// Finds the missing ranks from the answers to a roll call, the likeliest first cause first.
pub(super) fn missing(
    roster: &Roster,
    awaited: Awaited,
    answers: &BTreeMap<usize, Status>,
) -> Vec<usize> {
    let others = (0..roster.size()).filter(|&rank| rank != roster.rank);
    let mut missing: Vec<usize> = match awaited {
        Awaited::Collective(sequence) => {
            others.filter(|rank| answers.get(rank).is_none_or(|s| s.posted < sequence)).collect()
        }
        // The callback may be waiting for a rank that is silent.
        Awaited::Callback(_) => {
            return others
                .filter(|rank| !answers.contains_key(rank))
                .chain([roster.rank])
                .collect();
        }
        Awaited::Message(None) => others.collect(),
        Awaited::Message(Some(peer)) => vec![peer],
    };
    // A rank may be late only because it waits for another.
    let mut next = 0;
    while let Some(rank) = missing.get(next) {
        next += 1;
        let Some(call) = answers.get(rank).and_then(|s| s.waiting_in.as_ref()) else { continue };
        let holds_it_up = |other: &usize| match call.peer {
            Some(global) => roster.global(*other) == global,
            None => !answers.contains_key(other),
        };
        let more = (0..roster.size()).filter(|r| *r != roster.rank && !missing.contains(r));
        missing.extend(Vec::from_iter(more.filter(holds_it_up)));
    }
    missing.sort_by_key(|rank| answers.get(rank).map(|status| status.waiting_in.is_some()));
    missing
}

/// `last_seen` is the last collective that all ranks are known to have entered. `report` is a
/// failure that a missing rank has had on another group.
pub(super) fn timeout(
    roster: &Roster,
    limit: Duration,
    awaited: Awaited,
    missing: &[usize],
    answers: &BTreeMap<usize, Status>,
    last_seen: Option<String>,
    report: Option<(usize, &Error)>,
) -> Error {
    let mut lines = Vec::from_iter(missing.iter().take(MOST_NAMED).map(|&rank| {
        let who = roster.label(rank);
        let seen = |call: &Option<String>| match call {
            Some(call) => format!("was last seen in {call}"),
            None => "has not been seen in any call on this group".to_owned(),
        };
        match answers.get(&rank) {
            None if rank == roster.rank => match awaited {
                Awaited::Callback(origin) => {
                    format!("{who} holds its calls back behind {origin}, which has not returned")
                }
                _ => format!("{who}, this rank, never posted the other half"),
            },
            None => format!("{who} does not answer (stopped, or cut off) and {}", seen(&last_seen)),
            Some(Status { last_call, waiting_in: None, .. }) => {
                format!("{who} is late and {}", seen(last_call))
            }
            Some(Status { waiting_in: Some(pending), .. }) => {
                format!("{who} is itself waiting in {}", pending.call)
            }
        }
    }));
    if let Some(rest) = missing.get(MOST_NAMED..).filter(|rest| !rest.is_empty()) {
        lines.push(format!("also {}", roster.label_all(rest)));
    }
    let finding = match lines.is_empty() {
        true => "Every rank has posted the call and answers, but its data does not move".to_owned(),
        false => format!("Missing: {}", lines.join("; ")),
    };
    let ending = match report {
        Some((rank, cause)) => format!("On another group, {} got: {cause}", roster.label(rank)),
        None => "If this wait is normal, raise the group's timeout.".to_owned(),
    };
    Error::new(ErrorKind::Timeout, format!("timed out after {limit:?}. {finding}. {ending}"))
}
