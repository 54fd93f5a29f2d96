//! Finds UCX, and configures it for the transports that this host has.

use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::ptr;

use parking_lot::Mutex;
use serde::Serialize;
use ucc_sys::Libraries;
use ucc_sys::ucp::*;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::settings::Settings;

/// TCP's defaults suit neither large messages nor a peer that never answers.
const FOR_TCP: [(&str, &str); 3] = [
    // One 128 KiB fragment with its headers. A larger segment no longer stays in the L2 cache.
    ("TCP_TX_SEG_SIZE", "132k"),
    ("TCP_RX_SEG_SIZE", "132k"),
    // A blocking connect would hold every team of the process for minutes.
    ("TCP_CONN_NB", "y"),
];

/// These would slow RDMA down, so they apply where TCP is all there is.
const FOR_TCP_ALONE: [(&str, &str); 4] = [
    // Spares a copy of each fragment.
    ("ZCOPY_THRESH", "32k"),
    ("RNDV_SCHEME", "am"),
    // TCP has its own flow control, and our fragments are small, so a handshake only adds latency.
    ("RNDV_THRESH", "inf"),
    // A second interface is more often a bridge that leads nowhere than a second rail.
    ("MAX_RNDV_RAILS", "1"),
];

/// UCX's transports that do not leave the host.
const LOCAL_TRANSPORTS: [&str; 6] = ["self", "sysv", "posix", "cma", "knem", "xpmem"];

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

/// A transport on a device, such as `tcp` on `eth0`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Resource {
    pub(super) transport: String,
    pub(super) device: String,
}

impl Resource {
    fn is_rdma(&self) -> bool {
        let is_gpu =
            ["cuda", "rocm", "gdr", "ze_"].iter().any(|gpu| self.transport.starts_with(gpu));
        !(is_gpu || self.transport == "tcp" || LOCAL_TRANSPORTS.contains(&&*self.transport))
    }
}

/// The network devices, less those that have a nearer equivalent. `None` if none has one.
fn nearest_devices(resources: &[Resource]) -> Option<String> {
    let network = resources.iter().filter(|each| each.transport == "tcp" || each.is_rdma());
    let mut devices = Vec::from_iter(network.map(|each| each.device.as_str()));
    devices.sort();
    devices.dedup();
    let far = ucc_rs_topology::process::far_network_devices(&devices);
    devices.retain(|device| !far.contains(device));
    (!far.is_empty()).then(|| devices.join(","))
}

pub(super) struct UcpContext {
    pub(super) ucp: &'static Ucp,
    pub(super) handle: ucp_context_h,
}

impl UcpContext {
    /// The context, its resources, and whether TCP is its only way to other hosts.
    pub(super) fn open() -> Result<(Self, Vec<Resource>, bool)> {
        let ucp = libraries()?.ucp.as_ref().map_err(|reason| {
            let message = format!(
                "UCX is needed to reach the other ranks on several hosts, or with the engine `ucc`. \
                 Run `pip install \"ucc-rs[ucx]\"` on this host, or name UCX's prefix in \
                 UCC_RS_LIBRARY_PATH. The search {reason}"
            );
            Error::new(ErrorKind::System, message)
        })?;
        // Settings are fixed when a context is made, and only a context can list the transports.
        let resources = Self::with(ucp, &[])?.resources();
        let has_tcp = resources.iter().any(|resource| resource.transport == "tcp");
        let is_tcp_only = !resources.iter().any(Resource::is_rdma);
        // UCX's shared memory cannot report a peer's death, so it carries none of our connections.
        if is_tcp_only && !has_tcp && !resources.is_empty() {
            return Err(setup_error("has neither TCP nor an RDMA transport"));
        }
        let mut settings = Vec::from_iter(FOR_TCP.into_iter().filter(|_| has_tcp));
        settings.extend(FOR_TCP_ALONE.into_iter().filter(|_| is_tcp_only));
        let is_users = |name: &str| std::env::var_os(format!("UCX_{name}")).is_some();
        // UCX refuses to start with a receive segment smaller than the send segment.
        let has_segment = is_users("TCP_TX_SEG_SIZE") || is_users("TCP_RX_SEG_SIZE");
        settings.retain(|(name, _)| !(is_users(name) || has_segment && name.ends_with("SEG_SIZE")));
        let nearest = nearest_devices(&resources).filter(|_| !is_users("NET_DEVICES"));
        settings.extend(nearest.as_deref().map(|devices| ("NET_DEVICES", devices)));
        Ok((Self::with(ucp, &settings)?, resources, is_tcp_only))
    }

    fn with(ucp: &'static Ucp, settings: &[(&str, &str)]) -> Result<Self> {
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES,
            features: UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
            ..Default::default()
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: every pointer is valid for its call, and the config is released once, last.
        let status = unsafe {
            match (ucp.ucp_config_read)(ptr::null(), ptr::null(), &mut config) {
                UCS_OK => {
                    for (name, value) in settings {
                        let [name, value] =
                            [name, value].map(|text| CString::new(*text).unwrap_or_default());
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
        check(ucp, status, "start").map(|()| Self { ucp, handle })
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
