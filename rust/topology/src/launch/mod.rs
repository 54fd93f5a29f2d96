//! What its launchers have told a process.
//!
//! Launchers nest, and a process inherits the variables of them all. The innermost decides. What it
//! does not say may come from an outer one that gives the same rank and size.

mod fields;
mod launchers;
mod nesting;

use fields::Fields;
use launchers::{Launcher, PRTERUN, TORCH, TORCH_OR_DEEPSPEED};
pub(crate) use nesting::{Daemon, has_same_launchers};
use nesting::{outer_launchers, without_inherited};

use crate::Variables;
use crate::error::{Error, bail};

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
    /// Those of `RANK`, `WORLD_SIZE` and `LOCAL_RANK` that are unset or an outer job's, and that a
    /// launcher gives.
    pub torch_variables: Variables,
    /// The names of the launchers that give this rank and size, innermost first.
    pub launchers: Vec<&'static str>,
    /// Whether the host's ranks inherit one affinity from one parent, as torchrun's do.
    pub(crate) has_common_affinity: bool,
    /// How many GPUs Slurm gave the step here, if it started the ranks itself.
    pub(crate) gpus_on_host: Option<usize>,
}

impl Launch {
    /// Reads the launchers' variables, and takes the launchers to be nested as they usually are.
    pub fn read(variables: &Variables) -> Result<Self, Error> {
        Self::read_under(variables, &Daemon::default())
    }

    /// Whether any launcher's variables are set.
    pub fn has_launcher(variables: &Variables) -> bool {
        let fields = Fields(variables);
        fields.text(TORCH.rank).is_some() || !outer_launchers(fields, "").is_empty()
    }

    /// If `daemon` is a launcher's, that launcher is the innermost.
    pub(crate) fn read_under(variables: &Variables, daemon: &Daemon) -> Result<Self, Error> {
        let outer = outer_launchers(Fields(variables), &daemon.name);
        let variables = without_inherited(variables, &outer, daemon);
        let fields = Fields(&variables);
        let has_torch_rank = fields.text(TORCH.rank).is_some();
        let torch = if has_torch_rank { &TORCH_OR_DEEPSPEED } else { &TORCH };
        let innermost = if has_torch_rank { Some(torch) } else { outer.first().copied() };
        let (rank, world_size) = match innermost {
            Some(innermost) => rank_and_size(fields, innermost, &outer)?,
            None if fields.number(TORCH.size)? > Some(1) => {
                bail!("WORLD_SIZE is set, but RANK is not. Set it too")
            }
            None => (0, 1),
        };
        let agreeing = outer.iter().copied().filter(|&launcher| {
            innermost.is_some_and(|innermost| innermost.name == launcher.name)
                || fields.agrees(launcher, rank, Some(world_size))
        });
        // Each of PyTorch's variables counts wherever it is set, so that a user can fill a gap.
        let sources = Vec::from_iter([torch].into_iter().chain(agreeing));
        let local_rank = first(&sources, |launcher| fields.number(launcher.local_rank))?;
        let local_size = match (world_size, local_rank) {
            (1, None) => Some(1),
            _ => first(&sources, |launcher| fields.local_size(launcher, world_size))?,
        };
        let local_size = local_size.or((world_size == 1).then_some(1));
        let local_rank = local_rank.or(match local_size {
            Some(1) => Some(0),
            Some(size) if size == world_size => Some(rank),
            _ => None,
        });

        let known =
            [("RANK", Some(rank)), ("WORLD_SIZE", Some(world_size)), ("LOCAL_RANK", local_rank)];
        let unset =
            known.into_iter().filter(|(name, _)| !outer.is_empty() && fields.text(name).is_none());
        let has_common_affinity = fields.text(TORCHRUN).is_some() || outer.is_empty();
        Ok(Self {
            rank,
            world_size,
            local_rank,
            local_size,
            torch_variables: unset
                .filter_map(|(name, value)| Some((name.to_owned(), value?.to_string())))
                .collect(),
            launchers: sources[usize::from(!has_torch_rank)..].iter().map(|l| l.name).collect(),
            has_common_affinity,
            gpus_on_host: fields.number(&["SLURM_GPUS_ON_NODE"])?.filter(|_| !has_common_affinity),
        })
    }

    /// The local rank and the number of ranks on this host.
    pub(crate) fn local(&self) -> Result<(usize, usize), Error> {
        let launcher = self.launchers.first().unwrap_or(&"the launcher");
        match (self.local_rank, self.local_size) {
            (Some(rank), Some(size)) if rank < size => Ok((rank, size)),
            (Some(rank), Some(size)) => bail!(
                "the local rank is {rank}, but this host's count of ranks is {size}. Check \
                 LOCAL_RANK and LOCAL_WORLD_SIZE"
            ),
            (Some(_), None) => {
                bail!("{launcher} does not say how many ranks this host has. Set LOCAL_WORLD_SIZE")
            }
            (None, Some(_)) => {
                bail!("{launcher} does not say which of this host's ranks this is. Set LOCAL_RANK")
            }
            (None, None) => bail!(
                "{launcher} does not say which of this host's ranks this is, and of how many. \
                 Set LOCAL_RANK and LOCAL_WORLD_SIZE. If the job has one host, the second is enough"
            ),
        }
    }
}

fn rank_and_size(
    fields: Fields<'_>,
    innermost: &Launcher,
    outer: &[&Launcher],
) -> Result<(usize, usize), Error> {
    let name = innermost.rank;
    let Some(rank) = fields.number(&[name])? else {
        let sign = fields.sign_of(innermost).unwrap_or_default();
        bail!("{sign} is set, but {name} is not. Set RANK and WORLD_SIZE");
    };
    // prterun starts a job of its own, so an outer launcher's rank can be equal only by chance.
    let inside_prterun = outer.iter().take_while(|launcher| launcher.name != PRTERUN.name);
    let agreeing = inside_prterun.copied().filter(|launcher| fields.agrees(launcher, rank, None));
    let sources = Vec::from_iter([&TORCH, innermost].into_iter().chain(agreeing));
    match first(&sources, |launcher| fields.first(launcher.size))? {
        Some((_, size)) if rank < size => Ok((rank, size)),
        Some((size_name, size)) => bail!("{name} ({rank}) must be less than {size_name} ({size})"),
        None if name == TORCH.rank => bail!("RANK is set, but WORLD_SIZE is not. Set it too"),
        None => bail!(
            "{} says that this is rank {rank} ({name}), but not of how many. Set WORLD_SIZE",
            innermost.name
        ),
    }
}

/// A field of the first of `sources` that has it. The others' variables are not read.
fn first<T>(
    sources: &[&Launcher],
    field: impl Fn(&Launcher) -> Result<Option<T>, Error>,
) -> Result<Option<T>, Error> {
    sources.iter().find_map(|launcher| field(launcher).transpose()).transpose()
}
