//! System calls for affinity and memory policy.
//!
//! A memory policy here is only ever a preference, so a full node does not cause an OOM kill.
//! Docker forbids these calls by default. The kernel's own choice is then good enough, so their
//! failures are ignored.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use libc::{c_int, c_ulong, syscall};

use crate::cpus::{CpuSet, MAX_CPUS};

const WORD: u32 = c_ulong::BITS;
type Mask = [c_ulong; (MAX_CPUS / WORD) as usize];

fn mask(ids: impl IntoIterator<Item = u32>) -> Mask {
    let mut mask = [0; _];
    for id in ids.into_iter().filter(|&id| id < MAX_CPUS) {
        mask[(id / WORD) as usize] |= 1 << (id % WORD);
    }
    mask
}

/// The calling thread's affinity, or nothing if it cannot be read.
pub(super) fn affinity() -> CpuSet {
    let mut mask = mask([]);
    // SAFETY: the kernel writes at most the given number of bytes, which is the mask's size.
    unsafe { syscall(libc::SYS_sched_getaffinity, 0, size_of::<Mask>(), mask.as_mut_ptr()) };
    (0..MAX_CPUS).filter(|id| mask[(id / WORD) as usize] >> (id % WORD) & 1 == 1).collect()
}

pub(super) fn set_affinity(thread: u32, cpus: &CpuSet) -> io::Result<()> {
    let mask = mask(cpus.ids());
    // SAFETY: the kernel reads at most the given number of bytes, which is the mask's size.
    match unsafe { syscall(libc::SYS_sched_setaffinity, thread, size_of::<Mask>(), mask.as_ptr()) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// What the kernel grants to a spare thread that asks for every CPU.
pub(super) fn widest_affinity() -> CpuSet {
    let ask = || set_affinity(0, &(0..MAX_CPUS).collect()).map(|()| affinity()).ok();
    let granted = std::thread::Builder::new().spawn(ask).ok().and_then(|thread| thread.join().ok());
    granted.flatten().unwrap_or_default()
}

pub(super) fn has_memory_policy() -> bool {
    let (mut mode, none): (c_int, c_ulong) = (libc::MPOL_DEFAULT, 0);
    // SAFETY: the kernel writes one int to `mode`, and no mask is asked for.
    unsafe { syscall(libc::SYS_get_mempolicy, &raw mut mode, ptr::null::<u8>(), none, none, none) };
    mode != libc::MPOL_DEFAULT
}

/// Applies to the calling thread, and to the threads and programs that it starts.
pub(super) fn prefer_node(node: u32) {
    let (mask, bits) = (mask([node]), c_ulong::from(MAX_CPUS));
    // SAFETY: the kernel reads at most `bits` bits, which the mask has.
    unsafe { syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, mask.as_ptr(), bits) };
}

pub(super) fn prefer_node_for(start: *const u8, len: usize, node: u32) {
    let (mask, bits) = (mask([node]), c_ulong::from(MAX_CPUS));
    let mode = libc::MPOL_PREFERRED as c_ulong;
    // SAFETY: as above. The kernel checks the range, and a policy changes nothing that is in it.
    unsafe { syscall(libc::SYS_mbind, start, len, mode, mask.as_ptr(), bits, 0) };
}

/// Whether a device file could be opened. Opening it for real may take seconds to wake a GPU.
pub(crate) fn may_use(file: &Path) -> bool {
    let Ok(path) = CString::new(file.as_os_str().as_bytes()) else { return false };
    // SAFETY: `path` is a C string that outlives the call.
    unsafe { libc::access(path.as_ptr(), libc::R_OK | libc::W_OK) == 0 }
}
