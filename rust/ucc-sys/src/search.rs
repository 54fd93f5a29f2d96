//! Finds the libraries.
//!
//! A process can hold one UCX only: its parts name each other by soname, so a second libucp would
//! bind to the first one's libucs. So if a libucs is loaded, the libucp beside it is used.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::shared_object::SharedObject;
use crate::signals::Handlers;
use crate::ucc::Ucc;
use crate::ucp::Ucp;

const UCC: &str = "libucc.so.1";
const UCP: &str = "libucp.so.0";
const UCS: &str = "libucs.so.0";

/// Each library, or the places that were tried and what was wrong with each.
#[derive(Debug)]
pub struct Libraries {
    /// UCX.
    pub ucp: Result<Ucp, String>,
    /// libucc. Where it is loaded, so is `ucp`, and that is the UCX it uses.
    pub ucc: Result<Ucc, String>,
}

/// Loads both libraries for the life of the process; only the first call's arguments count.
///
/// Looks under `prefixes`, then where the system's loader looks, and for UCX last in the folders
/// `fallbacks`. A UCX that is already loaded, or that libucc brings with it, comes before all these.
pub fn load(prefixes: &[PathBuf], fallbacks: &[PathBuf]) -> &'static Libraries {
    static LIBRARIES: OnceLock<Libraries> = OnceLock::new();
    LIBRARIES.get_or_init(|| {
        let mut folders: Vec<_> = prefixes
            .iter()
            .flat_map(|prefix| [prefix.clone(), prefix.join("lib"), prefix.join("lib64")])
            .map(Some)
            .collect();
        folders.push(None);
        let find_ucc = || first_usable(UCC, &folders, open_ucc);
        let ucc = find_ucc();
        let fallbacks = fallbacks.iter().cloned().map(Some);
        let ucp_folders: Vec<_> = folders.iter().cloned().chain(fallbacks).collect();
        let ucp = resident_ucp().unwrap_or_else(|| first_usable(UCP, &ucp_folders, open_ucp));
        let ucp = ucp.map(keep_loaded);
        // A libucc whose UCX is not on the loader's paths can only load after that UCX.
        let ucc = ucc.or_else(|error| if ucp.is_ok() { find_ucc() } else { Err(error) });
        Libraries { ucp, ucc: ucc.map(keep_loaded) }
    })
}

fn keep_loaded<T>((object, functions): (SharedObject, T)) -> T {
    object.keep();
    functions
}

/// Tries `name` in each folder, where `None` stands for the loader's own search.
fn first_usable<T>(
    name: &str,
    folders: &[Option<PathBuf>],
    open: fn(&Path) -> Result<T, String>,
) -> Result<T, String> {
    let mut attempts = Vec::new();
    for folder in folders {
        let path = folder.as_ref().map_or_else(|| name.into(), |folder| folder.join(name));
        let is_absent = folder.is_some() && path.try_exists().is_ok_and(|exists| !exists);
        let cause = match if is_absent { Err("no such file".to_owned()) } else { open(&path) } {
            Ok(found) => return Ok(found),
            Err(cause) => cause,
        };
        let place = folder.as_ref().map_or("the loader's paths".into(), |at| at.to_string_lossy());
        attempts.push(format!("{place} ({cause})"));
    }
    Err(format!("found no usable {name} in {}", attempts.join(", ")))
}

fn open_ucc(path: &Path) -> Result<(SharedObject, Ucc), String> {
    let object = open_keeping_handlers(path)?;
    let ucc = Ucc::bind(&object)?;
    resident_ucp().ok_or("it does not use UCX")??.0.keep();
    Ok((object, ucc))
}

fn open_ucp(path: &Path) -> Result<(SharedObject, Ucp), String> {
    // A UCX that was opened and rejected may have stayed loaded.
    if let Some(found) = resident_ucp() {
        return found;
    }
    // An installation without run paths finds its own parts only if they are already loaded.
    let parts: Vec<_> = ["libucm.so.0", UCS, "libuct.so.0"]
        .into_iter()
        .filter(|_| path != Path::new(UCP))
        .filter_map(|part| open_keeping_handlers(&path.with_file_name(part)).ok())
        .collect();
    let found = bind_ucp(path);
    drop(parts);
    found
}

fn bind_ucp(path: &Path) -> Result<(SharedObject, Ucp), String> {
    let object = open_keeping_handlers(path)?;
    let ucp = Ucp::bind(&object)?;
    Ok((object, ucp))
}

/// The libucp that belongs to the loaded libucs, if there is such a libucs.
fn resident_ucp() -> Option<Result<(SharedObject, Ucp), String>> {
    let ucs = SharedObject::resident(UCS)?;
    Some(ucs.file_of("ucs_status_string").and_then(|file| {
        let is_loaded = SharedObject::resident(UCP).is_some();
        let path = if is_loaded { UCP.into() } else { file.with_file_name(UCP) };
        bind_ucp(&path).map_err(|cause| {
            format!("the process has loaded {}, whose {UCP} is unusable: {cause}", file.display())
        })
    }))
}

fn open_keeping_handlers(path: &Path) -> Result<SharedObject, String> {
    let handlers = Handlers::save();
    let object = SharedObject::open(path)?;
    if let Some(ucs) = SharedObject::resident(UCS) {
        handlers.restore(&ucs);
    }
    Ok(object)
}

/// The prefixes in `UCC_RS_LIBRARY_PATH`, for a test that needs the real libraries. Where it is
/// unset, says that `what` is left out, or panics in CI.
#[doc(hidden)]
pub fn prefixes_for_test(what: &str) -> Option<Vec<PathBuf>> {
    let paths = std::env::var_os("UCC_RS_LIBRARY_PATH").filter(|paths| !paths.is_empty());
    if paths.is_none() {
        let notice = format!("{what}: UCC_RS_LIBRARY_PATH does not name libucc's prefix");
        assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI must test {notice}");
        // The test harness hides what `eprintln!` prints in a test that passes.
        let _ = writeln!(std::io::stderr(), "left out {notice}");
    }
    paths.map(|paths| std::env::split_paths(&paths).collect())
}
