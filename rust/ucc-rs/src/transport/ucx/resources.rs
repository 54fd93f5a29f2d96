//! UCX's transports and devices, and which of them a rank uses.

use std::path::Path;

use serde::Serialize;
use ucc_rs_topology::process::{self, LocalRank, choose_network_devices};

use super::JobShape;
use crate::base::error::{Error, ErrorKind, Result};

/// UCX's transports that do not leave the host, by whether they carry messages or only copy.
const SHARED_MEMORY: [&str; 3] = ["self", "sysv", "posix"];
const LOCAL_COPIES: [&str; 3] = ["cma", "knem", "xpmem"];

/// A transport on a device, such as `tcp` on `eth0`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Resource {
    pub(super) transport: String,
    pub(super) device: String,
}

impl Resource {
    pub(super) fn is_tcp(&self) -> bool {
        self.transport == "tcp"
    }

    pub(super) fn is_shared_memory(&self) -> bool {
        SHARED_MEMORY.contains(&&*self.transport)
    }

    pub(super) fn is_rdma(&self) -> bool {
        let is_gpu =
            ["cuda", "rocm", "gdr", "ze_"].iter().any(|gpu| self.transport.starts_with(gpu));
        let is_local = self.is_shared_memory() || LOCAL_COPIES.contains(&&*self.transport);
        !(is_gpu || is_local || self.is_tcp())
    }

    /// No transport on AWS's EFA or Cray's uGNI can wake a thread.
    fn lacks_events(&self) -> bool {
        let device = self.device.split(':').next().unwrap_or_default();
        let driver = Path::new("/sys/class/infiniband").join(device).join("device/driver");
        self.transport == "srd"
            || self.transport.starts_with("ugni")
            || self.is_rdma() && driver.read_link().is_ok_and(|driver| driver.ends_with("efa"))
    }
}

fn network_devices(resources: &[Resource]) -> Vec<&str> {
    let network = resources.iter().filter(|each| each.is_tcp() || each.is_rdma());
    let mut devices = Vec::from_iter(network.map(|each| each.device.as_str()));
    devices.sort();
    devices.dedup();
    devices
}

/// Leaves TCP only the interfaces in `GLOO_SOCKET_IFNAME`, unless the user has named UCX's devices.
pub(super) fn keep_gloo_interfaces(resources: &mut Vec<Resource>) -> Result<()> {
    let names = std::env::var("GLOO_SOCKET_IFNAME").unwrap_or_default();
    if names.is_empty() || std::env::var_os("UCX_NET_DEVICES").is_some() {
        return Ok(());
    }
    let had_tcp = resources.iter().any(Resource::is_tcp);
    resources.retain(|each| !each.is_tcp() || names.split(',').any(|name| name == each.device));
    if had_tcp && !resources.iter().any(Resource::is_tcp) {
        let message = format!(
            "UCX can use no interface of GLOO_SOCKET_IFNAME={names}. `ucc-rs doctor` lists those \
             that it can."
        );
        return Err(Error::new(ErrorKind::System, message));
    }
    Ok(())
}

/// What a host has, as far as UCX's settings depend on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Hardware {
    pub(super) has_tcp: bool,
    pub(super) has_rdma: bool,
    /// False if some network device has to be polled. UCX passes such a device over, in silence,
    /// for a context that asks to be woken.
    pub(super) has_events: bool,
    /// This rank's network devices, as a value for `NET_DEVICES`, unless those are all.
    pub(super) devices: Option<String>,
}

impl Hardware {
    /// What UCX will probably find. A right guess saves starting it twice.
    pub(super) fn guess() -> Self {
        let transports = std::env::var("UCX_TLS").unwrap_or_else(|_| "all".to_owned());
        let allows = |names: &[&str]| {
            let is_named = names.iter().any(|name| transports.contains(name));
            transports == "all" || is_named != transports.starts_with('^')
        };
        let has_rdma = crate::base::error::has_rdma_device() && allows(&["ib", "rc", "dc", "ud"]);
        Self { has_tcp: allows(&["tcp"]), has_rdma, has_events: true, devices: None }
    }

    /// `usable` are those of the host's `resources` that this process can use.
    pub(super) fn new(resources: &[Resource], usable: &[Resource], local: LocalRank) -> Self {
        let (all, own) = (network_devices(resources), network_devices(usable));
        let is_users = std::env::var_os("UCX_NET_DEVICES").is_some();
        let chosen = if is_users { own } else { choose_network_devices(&own, local) };
        Self {
            has_tcp: usable.iter().any(Resource::is_tcp),
            has_rdma: usable.iter().any(Resource::is_rdma),
            has_events: !usable.iter().any(Resource::lacks_events),
            devices: (chosen != all).then(|| chosen.join(",")),
        }
    }
}

/// A process's place in its whole job, of which its first team may be a part.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub(super) job_size: usize,
    pub(super) local: LocalRank,
    pub(super) replaces_gloo: bool,
}

impl Placement {
    /// What the launcher says, and where it says nothing, what the team shows.
    pub(super) fn new(shape: JobShape) -> Self {
        let launch = process::launch().ok();
        let local = launch.as_ref().and_then(|launch| {
            let rank = launch.local_rank?;
            let size = launch.local_size.filter(|&size| size > rank);
            // With no launcher, every process is rank 0 of 1.
            (launch.world_size > 1 || size != Some(1)).then_some(LocalRank { rank, size })
        });
        Self {
            job_size: launch.map_or(0, |launch| launch.world_size).max(shape.size),
            local: local.unwrap_or(LocalRank { rank: shape.rank, size: None }),
            replaces_gloo: shape.replaces_gloo,
        }
    }

    /// How many ranks this host has, or is unlikely to exceed.
    pub(super) fn local_ranks(self) -> usize {
        self.local.size.unwrap_or(self.job_size.min(16))
    }
}
