//! Which of the launchers whose variables a process has is the innermost.

use super::TORCHRUN;
use super::fields::Fields;
use super::launchers::{LAUNCHERS, Launcher, TORCH};
use crate::Variables;

const TORCH_VARIABLES: [&str; 4] = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];

/// The process that started this rank: its nearest ancestor that is not a part of the rank.
#[derive(Default)]
pub(crate) struct Daemon {
    pub(crate) name: String,
    /// Empty if they may not be read.
    pub(crate) variables: Variables,
}

/// Whether two processes are parts of one rank, as a wrapper script and its command are.
pub(crate) fn has_same_launchers(one: &Variables, other: &Variables) -> bool {
    LAUNCHERS.iter().all(|launcher| one.get(launcher.rank) == other.get(launcher.rank))
}

/// The launchers with variables of their own that are set, innermost first.
pub(super) fn outer_launchers(fields: Fields<'_>, daemon: &str) -> Vec<&'static Launcher> {
    let mut found = Vec::from_iter(LAUNCHERS.iter().filter(|l| fields.sign_of(l).is_some()));
    // Those before the daemon's are outside it after all, and it may have reused their variables.
    found.drain(..found.iter().position(|launcher| owns(launcher, daemon)).unwrap_or(0));
    found
}

/// The variables without PyTorch's, if those were set outside the innermost launcher. They are then
/// the same for all of its ranks, and describe none of them.
pub(super) fn without_inherited(
    variables: &Variables,
    outer: &[&Launcher],
    daemon: &Daemon,
) -> Variables {
    let (fields, mut kept) = (Fields(variables), variables.clone());
    let (Some((innermost, others)), Ok(Some(rank))) =
        (outer.split_first(), fields.number(&[TORCH.rank]))
    else {
        return kept;
    };
    // A launcher of one rank may well pass on the ranks that it was given.
    if fields.number(innermost.size) == Ok(Some(1)) {
        return kept;
    }
    let size = fields.number(TORCH.size).ok().flatten();
    let is_daemons = |name: &str| daemon.variables.get(name) == variables.get(name);
    let describe = |launcher: &&Launcher| {
        fields.number(launcher.size) == Ok(size) && fields.agrees(launcher, rank, size)
    };
    if owns(innermost, &daemon.name) && ["RANK", "LOCAL_RANK", TORCHRUN].into_iter().all(is_daemons)
    {
        kept.retain(|name, _| !(TORCH_VARIABLES.contains(&name.as_str()) && is_daemons(name)));
    } else if fields.text(TORCHRUN).is_none()
        && !fields.agrees(innermost, rank, size)
        && others.iter().any(describe)
    {
        kept.retain(|name, _| !TORCH_VARIABLES.contains(&name.as_str()));
    }
    kept
}

fn owns(launcher: &Launcher, daemon: &str) -> bool {
    launcher.daemons.iter().any(|name| daemon.starts_with(name))
}
