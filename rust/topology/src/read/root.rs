//! Files under a folder that stands for `/`. Any of them may be missing.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::Variables;
use crate::cpus::CpuSet;
use crate::error::Error;

/// More than any file that is read here, a process's environment included.
const MAX_BYTES: u64 = 4 << 20;

pub(crate) struct Root(PathBuf);

impl Root {
    /// `folder` may also be the folder `sys` itself.
    pub(crate) fn new(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    pub(crate) fn here() -> Self {
        Self::new(Path::new("/"))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        match name.strip_prefix("sys/") {
            Some(inside) if !self.0.join("sys").exists() => self.0.join(inside),
            _ => self.0.join(name.trim_start_matches('/')),
        }
    }

    /// Old kernels end some files with a NUL.
    pub(crate) fn text(&self, name: &str) -> Option<String> {
        // Opening a pipe would block.
        let path = Some(self.path(name)).filter(|path| path.is_file())?;
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
        let is_padding = |c: char| c == '\0' || c.is_whitespace();
        Some(String::from_utf8_lossy(&bytes).trim_matches(is_padding).to_owned())
    }

    /// A value of a file with lines such as `Device Minor: 3`.
    pub(crate) fn field(&self, name: &str, key: &str) -> Option<String> {
        let text = self.text(name)?;
        let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
        Some(value.trim().to_owned())
    }

    pub(crate) fn number(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok()
    }

    pub(crate) fn hexadecimal(&self, name: &str) -> Option<u32> {
        u32::from_str_radix(self.text(name)?.trim_start_matches("0x"), 16).ok()
    }

    /// A list such as `0-3,8`, which is empty if the file is missing.
    pub(crate) fn list(&self, name: &str) -> Result<CpuSet, Error> {
        self.text(name).unwrap_or_default().parse().map_err(|error: Error| error.context(name))
    }

    /// The CPUs that `folder` gives as a list, or else as a mask.
    pub(crate) fn cpus(&self, folder: &str, list: &str, mask: &str) -> Result<CpuSet, Error> {
        let (listed, mask) = (self.list(&format!("{folder}/{list}"))?, format!("{folder}/{mask}"));
        match listed.is_empty().then(|| self.text(&mask)).flatten() {
            Some(text) => CpuSet::from_mask(&text).map_err(|error| error.context(mask)),
            None => Ok(listed),
        }
    }

    pub(crate) fn entries(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// The numbers of entries such as `cpu12`.
    pub(crate) fn numbered(&self, folder: &str, prefix: &str) -> CpuSet {
        let names = self.entries(folder);
        names.iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect()
    }

    /// The environment with which a process started, if it may be read.
    pub(crate) fn environment(&self, process: &str) -> Option<Variables> {
        let text = self.text(&format!("proc/{process}/environ"))?;
        let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
        Some(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }
}
