//! Our own JSON, which `ucc-rs topo --json` writes and `--from` reads.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Variables;
use crate::cpus::CpuSet;
use crate::device::{Gpu, VENDORS};
use crate::error::{Error, bail, quoted, shortened};
use crate::machine::{Machine, restrict};
use crate::plan::Share;
use crate::view::View;

/// Goes up when a field changes its meaning or is removed. Readers ignore fields that they do not
/// know, so adding one does not change it.
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u64,
    /// Read in a pass of its own: through `flatten`, serde cannot read maps with integer keys.
    #[serde(flatten, skip_deserializing)]
    machine: Machine,
    affinity: CpuSet,
    #[serde(default)]
    variables: Variables,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    plan: Vec<SavedShare>,
    // The rest follows from the above, so it is worked out again.
    #[serde(skip_deserializing)]
    suggested_gpu: Option<usize>,
    #[serde(skip_deserializing)]
    suggested_device: Option<usize>,
    #[serde(skip_deserializing)]
    nearest_nic: Option<usize>,
    #[serde(skip_deserializing)]
    warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct SavedShare {
    #[serde(flatten)]
    share: Share,
    #[serde(skip_deserializing)]
    nic: Option<usize>,
}

impl View {
    /// Everything that this view holds, on one line.
    pub fn to_json(&self) -> String {
        let Self { machine, affinity, variables, plan } = self.clone();
        let nic = |share: &Share| machine.nic_for(share, self.plan.len()).map(|nic| nic.index);
        let plan = plan.into_iter().map(|share| SavedShare { nic: nic(&share), share }).collect();
        let saved = Saved {
            version: VERSION,
            machine,
            affinity,
            variables,
            plan,
            suggested_gpu: self.suggested_gpu(),
            suggested_device: self.suggested_device().ok().flatten(),
            nearest_nic: self.nearest_nic().map(|nic| nic.index),
            warnings: self.warnings(),
        };
        serde_json::to_string(&saved).expect("every key is a string or a number")
    }
}

pub(crate) fn parse(text: &str) -> Result<View, Error> {
    // The version comes first, because a newer file may differ in any other way.
    match serde_json::from_str::<Value>(text).map_err(explain)?.get("version") {
        Some(version) if version.as_u64() == Some(VERSION) => {}
        Some(version) if version.as_u64() > Some(VERSION) => bail!(
            "it has version {version}, and this ucc_rs reads version {VERSION}. Upgrade ucc_rs"
        ),
        Some(version) => bail!("it has the bad version {}", quoted(&version.to_string())),
        None => bail!("it has no \"version\", so it is not the output of `ucc-rs topo --json`"),
    }
    let machine = serde_json::from_str(text).map_err(explain)?;
    let saved = Saved { machine, ..serde_json::from_str(text).map_err(explain)? };
    saved.check()?;
    let view = View::of_job(saved.machine.normalize()?, &saved.variables);
    let plan = saved.plan.into_iter().map(|saved| saved.share).collect();
    Ok(View { affinity: restrict(&view.machine.cpus, &saved.affinity), plan, ..view })
}

impl Saved {
    /// We wrote the file, so a contradiction in it means damage, and is an error.
    fn check(&self) -> Result<(), Error> {
        let Self { machine, affinity, plan, .. } = self;
        let packages = machine.packages.iter().map(|package| &package.cpus);
        let lists = [
            ("packages", Vec::from_iter(packages)),
            ("cores", Vec::from_iter(&machine.cores)),
            ("l3_regions", Vec::from_iter(&machine.l3_regions)),
            ("numa_nodes", machine.numa_nodes.iter().map(|node| &node.cpus).collect()),
            ("cpuset", vec![&machine.cpuset]),
            ("affinity", vec![affinity]),
        ];
        for (name, sets) in lists {
            let mut unclaimed = (*machine.cpus).clone();
            if let Some(cpu) = sets.iter().flat_map(|set| set.ids()).find(|c| !unclaimed.remove(c))
            {
                bail!("\"{name}\" has CPU {cpu} twice, or \"cpus\" lacks it");
            }
        }
        let nodes = CpuSet::from_iter(machine.numa_nodes.iter().map(|node| node.id));
        let gpus = machine.gpus.iter().map(|gpu| (gpu.pci, gpu.numa));
        for (pci, numa) in gpus.chain(machine.nics.iter().map(|nic| (nic.pci, nic.numa))) {
            if let Some(id) = numa.filter(|id| !nodes.contains(id)) {
                bail!("the device {pci} is on node {id}, which \"numa_nodes\" lacks");
            }
        }
        // The vendor decides which GPUs a runtime counts.
        for Gpu { pci, vendor, model, .. } in &machine.gpus {
            let id = model.as_ref().and_then(|model| u16::from_str_radix(model.get(..4)?, 16).ok());
            let known =
                |&(each, name): &(u16, &str)| Some(each) == id || Some(name) == vendor.as_deref();
            let expected = VENDORS.into_iter().find(known).map(|(_, name)| name);
            if vendor.as_deref() != expected {
                let expected = expected.unwrap_or("NVIDIA, AMD, Intel or null");
                bail!("the \"vendor\" of the GPU {pci} must be {expected}");
            }
        }
        for SavedShare { share: Share { rank, cpus, gpu }, .. } in plan {
            if !cpus.is_subset(&machine.cpus) || gpu.is_some_and(|gpu| gpu >= machine.gpus.len()) {
                bail!("\"plan\" gives rank {rank} a CPU or a GPU that the machine lacks");
            }
        }
        Ok(())
    }
}

fn explain(error: serde_json::Error) -> Error {
    let detail = shortened(&error.to_string(), 200);
    Error::new(if error.is_eof() {
        format!("the JSON is truncated at line {}. Copy it again", error.line())
    } else if detail.starts_with("recursion limit") {
        "the JSON is nested too deep: more than 128 levels".to_owned()
    } else if error.is_data() {
        format!("this is not what `ucc-rs topo --json` writes: {detail}")
    } else {
        format!("the JSON is malformed: {detail}")
    })
}
