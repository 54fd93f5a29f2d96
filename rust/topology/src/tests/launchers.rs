//! Launchers' variables, and meshes.

use proptest::prelude::*;

use super::{seeded, variables};
use crate::launch::{Daemon, Launch};
use crate::mesh::Mesh;

const SRUN: &str = "SLURM_PROCID=6 SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 \
                    SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 \
                      OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4";
const HYDRA: &str = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1";
const TORCHRUN: &str = "RANK=11 WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8";
const DEEPSPEED: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_RANK=1 CROSS_SIZE=2";
const MVAPICH2: &str = "MV2_COMM_WORLD_RANK=4 MV2_COMM_WORLD_SIZE=6 MV2_COMM_WORLD_LOCAL_RANK=1 \
                        MV2_COMM_WORLD_LOCAL_SIZE=3";
const JSRUN: &str = "JSM_NAMESPACE_RANK=7 JSM_NAMESPACE_SIZE=12 JSM_NAMESPACE_LOCAL_RANK=1 \
                     JSM_NAMESPACE_LOCAL_SIZE=6 PMIX_RANK=7";
const FLUX: &str = "FLUX_TASK_RANK=2 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=2 FLUX_JOB_NNODES=1 \
                    PMI_RANK=2 PMI_SIZE=4";
const POLARIS: &str = "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 PMI_RANK=5 PMI_SIZE=8 \
                       PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=4";
const AURORA: &str = "PALS_RANKID=13 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=12 PMIX_RANK=13";
const PRTERUN: &str = "PMIX_RANK=6 PRTE_LAUNCHED=1";

/// The rank, the size, the local rank and the local size.
/// `daemon` is a name, and then its variables.
fn place(text: &str, daemon: &str) -> [usize; 4] {
    let (name, theirs) = daemon.split_once(' ').unwrap_or((daemon, ""));
    let daemon = Daemon { name: name.into(), variables: variables(theirs) };
    let launch = Launch::read_under(&variables(text), &daemon).unwrap();
    let (local_rank, local_size) = launch.local().unwrap();
    [launch.rank, launch.world_size, local_rank, local_size]
}

#[test]
fn each_launcher_is_read_alone_and_inside_slurm() {
    for (text, expected) in [
        (TORCHRUN, [11, 16, 3, 8]),
        (DEEPSPEED, [3, 4, 1, 2]),
        (MPIRUN, [5, 8, 1, 4]),
        (HYDRA, [2, 3, 0, 1]),
        (MVAPICH2, [4, 6, 1, 3]),
        (JSRUN, [7, 12, 1, 6]),
        (FLUX, [2, 4, 2, 4]),
        (POLARIS, [5, 8, 1, 4]),
        (&format!("{AURORA} WORLD_SIZE=24"), [13, 24, 1, 12]),
        (&format!("{PRTERUN} WORLD_SIZE=8 LOCAL_WORLD_SIZE=8"), [6, 8, 6, 8]),
    ] {
        assert_eq!(place(text, ""), expected, "{text}");
        assert_eq!(place(&format!("{SRUN} {text}"), ""), expected, "{text}");
        assert_eq!(place(&format!("{text} {TORCHRUN}"), ""), [11, 16, 3, 8], "{text}");
    }
}

#[test]
fn an_outer_launcher_with_the_same_rank_and_size_fills_the_gaps() {
    for (text, expected) in [
        (format!("{SRUN} PMIX_RANK=6"), [6, 7, 0, 1]),
        (format!("{SRUN} PMI_RANK=6 PMI_SIZE=7"), [6, 7, 0, 1]),
        (format!("{SRUN} RANK=6"), [6, 7, 0, 1]),
        (format!("{AURORA} RANK=13 WORLD_SIZE=24"), [13, 24, 1, 12]),
        (format!("{FLUX} RANK=2 WORLD_SIZE=4 LOCAL_RANK=2"), [2, 4, 2, 4]),
    ] {
        assert_eq!(place(&text, ""), expected, "{text}");
    }
}

#[test]
fn the_parent_process_shows_an_unusual_nesting() {
    let text = format!("{MPIRUN} {HYDRA} {SRUN}");
    let parents = ["bash", "prted", "hydra_pmi_proxy", "slurmstepd", "flux-shell"];
    assert_eq!(parents.map(|parent| place(&text, parent)[0]), [5, 5, 2, 6, 5]);
    assert_eq!(place(&format!("{HYDRA} {FLUX}"), "flux-shell"), [2, 4, 2, 4]);
}

#[test]
fn torchs_variables_do_not_count_if_they_are_from_outside_the_innermost_launcher() {
    let (alone, inner) = ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", [5, 8, 1, 4]);
    let daemon = format!("prted {alone}");
    assert_eq!(place(&format!("{alone} {MPIRUN}"), &daemon), inner);
    assert_eq!(place(&format!("{SRUN} RANK=6 WORLD_SIZE=7 LOCAL_RANK=0 {MPIRUN}"), ""), inner);

    assert_eq!(place(&format!("{alone} {MPIRUN}"), "prted"), [0, 1, 0, 1]);
    assert_eq!(place(&format!("{alone} {MPIRUN} TORCHELASTIC_RUN_ID=a"), &daemon), [0, 1, 0, 1]);
    let lone_rank = format!("{TORCHRUN} OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1");
    assert_eq!(place(&lone_rank, &format!("prted {TORCHRUN}")), [11, 16, 3, 8]);
}

