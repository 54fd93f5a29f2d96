//! What torchrun, srun or mpirun has told a process.

use crate::Variables;
use crate::error::{Error, bail, quoted};

/// Each launcher's names for the rank, the world size, the local rank and the local size. The
/// first that is set counts: torchrun may run under mpirun, and either under Slurm.
const LAUNCHERS: [[&str; 4]; 5] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
    ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_TASKS_PER_NODE"],
];

/// torchrun sets this for its ranks, and does not have it itself.
pub(crate) const TORCHRUN: &str = "TORCHELASTIC_RUN_ID";

/// A process's ranks in its job. With no launcher it is rank 0 of 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The global rank.
    pub rank: usize,
    /// How many ranks the job has.
    pub world_size: usize,
    /// Its rank on this host, if the launcher says.
    pub local_rank: Option<usize>,
    /// How many ranks are on this host, if the launcher says.
    pub local_size: Option<usize>,
    /// Those of `RANK`, `WORLD_SIZE` and `LOCAL_RANK` that are unset, and that Slurm or MPI gives.
    pub torch_variables: Variables,
    /// Whether the host's ranks inherit one affinity from one parent, as torchrun's do.
    pub(crate) has_common_affinity: bool,
    /// How many GPUs Slurm gave the step here, if it started the ranks itself.
    pub(crate) gpus_on_host: Option<usize>,
}

impl Launch {
    /// Reads the launcher's variables. An empty one counts as unset.
    pub fn read(variables: &Variables) -> Result<Self, Error> {
        // A batch script has a rank and a task count, but is not a task.
        let is_batch_script = variables.get("ENVIRONMENT").is_some_and(|kind| kind == "BATCH")
            && !variables.contains_key("SLURM_STEP_NUM_TASKS");
        let text = |name: &str| {
            let text =
                variables.get(name).filter(|_| !(is_batch_script && name.starts_with("SLURM_")));
            text.map(|text| text.trim()).filter(|text| !text.is_empty())
        };
        let number = |name: &str| {
            let bad = |text| Error::new(format!("{name} must be a whole number, not {text}"));
            text(name).map(|text| text.parse().map_err(|_| bad(quoted(text)))).transpose()
        };
        let source = |field: usize| {
            LAUNCHERS.iter().map(|names| names[field]).find(|name| text(name).is_some())
        };
        let value = |field| source(field).map_or(Ok(None), number);

        let (rank, world_size) = match (source(0).zip(value(0)?), source(1).zip(value(1)?)) {
            (Some((name, rank)), Some((size_name, size))) if rank >= size => {
                bail!("{name} ({rank}) must be less than {size_name} ({size})")
            }
            (Some((_, rank)), Some((_, size))) => (rank, size),
            (Some((name, _)), None) => bail!("{name} is set, but WORLD_SIZE is not. Set it too"),
            (None, Some(("WORLD_SIZE", 2..))) => {
                bail!("WORLD_SIZE is set, but RANK is not. Set it too")
            }
            // salloc's shell has a task count, but is not a task.
            (None, _) => (0, 1),
        };
        let is_alone = world_size == 1 && source(2).is_none();
        let local_rank = if is_alone { Some(0) } else { value(2)? };
        let local_size = match source(3) {
            _ if is_alone => Some(1),
            Some(name) if name.ends_with("TASKS_PER_NODE") => {
                let node = number("SLURM_NODEID")?.unwrap_or(0);
                let tasks = tasks_on_node(text(name).unwrap_or_default(), node);
                Some(tasks.map_err(|error| error.context(name))?)
            }
            None => number("SLURM_NTASKS_PER_NODE")?.or((world_size == 1).then_some(1)),
            Some(name) => number(name)?,
        };

        let has_outer = LAUNCHERS[1..].iter().any(|names| text(names[0]).is_some());
        let known = LAUNCHERS[0].into_iter().zip([Some(rank), Some(world_size), local_rank]);
        let unset = known.filter(|(name, _)| has_outer && text(name).is_none());
        let has_common_affinity = text(TORCHRUN).is_some() || !has_outer;
        Ok(Self {
            rank,
            world_size,
            local_rank,
            local_size,
            torch_variables: unset
                .filter_map(|(name, value)| Some((name.to_owned(), value?.to_string())))
                .collect(),
            has_common_affinity,
            gpus_on_host: number("SLURM_GPUS_ON_NODE")?.filter(|_| !has_common_affinity),
        })
    }

    /// The local rank and the number of ranks on this host.
    pub(crate) fn local(&self) -> Result<(usize, usize), Error> {
        match (self.local_rank, self.local_size) {
            (Some(rank), Some(size)) if rank < size => Ok((rank, size)),
            (Some(rank), Some(size)) => bail!(
                "the local rank is {rank}, but this host has {size} ranks. Check LOCAL_RANK and \
                 LOCAL_WORLD_SIZE"
            ),
            _ => bail!(
                "the launcher does not say which of this host's ranks this is, and of how many. \
                 Set LOCAL_RANK and LOCAL_WORLD_SIZE"
            ),
        }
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
