//! The three sources of a machine, and how to tell them apart.

mod cgroup;
pub(crate) mod hwloc;
mod pci;
mod root;
pub(crate) mod saved;
pub(crate) mod sysfs;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub(crate) use cgroup::cpuset;
pub(crate) use root::Root;

use crate::Variables;
use crate::error::{Error, bail};
use crate::view::View;

const MAX_MIB: u64 = 64;

impl View {
    /// Reads a folder that stands for `/`, an hwloc XML file or saved JSON. Only the JSON records
    /// which GPUs were visible, so the others take that from `variables`.
    pub fn read(path: &Path, variables: &Variables) -> Result<Self, Error> {
        let view = match path.is_dir() {
            true => sysfs::view(&Root::new(path), "self", variables),
            false => contents(path).and_then(|bytes| parse(&bytes, variables)),
        };
        view.map_err(|error| error.context(path.display()))
    }
}

/// The file may be a pipe, whose size shows only by reading it.
fn contents(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(format!("cannot read it: {error}")))?;
    if bytes.len() as u64 > MAX_MIB << 20 {
        bail!("it is larger than {MAX_MIB} MiB, too large to be a machine's description");
    }
    Ok(bytes)
}

pub(crate) fn parse(bytes: &[u8], variables: &Variables) -> Result<View, Error> {
    const EXPECTED: &str = "hwloc XML or the output of `ucc-rs topo --json`";
    let archives: [&[u8]; 4] = [b"BZh", b"\x1f\x8b", b"\xfd7zXZ", b"PK\x03\x04"];
    if archives.iter().any(|magic| bytes.starts_with(magic)) {
        bail!("it is compressed. Unpack it, and name the file or the folder that holds sys/");
    }
    let text = decode(bytes);
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\0', '\x1a']);
    match text.trim_start().chars().next() {
        Some('<') => Ok(View::of_job(hwloc::parse(text)?, variables)),
        Some('{' | '[') => saved::parse(text),
        Some(_) => bail!("it is not {EXPECTED}"),
        None => bail!("it is empty, and should be {EXPECTED}"),
    }
}

/// PowerShell saves UTF-16. Bytes of other encodings occur only in names, so they may be lost.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
}