#[test]
fn only_torchs_unset_variables_are_filled_in() {
    for (text, filled) in [
        (SRUN.into(), "RANK=6 WORLD_SIZE=7 LOCAL_RANK=0"),
        (format!("{MPIRUN} WORLD_SIZE=8 RANK="), "RANK=5 LOCAL_RANK=1"),
        (format!("{PRTERUN} WORLD_SIZE=8"), "RANK=6"),
        (format!("{SRUN} {TORCHRUN}"), ""),
        (String::new(), ""),
    ] {
        let launch = Launch::read(&variables(&text)).unwrap();
        assert_eq!(launch.torch_variables, variables(filled), "{text}");
    }
}

#[test]
fn a_process_that_no_launcher_started_is_alone() {
    for text in ["", "SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8", "FLUX_URI=local:///run/flux"] {
        assert_eq!(place(text, ""), [0, 1, 0, 1], "{text}");
    }
}

#[test]
fn a_variable_that_is_missing_or_makes_no_sense_is_named() {
    for (text, cause) in [
        ("RANK=x WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK (2) must be less than WORLD_SIZE (2)"),
        ("RANK=0", "WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "RANK is not"),
        ("RANK=1 WORLD_SIZE=2", "Set LOCAL_RANK and LOCAL_WORLD_SIZE"),
        (
            AURORA,
            "PALS says that this is rank 13 (PALS_RANKID), but not of how many. Set WORLD_SIZE",
        ),
        ("PMIX_RANK=0", "Set WORLD_SIZE"),
        (&format!("{SRUN} PMIX_RANK=2"), "Set WORLD_SIZE"),
        (&format!("{SRUN} {PRTERUN}"), "Set WORLD_SIZE"),
        (&format!("{SRUN} {PRTERUN} WORLD_SIZE=9"), "Set LOCAL_RANK and LOCAL_WORLD_SIZE"),
        (&format!("{SRUN} RANK=2 WORLD_SIZE=7"), "Set LOCAL_RANK and LOCAL_WORLD_SIZE"),
        (&format!("{SRUN} {FLUX} FLUX_JOB_NNODES=2"), "ranks this host has. Set LOCAL_WORLD_SIZE"),
        ("MPI_LOCALRANKID=1", "MPI_LOCALRANKID is set, but PMI_RANK is not. Set RANK"),
        ("LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", "the local rank is 2"),
        (&SRUN.replace("NODEID=3", "NODEID=4"), "no count for node 4"),
        (&SRUN.replace("(x3)", "(3)"), "SLURM_STEP_TASKS_PER_NODE"),
    ] {
        let error = Launch::read(&variables(text)).and_then(|launch| launch.local()).unwrap_err();
        assert!(error.to_string().contains(cause), "{text}: {error}");
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn ranks_count_through_a_mesh_like_an_odometer(
        sizes in prop::collection::vec(1..5usize, 1..5),
        open in 0..6usize,
    ) {
        let entry = |(nth, size): (usize, &usize)| match nth == open {
            true => format!("d{nth}=-1"),
            false => format!("d{nth}={size}"),
        };
        let text = Vec::from_iter(sizes.iter().enumerate().map(entry)).join(",");
        let mesh = Mesh::parse(&text, sizes.iter().product())?;
        let mut digits = vec![0; sizes.len()];
        for rank in 0..sizes.iter().product() {
            let found = Vec::from_iter(mesh.coordinates(rank).iter().map(|c| (c.rank, c.size)));
            prop_assert_eq!(found, Vec::from_iter(digits.iter().copied().zip(sizes.clone())));
            for (digit, size) in digits.iter_mut().zip(&sizes).rev() {
                *digit = (*digit + 1) % size;
                if *digit > 0 {
                    break;
                }
            }
        }
    }
}

#[test]
fn a_bad_mesh_is_refused_with_its_cause() {
    for (text, cause) in [
        ("dp=2,tp=2", "multiplies to 4, but the world size is 8"),
        ("dp=-1,tp=3", "does not divide"),
        ("dp=-1,tp=-1", "more than one size of -1"),
        ("dp=2,DP=4", "names dp twice"),
        ("dp=0", "the size \"0\""),
        ("dp=-2", "the size \"-2\""),
        ("2x4", "in place of name=size"),
        ("", "in place of name=size"),
        ("d-p=8", "letters, digits and _"),
        ("local=8", "LOCAL_RANK"),
        ("a=4294967296,b=4294967296", "far more than the world size"),
    ] {
        let error = Mesh::parse(text, 8).unwrap_err();
        assert!(error.to_string().contains(cause), "{text}: {error}");
    }
}
