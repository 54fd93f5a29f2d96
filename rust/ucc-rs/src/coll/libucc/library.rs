//! libucc's library and context objects, which hold its UCX worker and connections.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use ucc_sys::ucc::*;

use crate::base::error::{Error, ErrorKind, Result};
use crate::transport::ucx::config;

/// libucc's transports for accelerators and for network offload, none of which serves us.
const OTHER_TRANSPORTS: [&str; 5] = ["cuda", "nccl", "rccl", "mlx5", "sharp"];

/// How many team ids libucc's tags have room for.
pub(super) const TEAM_IDS: u16 = 1 << 15;

/// Contexts that wait for the next [`Library::open`]. The lock also serialises `ucc_init` and
/// `ucc_finalize`, which share unguarded state.
///
/// Destroying a context flushes its connections, and spins until every peer has answered or
/// exited. So one that has had a team is used again, with its connections, and never destroyed.
static SPARE: Mutex<Vec<Context>> = Mutex::new(Vec::new());

/// A libucc context, shared by any number of communicators.
pub(crate) struct Library {
    pub(super) ucc: &'static Ucc,
    process: u32,
    context: Mutex<Context>,
}

pub(super) struct Context {
    lib: ucc_lib_h,
    pub(super) handle: ucc_context_h,
    process: u32,
    /// Every id that a team has had. None is used twice, as messages for it may still arrive.
    pub(super) team_ids: HashSet<u16>,
}

// SAFETY: libucc is initialised for use from any thread, and `Library` lets in one at a time.
unsafe impl Send for Context {}

impl Library {
    /// Involves no other rank. Call it once our own worker has started, whose NICs it takes.
    pub(crate) fn open(ucc: &'static Ucc) -> Result<Arc<Self>> {
        let process = std::process::id();
        let mut spare = SPARE.lock();
        // After a fork, the parent still uses the sockets of its contexts.
        spare.retain(|context| context.process == process);
        let context = spare.pop().map_or_else(|| Context::create(ucc), Ok)?;
        Ok(Arc::new(Self { ucc, process, context: Mutex::new(context) }))
    }

    /// Held around every call on the context, its teams and their requests.
    pub(super) fn lock(&self) -> MutexGuard<'_, Context> {
        self.context.lock()
    }

    /// Whether this process is a fork of the one that opened it, and must leave it alone.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let context = self.context.get_mut();
        let mut spare = SPARE.lock();
        if context.team_ids.is_empty() {
            // SAFETY: both are live and not used again, and with no team there is no connection.
            unsafe {
                (self.ucc.ucc_context_destroy)(context.handle);
                (self.ucc.ucc_finalize)(context.lib);
            }
        } else if context.team_ids.len() < usize::from(TEAM_IDS / 4) {
            spare.push(Context { team_ids: std::mem::take(&mut context.team_ids), ..*context });
        }
    }
}

impl Context {
    fn create(ucc: &Ucc) -> Result<Self> {
        let lib = initialise(ucc)?;
        let handle = create_context(ucc, lib).inspect_err(|_| {
            // SAFETY: `lib` is live, has no context, and is not used again.
            unsafe { (ucc.ucc_finalize)(lib) };
        })?;
        Ok(Self { lib, handle, process: std::process::id(), team_ids: HashSet::new() })
    }
}

fn initialise(ucc: &Ucc) -> Result<ucc_lib_h> {
    let params = ucc_lib_params_t {
        mask: UCC_LIB_PARAM_FIELD_THREAD_MODE,
        thread_mode: UCC_THREAD_MULTIPLE,
        ..Default::default()
    };
    let (mut config, mut lib) = (null_mut(), null_mut());
    // SAFETY: the pointers are to locals, and the configuration is used only once it is read.
    let status = unsafe {
        check(ucc, "read its settings", (ucc.ucc_lib_config_read)(null(), null(), &mut config))?;
        let status =
            (ucc.ucc_init_version)(ucc.version.0, ucc.version.1, &params, config, &mut lib);
        (ucc.ucc_lib_config_release)(config);
        status
    };
    check(ucc, "start", status).map(|()| lib)
}

/// Without an out-of-band exchange libucc's context waits for nobody, and its connections survive
/// a peer's death.
fn create_context(ucc: &Ucc, lib: ucc_lib_h) -> Result<ucc_context_h> {
    let params = ucc_context_params_t {
        mask: UCC_CONTEXT_PARAM_FIELD_TYPE,
        r#type: UCC_CONTEXT_EXCLUSIVE,
        ..Default::default()
    };
    let is_set = |name: &str| std::env::var_os(name).is_some();
    let unwanted = OTHER_TRANSPORTS
        .into_iter()
        .filter(|_| !is_set("UCC_TLS") && !is_set("UCC_CL_BASIC_TLS"))
        .filter(|name| !is_set(&format!("UCC_TL_{}_TUNE", name.to_uppercase())))
        .filter_map(|name| CString::new(format!("tl/{name}")).ok());
    // As for our own worker: the rank's NICs, and the hint by which UCX chooses between RC and DC.
    let settings = [
        ("NET_DEVICES", config::chosen_devices()),
        ("ESTIMATED_NUM_EPS", config::estimated_endpoints().map(|count| count.to_string())),
    ];
    let settings = settings.into_iter().filter(|(name, _)| !is_set(&format!("UCC_{name}")));
    let settings =
        settings.filter_map(|(name, value)| CString::new(name).ok().zip(CString::new(value?).ok()));
    let (mut config, mut context) = (null_mut(), null_mut());
    // SAFETY: `lib` is live, the other pointers are to locals and C strings, and the configuration
    // is used only once it is read.
    let status = unsafe {
        check(ucc, "read its settings", (ucc.ucc_context_config_read)(lib, null(), &mut config))?;
        for name in unwanted {
            // A score of 0 turns it off. This fails only where the transport is absent.
            (ucc.ucc_context_config_modify)(config, name.as_ptr(), c"TUNE".as_ptr(), c"0".as_ptr());
        }
        for (name, value) in settings {
            (ucc.ucc_context_config_modify)(config, null(), name.as_ptr(), value.as_ptr());
        }
        let status = (ucc.ucc_context_create)(lib, &params, config, &mut context);
        (ucc.ucc_context_config_release)(config);
        status
    };
    check(ucc, "open its transports", status).map(|()| context)
}

/// Passes any status that is not a failure.
pub(super) fn check(ucc: &Ucc, action: &str, status: ucc_status_t) -> Result<()> {
    if status >= UCC_OK {
        return Ok(());
    }
    // SAFETY: libucc returns a static string for any status.
    let cause = unsafe { CStr::from_ptr((ucc.ucc_status_string)(status)) };
    Err(failure(action, &cause.to_string_lossy()))
}

pub(super) fn failure(action: &str, cause: &str) -> Error {
    let message = format!(
        "libucc could not {action}: {cause}. Check the UCC_* and UCX_* variables, or set \
         UCC_RS_ENGINE=native to do without libucc."
    );
    Error::new(ErrorKind::System, message)
}
