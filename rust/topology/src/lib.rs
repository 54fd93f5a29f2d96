//! A machine's cores, GPUs and NICs, and where the ranks of a job belong on it.
//!
//! `read` turns sysfs, hwloc XML or saved JSON into a [`Machine`], and a [`View`] adds what one
//! process may use of it. The rest are pure functions of those two, except for [`process`], which
//! asks about the running process and changes it.

mod check;
mod cpus;
mod device;
mod draw;
mod error;
mod launch;
mod locality;
mod machine;
mod mesh;
mod plan;
pub mod process;
mod read;
#[cfg(test)]
mod tests;
mod view;
mod visibility;

pub use check::{Finding, Placement, Problem, check, oversubscribed_groups, table};
pub use cpus::CpuSet;
pub use device::{Gpu, Nic, PciAddress};
pub use error::Error;
pub use launch::Launch;
pub use machine::{Machine, NumaNode, Package};
pub use mesh::{Coordinate, Mesh, check_dimension_name};
pub use plan::Share;
pub use view::View;

/// Environment variables, by name.
pub type Variables = std::collections::BTreeMap<String, String>;
