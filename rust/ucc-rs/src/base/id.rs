//! How processes and their teams are identified.

/// Random, because pids repeat between containers and ranks between teams.
pub(crate) type ProcessId = u128;

/// The number by which a process knows one of its teams. Each member picks its own.
pub(crate) type TeamId = u32;

/// Sixteen bytes from the kernel's generator.
pub(crate) fn random() -> rustix::io::Result<u128> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u128::from_le_bytes(bytes))
}
