//! The routes that device memory takes, and their record for `describe`.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::base::counter::Traffic;

/// The reasons for staging that come from the setting.
pub(crate) const FORCED: &str = "UCC_RS_DEVICE_ROUTE is staged";
pub(crate) const NOT_ASKED_FOR: &str =
    "UCC_RS_DEVICE_ROUTE=direct is not set, so tensors for other hosts are staged";

/// The reason for any other route.
pub(crate) const PASSED_SELF_TEST: &str = "the route passed its self-test";

/// Ends the reason of a device that the CUDA driver does not know, for which staging is normal.
pub(super) const NOT_NVIDIA: &str = "the device is not an NVIDIA GPU";

/// A route that device memory takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum DeviceRoute {
    CudaIpc,
    Direct,
    Staged,
}

impl DeviceRoute {
    /// In the order of their numbers.
    pub(crate) const ALL: [Self; 3] = [Self::CudaIpc, Self::Direct, Self::Staged];
}

/// The part of a team's description that is about devices.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct DeviceReport {
    /// The route of the last collective.
    pub(super) collectives: Option<RouteChoice>,
    /// The route to each peer that has been tried.
    pub(super) peers: Vec<PeerChoice>,
    pub(super) routes: BTreeMap<DeviceRoute, Traffic>,
    /// The bytes that this rank has allocated for the team.
    pub(super) device_memory: usize,
    pub(super) pinned_memory: usize,
    /// `None` until this rank has sent from a device. All teams of the process share it.
    pub(super) send_pool: Option<PoolReport>,
}

/// In bytes.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct PoolReport {
    pub(crate) limit: usize,
    pub(crate) device_memory: usize,
    pub(crate) pinned_memory: usize,
    pub(crate) in_use: usize,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct RouteChoice {
    pub(super) route: DeviceRoute,
    pub(super) reason: String,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct PeerChoice {
    pub(super) rank: usize,
    pub(super) route: DeviceRoute,
    pub(super) reason: String,
}
