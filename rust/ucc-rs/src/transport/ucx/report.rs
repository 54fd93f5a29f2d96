//! What this host has for reaching others.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::config::{self, UcpContext};
use super::resources::{Placement, Resource};
use super::{JobShape, locked_memory};
use crate::base::error::{Error, Result};

/// What [`network_report`] returns. Read it by serialising it, to JSON for example.
#[derive(Clone, Debug, Serialize)]
pub struct NetworkReport {
    ucx: Found,
    libucc: Found,
    transports: Vec<Resource>,
}

#[derive(Clone, Debug, Default, Serialize)]
struct Found {
    path: Option<PathBuf>,
    version: Option<String>,
    /// Why the library is missing or does not start.
    error: Option<String>,
}

impl Found {
    fn new(library: Result<(&Path, (u32, u32, u32)), &String>) -> Self {
        match library {
            Ok((path, (major, minor, release))) => Self {
                path: Some(path.into()),
                version: Some(format!("{major}.{minor}.{release}")),
                error: None,
            },
            Err(reason) => Self { error: Some(reason.clone()), ..Self::default() },
        }
    }
}

/// Loads UCX and libucc as a team would, and tells what was found.
pub fn network_report() -> Result<NetworkReport> {
    let libraries = config::libraries()?;
    let mut report = NetworkReport {
        ucx: Found::new(libraries.ucp.as_ref().map(|ucp| (&*ucp.path, ucp.version))),
        libucc: Found::new(libraries.ucc.as_ref().map(|ucc| (&*ucc.path, ucc.version))),
        transports: Vec::new(),
    };
    let describe = |error: Error| error.with_memory_limits().to_string();
    match UcpContext::probe(Placement::new(JobShape { rank: 0, size: 1, replaces_gloo: false })) {
        Ok((_, resources)) => {
            report.ucx.error = locked_memory::usable(resources.clone()).err().map(describe);
            report.transports = resources;
        }
        Err(error) => report.ucx.error = Some(describe(error)),
    }
    Ok(report)
}
