//! All that the protocol of forming asks of the world. `system` gives it the real one, and the
//! tests a simulated cluster.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::engine_choice::EngineConfig;
use super::store::Store;
use super::tables::Processes;
use crate::base::error::{Error, Result};
use crate::base::id::{ProcessId, TeamId};
use crate::context::directory::{Process, UcxAddress};
use crate::fault::control::Purpose;
use crate::transport::local::listener::Address;

/// What came of trying a process's Unix socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Socket {
    Open,
    /// It shares this host, and the connection is made once it has tried this rank's socket too.
    Pending,
    /// It does not share this host.
    Absent,
    /// It was connected to this process, and has ended.
    Closed,
}

/// Why nothing more will come from a neighbour.
pub(super) enum LinkError {
    SocketClosed,
    /// With UCX's reason.
    Lost(String),
    Unreadable(postcard::Error),
}

/// What is held against a member that a live team knows, the strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Evidence {
    /// Its socket closed before it had left that team.
    Died,
    /// Its socket closed.
    Gone,
    /// A connection to it broke, which may have been the network's fault.
    Unreachable,
}

pub(super) type Suspect = (Evidence, ProcessId);

/// What neighbours send each other. It never changes, so simulated ranks can share one.
pub(super) trait Table: Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Table for T {}

pub(super) trait Io {
    fn store(&self) -> &dyn Store;

    /// The time since this rank began to form the team.
    fn now(&self) -> Duration;

    /// Sleeps for `limit`, or until something comes for the team. True if something has.
    async fn pause(&mut self, limit: Duration) -> bool;

    fn try_socket(&mut self, address: Address) -> Result<Socket>;

    /// Starts UCX, unless it runs already.
    fn open_network(&mut self) -> Result<UcxAddress>;

    /// Makes `rank` a neighbour: over UCX if it has an address here, and else over its open socket.
    fn link(
        &mut self,
        rank: usize,
        member: (ProcessId, TeamId),
        ucx: Option<UcxAddress>,
    ) -> Result<()>;

    /// Never blocks. Tables between two neighbours keep their order.
    fn send<T: Table>(&mut self, to: usize, table: &Arc<T>);

    fn receive<T: Table>(&mut self, from: usize) -> Result<Option<Arc<T>>, LinkError>;

    /// Tells the neighbours why the team will not form.
    fn send_failure(&mut self, cause: &Error);

    fn received_failure(&self) -> Option<Error>;

    /// What an earlier team has learnt of a process.
    fn known(&self, id: ProcessId) -> Option<Arc<Process>>;

    fn remember(&mut self, processes: &Arc<Processes>);

    /// Why this rank, whose network is open, will not use libucc, if it will not.
    fn without_libucc(&mut self, config: EngineConfig, processes: &Processes) -> Option<String>;

    /// Whether a live team of this process knows any other member.
    fn shares_a_live_team(&mut self) -> bool;

    /// A member that will never form the team, as the live teams or another rank's `report` show.
    fn find_death(&mut self, report: Option<Suspect>) -> Option<(Suspect, Error)>;

    /// How long forming lasts until its ranks warn, unless they never do or leave that to a live team.
    fn stall_time(&mut self) -> Option<Duration>;

    fn warn(&mut self, warning: &str);

    /// Has those of `ranks` that a live team knows print their stacks. For a timeout, waits for that.
    fn show_stacks(&mut self, ranks: &[usize], purpose: Purpose);

    /// Whether `ucc-rs status` waits for [`Io::tell_who_is_absent`]. This rank has joined `epoch`.
    fn is_asked_who_is_absent(&mut self, epoch: Option<&str>) -> bool;

    fn tell_who_is_absent(&mut self, ranks: Vec<usize>);
}
