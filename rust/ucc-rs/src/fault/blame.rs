//! The texts of the errors that name the ranks at fault.

use std::time::Duration;

use super::control::Status;
use super::roster::{CallName, MOST_NAMED, Roster};
use crate::base::error::{Error, ErrorKind};
use crate::call::origin::Origin;
use crate::call::signature::Signature;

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
        Some((from, to)) => {
            let (sender, sent) = (roster.label(from), counts[from][to].0);
            let (receiver, expected) = (roster.label(to), counts[to][from].1);
            format!("{sender} sends {sent} elements to {receiver}, which expects {expected}")
        }
        None => "the ranks' sizes differ".to_owned(),
    };
    Error::new(ErrorKind::Mismatch, format!("{side}. Each pair of ranks must agree on its sizes."))
}

fn lost(who: &str, how: &str) -> Error {
    Error::new(ErrorKind::PeerLost, format!("{who} {how}"))
}

pub(crate) fn died(who: &str) -> Error {
    lost(who, "died: it crashed or was killed. Its own log, or its host's, says why.")
}

pub(crate) fn gone(who: &str) -> Error {
    lost(who, "died or exited. Its own log, or its host's, says why.")
}

pub(crate) fn unreachable(who: &str, reason: &str) -> Error {
    let cure = "Its own log, or its host's, says which.";
    lost(who, &format!("died, or the network to it failed (UCX: {reason}). {cure}"))
}

pub(super) fn left(roster: &Roster, rank: usize) -> Error {
    let how = "exited or destroyed the group without taking part. Look for an error in its log.";
    lost(&roster.label(rank), how)
}

pub(super) fn declined(roster: &Roster, rank: usize) -> Error {
    lost(&roster.label(rank), "exited or destroyed the group without receiving it.")
}

pub(crate) fn left_early(roster: &Roster) -> Error {
    let (who, cure) = (roster.label(roster.rank), "Call destroy_process_group() first.");
    let message = format!(
        "{who} exited before its GPU had finished the group's calls, or its sends had left. {cure}"
    );
    Error::new(ErrorKind::Closed, message)
}

/// `reporter` has left after `cause` failed another of its groups.
pub(super) fn reported(roster: &Roster, reporter: usize, cause: &Error) -> Error {
    let reporter = roster.label(reporter);
    Error::new(cause.kind(), format!("{cause} (Reported by {reporter} before it left.)"))
}

pub(crate) fn aborted(roster: &Roster) -> Error {
    Error::new(ErrorKind::Closed, format!("{} aborted the group.", roster.label(roster.rank)))
}

/// What is known about a rank that a timed-out call is missing.
pub(super) enum Finding<'a> {
    Answered(&'a Status),
    /// It did not answer. This is the last collective that all ranks are known to have entered.
    Silent(Option<CallName>),
    /// This rank itself, in this callback.
    InCallback(Origin),
    /// This rank itself, as the peer of its own message.
    ThisRank,
}

/// `report` is a failure that a missing rank has had on another group.
pub(super) fn timeout<'a>(
    roster: &Roster,
    limit: Duration,
    missing: &[usize],
    finding_on: impl Fn(usize) -> Finding<'a>,
    report: Option<(usize, &Error)>,
) -> Error {
    let seen = |call: Option<String>| match call {
        Some(call) => format!("was last seen in {call}"),
        None => "has not been seen in any call on this group".to_owned(),
    };
    let mut lines = Vec::from_iter(missing.iter().take(MOST_NAMED).map(|&rank| {
        let who = roster.label(rank);
        match finding_on(rank) {
            Finding::Answered(Status { last_call, waiting_in: None, .. }) => {
                format!("{who} is late and {}", seen(last_call.clone()))
            }
            Finding::Answered(Status { waiting_in: Some(pending), .. }) => {
                format!("{who} is itself waiting in {}", pending.call)
            }
            Finding::Silent(call) => {
                let seen = seen(call.map(|call| roster.call_name(call)));
                format!("{who} does not answer (stopped, or cut off) and {seen}")
            }
            Finding::InCallback(callback) => {
                format!("{who} holds its calls back behind {callback}, which has not returned")
            }
            Finding::ThisRank => format!("{who}, this rank, never posted the other half"),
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
