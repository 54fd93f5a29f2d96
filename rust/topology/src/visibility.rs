//! Which GPUs a process sees, and in what order its runtime numbers them.

use crate::Variables;
use crate::device::{AMD, Gpu, NVIDIA};
use crate::error::quoted;
use crate::machine::Machine;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ORDER: &str = "CUDA_DEVICE_ORDER";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";

/// Every variable that is read here.
pub(crate) const VARIABLES: [&str; 4] = [CUDA, ORDER, ROCR, HIP];

pub(crate) struct Visible {
    /// The machine's index of device 0, device 1 and so on.
    pub(crate) gpus: Vec<usize>,
    /// Why that list is only a guess, and what to do about it.
    pub(crate) ambiguity: Option<String>,
}

pub(crate) fn visible(machine: &Machine, variables: &Variables) -> Visible {
    let mut gpus = machine.compute_gpus();
    gpus.retain(|gpu| !gpu.denied);
    let get = |name: &'static str| variables.get(name).map(|value| (name, value.as_str()));
    let vendor = gpus.first().and_then(|gpu| gpu.vendor.as_deref());
    let filters = match vendor {
        // HIP chooses among what ROCr leaves, and reads CUDA's variable if its own is unset.
        Some(AMD) => [get(ROCR), get(HIP).or(get(CUDA))],
        Some(NVIDIA) | None => [get(CUDA), None],
        Some(_) => [None, None],
    };

    // By default CUDA puts the fastest GPU first, by a rule of its own. Equals stay in PCI order.
    let is_mixed = vendor == Some(NVIDIA) && gpus.iter().any(|gpu| gpu.model != gpus[0].model);
    let is_ordered = get(ORDER).is_some_and(|(_, order)| order == "PCI_BUS_ID")
        || get(CUDA).is_some_and(|(_, list)| list.split(',').all(|entry| index(entry).is_none()));
    let mut ambiguity = (is_mixed && !is_ordered).then(|| {
        format!("the GPUs differ, so only CUDA knows how it numbers them. Set {ORDER}=PCI_BUS_ID")
    });
    for (name, list) in filters.into_iter().flatten() {
        match select(&gpus, list) {
            Ok(chosen) => gpus = chosen,
            Err(entry) => {
                let entry = quoted(entry);
                ambiguity = Some(format!(
                    "{name} has {entry}, which only the driver can place. Use indices"
                ));
            }
        }
    }
    Visible { gpus: gpus.iter().map(|gpu| gpu.index).collect(), ambiguity }
}

/// The digits at the start, which is all that the runtimes read.
fn index(entry: &str) -> Option<usize> {
    entry.trim().trim_start_matches('+').split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// As in CUDA, a bad entry ends the list, and a repeated one empties it. The error is an entry
/// that may be good, but cannot be looked up.
fn select<'a, 'b>(gpus: &[&'a Gpu], list: &'b str) -> Result<Vec<&'a Gpu>, &'b str> {
    let mut chosen = Vec::<&Gpu>::new();
    for entry in list.split(',').map(str::trim) {
        let gpu = if entry.starts_with("GPU-") {
            // Any prefix that fits only one GPU will do.
            let prefix = entry.to_ascii_lowercase();
            let fits = |uuid: &String| uuid.to_ascii_lowercase().starts_with(&prefix);
            match Vec::from_iter(gpus.iter().filter(|gpu| gpu.uuid.as_ref().is_some_and(fits)))[..]
            {
                [gpu] => Some(gpu),
                [] if gpus.iter().any(|gpu| gpu.uuid.is_none()) => return Err(entry),
                _ => None,
            }
        } else if entry.starts_with("MIG-") {
            return Err(entry);
        } else {
            index(entry).and_then(|index| gpus.get(index))
        };
        match gpu {
            Some(gpu) if chosen.iter().any(|each| each.pci == gpu.pci) => return Ok(Vec::new()),
            Some(gpu) => chosen.push(gpu),
            None => break,
        }
    }
    Ok(chosen)
}
