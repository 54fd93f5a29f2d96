//! Finds UCX, and configures it for the transports that this host has.

use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::ptr;

use parking_lot::Mutex;
use ucc_sys::Libraries;
use ucc_sys::ucp::*;

use super::locked_memory;
use super::resources::{Hardware, Placement, Resource, keep_gloo_interfaces};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::settings::Settings;

/// TCP's defaults suit neither large messages nor a peer that never answers.
const FOR_TCP: [(&str, &str); 3] = [
    // One fragment of a transfer, with its headers.
    ("TCP_TX_SEG_SIZE", "260k"),
    ("TCP_RX_SEG_SIZE", "260k"),
    // A blocking connect would hold every team of the process for minutes.
    ("TCP_CONN_NB", "y"),
];

/// These would slow RDMA down, so they apply where TCP is all there is.
const FOR_TCP_ALONE: [(&str, &str); 4] = [
    // Spares a copy of each fragment.
    ("ZCOPY_THRESH", "32k"),
    ("RNDV_SCHEME", "am"),
    // A handshake only adds latency. UCX then buffers all that comes early, so we limit what is sent.
    ("RNDV_THRESH", "inf"),
    // A second interface is more often a bridge that leads nowhere than a second rail.
    ("MAX_RNDV_RAILS", "1"),
];

/// Older versions take TCP's settings only without their prefix, which no other transport shares.
const FIRST_WITH_PREFIXES: (u32, u32, u32) = (1, 17, 0);

/// The devices and the number of endpoints of the last context that was opened.
static CHOSEN: Mutex<Option<(Option<String>, usize)>> = Mutex::new(None);

static FALLBACK_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds a folder in which to look for UCX if the system has none, such as that of a Python wheel.
/// It has no effect once UCX has been looked for.
pub fn add_fallback_library_folder(folder: PathBuf) {
    FALLBACK_FOLDERS.lock().push(folder);
}

/// The user's TCP segment sizes. UCX does not check a message against the receiver's, and writes
/// past its buffer if the sender's is larger.
pub(crate) fn settings_to_share() -> String {
    let show = |name| match std::env::var_os(name) {
        Some(value) => format!("{name}={}", value.to_string_lossy()),
        None => format!("{name} unset"),
    };
    ["UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"].map(show).join(" and ")
}

pub(crate) fn libraries() -> Result<&'static Libraries> {
    Ok(ucc_sys::load(&Settings::from_env()?.library_path, &FALLBACK_FOLDERS.lock()))
}

/// What this process's UCX context was given as `NET_DEVICES`, for libucc to use too. `None` if
/// the user has set that, or if no device is left out.
pub(crate) fn chosen_devices() -> Option<String> {
    CHOSEN.lock().clone()?.0
}

/// How many endpoints this process's UCX context was told to expect.
pub(crate) fn estimated_endpoints() -> Option<usize> {
    CHOSEN.lock().as_ref().map(|&(_, endpoints)| endpoints)
}

/// Our settings for this hardware, less those that the user has made.
fn settings(hardware: &Hardware, version: (u32, u32, u32)) -> Vec<(&str, &str)> {
    let mut settings = Vec::from_iter(FOR_TCP.into_iter().filter(|_| hardware.has_tcp));
    settings.extend(FOR_TCP_ALONE.into_iter().filter(|_| !hardware.has_rdma));
    let is_users = |name: &str| std::env::var_os(format!("UCX_{name}")).is_some();
    // UCX refuses to start with a receive segment smaller than the send segment.
    let has_segment = is_users("TCP_TX_SEG_SIZE") || is_users("TCP_RX_SEG_SIZE");
    settings.retain(|(name, _)| !(is_users(name) || has_segment && name.ends_with("SEG_SIZE")));
    if version < FIRST_WITH_PREFIXES {
        settings.iter_mut().for_each(|(name, _)| *name = name.trim_start_matches("TCP_"));
    }
    settings.extend(hardware.devices.as_deref().map(|devices| ("NET_DEVICES", devices)));
    settings
}

pub(super) struct UcpContext {
    pub(super) ucp: &'static Ucp,
    pub(super) handle: ucp_context_h,
    /// What it is configured for.
    pub(super) hardware: Hardware,
}

impl UcpContext {
    /// The context that a rank uses.
    pub(super) fn open(placement: Placement) -> Result<Self> {
        // Settings are fixed when a context is made, and only a context can list the transports.
        let (guessed, resources) = Self::probe(placement)?;
        let mut usable = locked_memory::usable(resources.clone())?;
        if placement.replaces_gloo {
            keep_gloo_interfaces(&mut usable)?;
        }
        let hardware = Hardware::new(&resources, &usable, placement.local);
        *CHOSEN.lock() = Some((hardware.devices.clone(), placement.job_size));
        if hardware == guessed.hardware {
            return Ok(guessed);
        }
        let ucp = guessed.ucp;
        drop(guessed);
        Self::with(ucp, hardware, placement)
    }

