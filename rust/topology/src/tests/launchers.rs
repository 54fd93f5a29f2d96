//! Launchers' variables, and meshes.

use proptest::prelude::*;

use super::{seeded, variables};
use crate::launch::Launch;
use crate::mesh::Mesh;

const SRUN: &str = "SLURM_PROCID=6 SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 \
                    SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 \
                      OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4";
const HYDRA: &str = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1";
const TORCHRUN: &str = "RANK=11 WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8";

#[test]
fn the_innermost_launcher_counts_and_only_unset_variables_are_filled_in() {
    for (text, place, filled) in [
        (String::new(), (0, 1, (0, 1)), ""),
        ("SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8".into(), (0, 1, (0, 1)), ""),
        (SRUN.into(), (6, 7, (0, 1)), "RANK=6 WORLD_SIZE=7 LOCAL_RANK=0"),
        (HYDRA.into(), (2, 3, (0, 1)), "RANK=2 WORLD_SIZE=3 LOCAL_RANK=0"),
        (format!("{SRUN} {MPIRUN}"), (5, 8, (1, 4)), "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1"),
        (format!("{MPIRUN} WORLD_SIZE=8 RANK="), (5, 8, (1, 4)), "RANK=5 LOCAL_RANK=1"),
        (format!("{SRUN} {TORCHRUN}"), (11, 16, (3, 8)), ""),
    ] {
        let launch = Launch::read(&variables(&text)).unwrap();
        assert_eq!((launch.rank, launch.world_size, launch.local().unwrap()), place, "{text}");
        assert_eq!(launch.torch_variables, variables(filled), "{text}");
    }
}

#[test]
fn variables_that_make_no_sense_are_named() {
    for (text, cause) in [
        ("RANK=x WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK (2) must be less than WORLD_SIZE (2)"),
        ("RANK=0", "WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "RANK is not"),
        ("RANK=1 WORLD_SIZE=2", "Set LOCAL_RANK and LOCAL_WORLD_SIZE"),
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
