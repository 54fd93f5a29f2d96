//! The one place where `UCC_RS_*` variables are read.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use log::LevelFilter;
use serde::{Deserialize, Serialize};

use super::error::{Error, ErrorKind};

/// Whose algorithms run the step between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Engine {
    /// Ours, as with [`Engine::Native`].
    #[default]
    Auto,
    /// Always ours.
    Native,
    /// libucc for all that it does right, on one host too.
    Ucc,
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "native" => Ok(Self::Native),
            "ucc" => Ok(Self::Ucc),
            _ => Err(not_one_of(text, "auto, native or ucc as the engine")),
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Native => "native",
            Self::Ucc => "ucc",
        })
    }
}

/// Which routes device memory may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceRouteSetting {
    /// CUDA IPC where it works, and staging elsewhere.
    #[default]
    Auto,
    /// The same, but between hosts UCX gets device memory where that works.
    Direct,
    /// Always staging.
    Staged,
}

/// What the environment asks for. An empty variable counts as unset.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// `UCC_RS_ENGINE`.
    pub engine: Engine,
    /// `UCC_RS_DETERMINISTIC`: add in rank order between hosts too.
    pub deterministic: bool,
    /// `UCC_RS_DEVICE_ROUTE`.
    pub device_route: DeviceRouteSetting,
    /// `UCC_RS_SEND_POOL_MIB`, in bytes: the most that pending sends from one device may hold.
    pub send_pool_bytes: usize,
    /// `UCC_RS_REPLACE_GLOO`. Python acts on it, and it is read here to refuse a bad value.
    pub replace_gloo: bool,
    /// `UCC_RS_STALL_WARNING`: how long a wait lasts before a rank warns of it, if any ever does.
    pub stall_time: Option<Duration>,
    /// `UCC_RS_LOG`.
    pub log: LevelFilter,
    /// `UCC_RS_CACHE_DIR`: where compiled shims are kept.
    pub cache_dir: Option<PathBuf>,
    /// `UCC_RS_LIBRARY_PATH`: prefixes under which UCX and libucc are looked for first.
    pub library_path: Vec<PathBuf>,
}

impl Settings {
    /// Reads the environment. A bad value is an error that names its variable.
    pub fn from_env() -> Result<Self, Error> {
        Self::read(&|name| std::env::var_os(name))
    }

    fn read(lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let raw = |name| lookup(name).filter(|value| !value.is_empty());
        let library_path = raw("UCC_RS_LIBRARY_PATH");
        let prefixes = library_path.iter().flat_map(std::env::split_paths);
        let stall_time =
            parse("UCC_RS_STALL_WARNING", raw, seconds)?.unwrap_or(Duration::from_secs(60));
        Ok(Self {
            engine: parse("UCC_RS_ENGINE", raw, str::parse)?.unwrap_or_default(),
            deterministic: parse("UCC_RS_DETERMINISTIC", raw, switch)?.unwrap_or(false),
            device_route: parse("UCC_RS_DEVICE_ROUTE", raw, device_route)?.unwrap_or_default(),
            send_pool_bytes: parse("UCC_RS_SEND_POOL_MIB", raw, mebibytes)?.unwrap_or(256 << 20),
            replace_gloo: parse("UCC_RS_REPLACE_GLOO", raw, switch)?.unwrap_or(false),
            stall_time: Some(stall_time).filter(|time| !time.is_zero()),
            log: parse("UCC_RS_LOG", raw, level)?.unwrap_or(LevelFilter::Warn),
            cache_dir: raw("UCC_RS_CACHE_DIR").map(PathBuf::from),
            library_path: prefixes.filter(|prefix| !prefix.as_os_str().is_empty()).collect(),
        })
    }
}

fn parse<T>(
    name: &'static str,
    raw: impl Fn(&'static str) -> Option<OsString>,
    parser: fn(&str) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    raw(name).map(|value| parser(&value.to_string_lossy()).map_err(|e| e.at(name))).transpose()
}

fn switch(text: &str) -> Result<bool, Error> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(not_one_of(text, "0 or 1")),
    }
}

fn device_route(text: &str) -> Result<DeviceRouteSetting, Error> {
    match text.trim().to_ascii_lowercase().as_str() {
        "auto" => Ok(DeviceRouteSetting::Auto),
        "direct" => Ok(DeviceRouteSetting::Direct),
        "staged" => Ok(DeviceRouteSetting::Staged),
        _ => Err(not_one_of(text, "auto, direct or staged")),
    }
}

fn mebibytes(text: &str) -> Result<usize, Error> {
    let bytes = text.trim().parse().ok().and_then(|count: usize| count.checked_mul(1 << 20));
    bytes.ok_or_else(|| not_one_of(text, "a whole number of MiB, such as 512"))
}

fn seconds(text: &str) -> Result<Duration, Error> {
    let time = text.trim().parse().ok().and_then(|count| Duration::try_from_secs_f64(count).ok());
    time.ok_or_else(|| not_one_of(text, "a number of seconds, such as 60, or 0 for never"))
}

fn level(text: &str) -> Result<LevelFilter, Error> {
    text.trim().parse().map_err(|_| not_one_of(text, "off, error, warn, info, debug or trace"))
}

fn not_one_of(text: &str, choices: &str) -> Error {
    Error::new(ErrorKind::Invalid, format!("{text:?} is not valid. Use {choices}."))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &'static str, value: &'static str) -> Result<Settings, Error> {
        Settings::read(&|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn values_are_read_whatever_their_case_and_empty_means_unset() {
        assert_eq!(with("UCC_RS_ENGINE", " Native").unwrap().engine, Engine::Native);
        assert_eq!(with("UCC_RS_ENGINE", "").unwrap().engine, Engine::Auto);
        assert!(with("UCC_RS_DETERMINISTIC", "TRUE").unwrap().deterministic);
        assert_eq!(with("UCC_RS_SEND_POOL_MIB", "3 ").unwrap().send_pool_bytes, 3_145_728);
        let stall_time = |text| with("UCC_RS_STALL_WARNING", text).map(|s| s.stall_time).ok();
        assert_eq!(stall_time(""), Some(Some(Duration::from_secs(60))));
        assert_eq!(stall_time("0.5"), Some(Some(Duration::from_millis(500))));
        assert_eq!(
            [stall_time("0"), stall_time("-1"), stall_time("inf")],
            [Some(None), None, None]
        );
        assert_eq!(with("UCC_RS_LOG", "debug").unwrap().log, LevelFilter::Debug);
    }

    #[test]
    fn a_bad_value_names_its_variable_and_the_choices() {
        for name in [
            "UCC_RS_ENGINE",
            "UCC_RS_DETERMINISTIC",
            "UCC_RS_DEVICE_ROUTE",
            "UCC_RS_SEND_POOL_MIB",
            "UCC_RS_REPLACE_GLOO",
            "UCC_RS_STALL_WARNING",
            "UCC_RS_LOG",
        ] {
            let message = with(name, "maybe").unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name}: \"maybe\" is not valid. Use ")));
        }
    }
}