    /// A context with all devices, and its resources.
    pub(super) fn probe(placement: Placement) -> Result<(Self, Vec<Resource>)> {
        let ucp = libraries()?.ucp.as_ref().map_err(|reason| {
            let message = format!(
                "UCX is needed to reach the other ranks on several hosts, or with the engine `ucc`. \
                 Run `pip install \"ucc-rs[ucx]\"` on this host, or name UCX's prefix in \
                 UCC_RS_LIBRARY_PATH. The search {reason}"
            );
            Error::new(ErrorKind::System, message)
        })?;
        let context = Self::with(ucp, Hardware::guess(), placement)?;
        let resources = context.resources();
        // UCX's shared memory cannot report a peer's death, so it carries none of our connections.
        if !resources.is_empty() && !resources.iter().any(|each| each.is_tcp() || each.is_rdma()) {
            return Err(setup_error("has neither TCP nor an RDMA transport"));
        }
        Ok((context, resources))
    }

    fn with(ucp: &'static Ucp, hardware: Hardware, placement: Placement) -> Result<Self> {
        let params = ucp_params_t {
            // A version that does not know a field ignores it.
            field_mask: UCP_PARAM_FIELD_FEATURES
                | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS
                | UCP_PARAM_FIELD_NODE_LOCAL_ID,
            features: UCP_FEATURE_TAG | if hardware.has_events { UCP_FEATURE_WAKEUP } else { 0 },
            // In a large job, UCX then prefers transports that need no queue pair for each peer.
            estimated_num_eps: placement.job_size,
            node_local_id: placement.local.rank,
            ..Default::default()
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: every pointer is valid for its call, and the config is released once, last.
        let status = unsafe {
            match (ucp.ucp_config_read)(ptr::null(), ptr::null(), &mut config) {
                UCS_OK => {
                    for (name, value) in settings(&hardware, ucp.version) {
                        let [name, value] =
                            [name, value].map(|text| CString::new(text).unwrap_or_default());
                        (ucp.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
                    }
                    let (major, minor, _) = ucp.version;
                    let status = (ucp.ucp_init_version)(major, minor, &params, config, &mut handle);
                    (ucp.ucp_config_release)(config);
                    status
                }
                status => status,
            }
        };
        check(ucp, status, "start").map(|()| Self { ucp, handle, hardware })
    }

    /// UCX offers this list only as text, in lines such as `# resource 2 : md 1 dev 1 flags -- tcp/lo`.
    fn resources(&self) -> Vec<Resource> {
        let (mut text, mut len) = (ptr::null_mut(), 0);
        // SAFETY: closing the stream leaves a C string in `text`, which is copied and then freed.
        let info = unsafe {
            let stream = libc::open_memstream(&mut text, &mut len);
            if stream.is_null() {
                return Vec::new();
            }
            (self.ucp.ucp_context_print_info)(self.handle, stream);
            libc::fclose(stream);
            let info = CStr::from_ptr(text).to_string_lossy().into_owned();
            libc::free(text.cast());
            info
        };
        let lines = info.lines().filter(|line| line.contains(" resource "));
        let names = lines.filter_map(|line| line.split_whitespace().last()?.split_once('/'));
        names
            .map(|(transport, device)| Resource {
                transport: transport.into(),
                device: device.into(),
            })
            .collect()
    }
}

impl Drop for UcpContext {
    fn drop(&mut self) {
        // SAFETY: the worker, which owns this, has been destroyed.
        unsafe { (self.ucp.ucp_cleanup)(self.handle) }
    }
}

pub(super) fn status_text(ucp: &Ucp, status: ucs_status_t) -> String {
    // SAFETY: UCX returns a C string in static storage for any status.
    unsafe { CStr::from_ptr((ucp.ucs_status_string)(status)) }.to_string_lossy().into_owned()
}

pub(super) fn check(ucp: &Ucp, status: ucs_status_t, action: &str) -> Result<()> {
    match status {
        UCS_OK => Ok(()),
        _ => Err(setup_error(&format!("could not {action}: {}", status_text(ucp, status)))),
    }
}

/// Shows the user's settings, which are most often at fault.
fn setup_error(finding: &str) -> Error {
    let mut settings = Vec::from_iter(std::env::vars_os().filter_map(|(name, value)| {
        let name = name.into_string().ok().filter(|name| name.starts_with("UCX_"))?;
        Some(format!("{name}={}", value.to_string_lossy()))
    }));
    settings.sort();
    let advice = match settings.join(" ") {
        none if none.is_empty() => none,
        list => format!(" Check that these are valid and suit this host: {list}."),
    };
    let message =
        format!("UCX {finding}.{advice} `ucc-rs doctor` lists the host's transports and devices.");
    Error::new(ErrorKind::System, message)
}
