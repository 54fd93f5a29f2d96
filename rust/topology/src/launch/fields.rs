//! Reads one launcher's variables.

use super::launchers::Launcher;
use crate::Variables;
use crate::error::{Error, bail, quoted};

/// A number, and the variable that holds it.
pub(super) type Field = Option<(&'static str, usize)>;

#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub(super) &'a Variables);

impl<'a> Fields<'a> {
    /// An empty variable counts as unset.
    pub(super) fn text(self, name: &str) -> Option<&'a str> {
        // A batch script has a rank and a task count, but is not a task.
        let is_batch_script = self.0.get("ENVIRONMENT").is_some_and(|kind| kind == "BATCH")
            && !self.0.contains_key("SLURM_STEP_NUM_TASKS");
        let text = self.0.get(name).filter(|_| !(is_batch_script && name.starts_with("SLURM_")));
        text.map(|text| text.trim()).filter(|text| !text.is_empty())
    }

    /// The first of `names` that is set.
    pub(super) fn first(self, names: &[&'static str]) -> Result<Field, Error> {
        let set = names.iter().find_map(|&name| Some((name, self.text(name)?)));
        let Some((name, text)) = set else { return Ok(None) };
        let number = match name {
            "SLURM_STEP_TASKS_PER_NODE" | "SLURM_TASKS_PER_NODE" => {
                let node = self.number(&["SLURM_NODEID"])?.unwrap_or(0);
                tasks_on_node(text, node).map_err(|error| error.context(name))?
            }
            _ => match text.parse() {
                Ok(number) => number,
                Err(_) => bail!("{name} must be a whole number, not {}", quoted(text)),
            },
        };
        Ok(Some((name, number)))
    }

    pub(super) fn number(self, names: &[&'static str]) -> Result<Option<usize>, Error> {
        Ok(self.first(names)?.map(|(_, number)| number))
    }

    /// A variable that shows that `launcher` has started this process, or one of its ancestors.
    pub(super) fn sign_of(self, launcher: &Launcher) -> Option<&'static str> {
        let mut signs = [launcher.rank].into_iter().chain(launcher.local_rank.iter().copied());
        let is_marked = launcher.marker.is_none_or(|name| self.text(name).is_some());
        signs.find(|name| is_marked && self.text(name).is_some())
    }

    /// Whether `launcher` gives this rank, and no other size than this.
    pub(super) fn agrees(self, launcher: &Launcher, rank: usize, size: Option<usize>) -> bool {
        let is_same = |theirs: Option<usize>| theirs.zip(size).is_none_or(|(a, b)| a == b);
        self.number(&[launcher.rank]) == Ok(Some(rank))
            && self.number(launcher.size).is_ok_and(is_same)
    }

    pub(super) fn local_size(
        self,
        launcher: &Launcher,
        size: usize,
    ) -> Result<Option<usize>, Error> {
        Ok(self.number(launcher.local_size)?.or(match self.number(launcher.hosts)? {
            Some(1) => Some(size),
            Some(hosts) if hosts == size => Some(1),
            _ => None,
        }))
    }
}

/// Slurm writes 2 tasks on each of three nodes, and 1 on a fourth, as `2(x3),1`.
fn tasks_on_node(list: &str, node: usize) -> Result<usize, Error> {
    let mut left = node;
    for entry in list.split(',') {
        let repeated = entry.strip_suffix(')').and_then(|entry| entry.split_once("(x"));
        let (tasks, nodes) = repeated.unwrap_or((entry, "1"));
        let (Ok(tasks), Ok(nodes)) = (tasks.parse(), nodes.parse::<usize>()) else {
            bail!("{} is not a list of task counts, such as 2(x3),1", quoted(list));
        };
        match left.checked_sub(nodes) {
            Some(rest) => left = rest,
            None => return Ok(tasks),
        }
    }
    bail!("{} has no count for node {node}", quoted(list))
}
