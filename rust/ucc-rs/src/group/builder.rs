//! The settings with which a process joins a group.

use std::time::Duration;

use ucc_rs_topology::process;

use super::Group;
use crate::base::error::{Error, ErrorKind};
use crate::team::bootstrap::store::Store;
use crate::team::{Team, TeamSpec};

/// Says how to join a [`Group`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    name: String,
    rank_and_size: Option<(usize, usize)>,
    timeout: Duration,
}

impl Builder {
    pub(super) fn new() -> Self {
        let timeout = Duration::from_secs(30 * 60);
        Self { name: "world".to_owned(), rank_and_size: None, timeout }
    }

    /// This process's rank among `size`. By default both come from torchrun, srun or mpirun, and
    /// with none of them the process is alone.
    pub fn rank(self, rank: usize, size: usize) -> Self {
        Self { rank_and_size: Some((rank, size)), ..self }
    }

    /// What errors call the group, in place of "world".
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// How long joining, and each call, may wait for another rank. The default is 30 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Returns when every rank has called it with the same store.
    pub fn join(self, store: &dyn Store) -> Result<Group, Error> {
        let Self { name, rank_and_size, timeout } = self;
        let (rank, size) = rank_and_size.map_or_else(from_launcher, Ok)?;
        let (global_ranks, engine, deterministic) = (Vec::new(), None, None);
        let spec = TeamSpec { name, rank, size, global_ranks, timeout, engine, deterministic };
        Ok(Group { team: Team::form(spec, store)?, rank, size })
    }
}

fn from_launcher() -> Result<(usize, usize), Error> {
    let launch = process::launch();
    let launch = launch.map_err(|error| Error::new(ErrorKind::Invalid, error.to_string()))?;
    Ok((launch.rank, launch.world_size))
}
