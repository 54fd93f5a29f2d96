//! The routes that device memory takes, and their record for `describe`.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::base::counter::Traffic;

/// The reasons for staging that come from the setting.
pub(crate) const FORCED: &str = "UCC_RS_DEVICE_ROUTE is staged";
pub(crate) const NOT_ASKED_FOR: &str =
    "UCC_RS_DEVICE_ROUTE=direct is not set, so tensors for other hosts are staged";

/// A route that device memory takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum DeviceRoute {
    CudaIpc,
    Direct,
    Staged,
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
