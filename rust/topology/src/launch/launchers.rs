//! The launchers, and the variables in which each gives a process its ranks.

/// Where a field has several variables, the first that is set counts.
pub(super) struct Launcher {
    pub(super) name: &'static str,
    /// A variable that only this launcher sets, if others set its `rank` too.
    pub(super) marker: Option<&'static str>,
    pub(super) rank: &'static str,
    pub(super) size: &'static [&'static str],
    pub(super) local_rank: &'static [&'static str],
    pub(super) local_size: &'static [&'static str],
    /// The number of hosts, from which the local size can follow.
    pub(super) hosts: &'static [&'static str],
    /// How the names of the processes that start its ranks begin.
    pub(super) daemons: &'static [&'static str],
}

const BARE: Launcher = Launcher {
    name: "",
    marker: None,
    rank: "",
    size: &[],
    local_rank: &[],
    local_size: &[],
    hosts: &[],
    daemons: &[],
};

/// PyTorch's variables, which torchrun sets, and a user may.
pub(super) const TORCH: Launcher = Launcher {
    name: "the launcher that set RANK",
    rank: "RANK",
    size: &["WORLD_SIZE"],
    local_rank: &["LOCAL_RANK"],
    local_size: &["LOCAL_WORLD_SIZE"],
    ..BARE
};

/// DeepSpeed's launcher has another name for the local size, which counts only beside `RANK`.
pub(super) const TORCH_OR_DEEPSPEED: Launcher =
    Launcher { local_size: &["LOCAL_WORLD_SIZE", "LOCAL_SIZE"], ..TORCH };

/// PMIx keeps all but the rank in its server.
pub(super) const PRTERUN: Launcher = Launcher {
    name: "prterun",
    marker: Some("PRTE_LAUNCHED"),
    rank: "PMIX_RANK",
    daemons: &["prte"],
    ..BARE
};

/// Innermost first, as they are usually nested.
pub(super) static LAUNCHERS: [Launcher; 10] = [
    Launcher {
        name: "mpirun",
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        daemons: &["prte", "orte", "mpirun"],
        ..BARE
    },
    PRTERUN,
    Launcher {
        name: "MVAPICH2's launcher",
        rank: "MV2_COMM_WORLD_RANK",
        size: &["MV2_COMM_WORLD_SIZE"],
        local_rank: &["MV2_COMM_WORLD_LOCAL_RANK"],
        local_size: &["MV2_COMM_WORLD_LOCAL_SIZE"],
        daemons: &["mpispawn"],
        ..BARE
    },
    // Hydra, which MPICH, Intel MPI and MVAPICH ship.
    Launcher {
        name: "mpiexec",
        marker: Some("MPI_LOCALRANKID"),
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        local_rank: &["MPI_LOCALRANKID"],
        local_size: &["MPI_LOCALNRANKS"],
        daemons: &["hydra_pmi_proxy"],
        ..BARE
    },
    Launcher {
        name: "Flux",
        rank: "FLUX_TASK_RANK",
        size: &["FLUX_JOB_SIZE"],
        local_rank: &["FLUX_TASK_LOCAL_ID"],
        hosts: &["FLUX_JOB_NNODES"],
        daemons: &["flux-shell"],
        ..BARE
    },
    // With PMIx, as on Aurora, it gives no size. With Cray's PMI, as on Polaris, that does.
    Launcher {
        name: "PALS",
        rank: "PALS_RANKID",
        size: &["PMI_SIZE"],
        local_rank: &["PALS_LOCAL_RANKID"],
        local_size: &["PALS_LOCAL_SIZE"],
        ..BARE
    },
    Launcher {
        name: "jsrun",
        rank: "JSM_NAMESPACE_RANK",
        size: &["JSM_NAMESPACE_SIZE"],
        local_rank: &["JSM_NAMESPACE_LOCAL_RANK"],
        local_size: &["JSM_NAMESPACE_LOCAL_SIZE"],
        ..BARE
    },
    // These two are protocols, which one of the others may speak, or a launcher that is not listed.
    Launcher {
        name: "the launcher that set PMI_RANK",
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        local_rank: &["PMI_LOCAL_RANK"],
        local_size: &["PMI_LOCAL_SIZE"],
        ..BARE
    },
    Launcher { name: "the launcher that set PMIX_RANK", rank: "PMIX_RANK", ..BARE },
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: &["SLURM_LOCALID"],
        local_size: &["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"],
        daemons: &["slurmstepd"],
        ..BARE
    },
];
