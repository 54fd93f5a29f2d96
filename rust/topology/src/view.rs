//! A machine as one process sees it.

use crate::Variables;
use crate::cpus::CpuSet;
use crate::device::Nic;
use crate::error::{Error, bail};
use crate::machine::Machine;
use crate::plan::Share;
use crate::visibility::{VARIABLES, Visible, visible};

/// A machine, and what one process may use of it.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    /// The whole machine.
    pub machine: Machine,
    /// The CPUs that the process runs on. It is never empty.
    pub affinity: CpuSet,
    /// Those of its variables that hide or renumber GPUs.
    pub variables: Variables,
    /// The ranks to show on the machine, if any.
    pub plan: Vec<Share>,
}

impl View {
    /// The view of a process that may run anywhere in the job's cpuset.
    pub(crate) fn of_job(machine: Machine, variables: &Variables) -> Self {
        let mut variables = variables.clone();
        variables.retain(|name, _| VARIABLES.contains(&name.as_str()));
        Self { affinity: machine.cpuset.clone(), machine, variables, plan: Vec::new() }
    }

    /// The view that the process would have in a job that is confined to `cpus`.
    pub fn confined_to(mut self, cpus: CpuSet) -> Result<Self, Error> {
        let online = &self.machine.cpus;
        if cpus.is_empty() {
            bail!("the CPU list is empty. Name some of {online}");
        }
        if let Some(cpu) = cpus.difference(online).next() {
            bail!("the CPU list has CPU {cpu}, but the machine's online CPUs are {online}");
        }
        self.machine.cpuset = cpus.clone();
        Ok(Self { affinity: cpus, plan: Vec::new(), ..self })
    }

    pub(crate) fn visible(&self) -> Visible {
        visible(&self.machine, &self.variables)
    }

    /// The machine's index of the nearest GPU that the process sees.
    pub fn suggested_gpu(&self) -> Option<usize> {
        self.machine.nearest_gpu(&self.affinity, &self.visible().gpus)
    }

    /// The index by which the process's runtime knows that GPU. It is an error if only the driver
    /// can tell.
    pub fn suggested_device(&self) -> Result<Option<usize>, Error> {
        let Visible { gpus, ambiguity } = self.visible();
        if let Some(ambiguity) = ambiguity {
            return Err(Error::new(ambiguity));
        }
        Ok(self.suggested_gpu().and_then(|gpu| gpus.iter().position(|&each| each == gpu)))
    }

    /// The NIC nearest to the process's cores, and then to its GPU.
    pub fn nearest_nic(&self) -> Option<&Nic> {
        self.machine.nearest_nic(&self.affinity, self.suggested_gpu())
    }

    /// What is wrong with this process's placement, each with what to do.
    pub fn warnings(&self) -> Vec<String> {
        let (regions, Visible { gpus, ambiguity }) = (self.machine.regions(), self.visible());
        let mut warnings = Vec::from_iter(ambiguity);
        warnings.extend(self.machine.plan_warnings(&self.plan));
        let Some(gpu) = self.suggested_gpu() else { return warnings };
        let touches = |gpu: &usize| !regions[*gpu].all.is_disjoint(&self.affinity);
        let touched = CpuSet::from_iter(gpus.into_iter().filter(touches).map(|gpu| gpu as u32));
        let is_beside = |gpu: u32| !regions[gpu as usize].near.is_disjoint(&self.affinity);
        if touched.len() > 1 && !self.affinity.is_subset(&regions[gpu].all) {
            warnings.push(format!(
                "these cores span the regions of several GPUs ({touched}). Start each rank through \
                 `ucc-rs exec --bind`"
            ));
        } else if !touched.ids().any(is_beside) {
            warnings.push(format!(
                "these cores are beside no GPU that the process sees. GPU {gpu} goes with CPUs {}",
                regions[gpu].local
            ));
        }
        warnings
    }
}
