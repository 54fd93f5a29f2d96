//! Feeds damaged text to each parser. It must give one line of error, or a result that can be used.
//!
//! `FUZZ_CASES` and `FUZZ_SEED` make a run longer or different.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;
use quick_xml::Reader;
use quick_xml::events::Event;

use super::generate::{Shape, folder, sysfs, with, xml, xml_1};
use super::variables;
use crate::Variables;
use crate::check::{check, table};
use crate::cpus::CpuSet;
use crate::error::Error;
use crate::launch::Launch;
use crate::mesh::Mesh;
use crate::read::parse;
use crate::view::View;

const NUMBERS: [&str; 10] =
    ["0", "1", "2", "7", "-1", "8191", "8192", "4294967295", "18446744073709551615", ""];
const SNIPPETS: [&str; 12] =
    [",", "-", ":", "=", "\"", "<", "&lt;", "&#27;", "\\u0000", "\n", "é", "null"];

/// Some cases must be accepted and some refused, or the damage misses its mark.
fn run(mut case: impl FnMut(&mut Rng) -> Result<(), Error>) {
    let setting = |name, default: u64| {
        std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
    };
    let (first, cases) = (setting("FUZZ_SEED", 0), setting("FUZZ_CASES", 500));
    let mut accepted = 0;
    for seed in first..first + cases {
        let checked = || match case(&mut Rng::with_seed(seed)) {
            Ok(()) => accepted += 1,
            Err(error) => {
                let line = error.to_string();
                assert!(line.len() < 1000 && !line.contains(char::is_control), "{line:?}");
            }
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(checked)) {
            eprintln!("Repeat this with FUZZ_SEED={seed} FUZZ_CASES=1");
            resume_unwind(panic);
        }
    }
    assert!(cases < 100 || (1..cases).contains(&accepted), "{accepted} of {cases} were accepted");
}

/// Mostly replaces numbers, which keeps the syntax and so reaches the code behind it.
fn damage(rng: &mut Rng, text: &str) -> String {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..=bytes.len());
        let end = bytes.len().min(at + rng.usize(1..40));
        let digit = (at..bytes.len()).find(|&at| bytes[at].is_ascii_digit());
        match (rng.u8(..10), digit) {
            (0, _) => drop(bytes.drain(at..end)),
            (1, _) => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            (2, _) => bytes.insert(at, rng.u8(..)),
            (3, _) | (_, None) => drop(bytes.splice(at..at, rng.choice(SNIPPETS).unwrap().bytes())),
            (_, Some(at)) => drop(bytes.splice(at..=at, rng.choice(NUMBERS).unwrap().bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

fn small() -> View {
    Shape { cores: 2, threads: 2, gpus: vec![1, 0, 1], ..Shape::dgx() }.view(&Variables::new())
}

pub(super) fn use_in_every_way(view: &View) {
    let planned = View { plan: view.plan_for(3).unwrap(), ..view.clone() };
    assert!(planned.plan.iter().all(|share| !share.cpus.is_empty()));
    let placement = view.placement(view.suggested_device().ok().flatten()).unwrap();
    let placements = [placement.clone(), placement];
    let texts =
        [view.tree(), view.summary(1), view.plan_table(), table(&placements, &check(&placements))];
    assert!(!texts.concat().contains(|c: char| c.is_control() && c != '\n'));
    let svg = view.svg();
    let mut reader = Reader::from_str(&svg);
    while reader.read_event().unwrap() != Event::Eof {}
    assert_eq!(parse(planned.to_json().as_bytes(), &Variables::new()).unwrap(), planned);
}

fn damage_file(text: &str) {
    run(|rng| {
        parse(damage(rng, text).as_bytes(), &Variables::new()).map(|view| use_in_every_way(&view))
    });
}

#[test]
fn hwloc_xml() {
    damage_file(&xml(&small().machine));
    damage_file(&xml_1(&small().machine));
}

#[test]
fn saved_json() {
    damage_file(&View { plan: small().plan_for(2).unwrap(), ..small() }.to_json());
}

#[test]
fn sysfs_files() {
    let job = [
        ("proc/self/status", "Cpus_allowed_list:\t1-2\nMems_allowed_list:\t0-1\n"),
        ("proc/self/cgroup", "0::/job_1\n"),
        ("proc/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n"),
        ("sys/fs/cgroup/job_1/cpuset.cpus.effective", "1-6\n"),
    ];
    let files = with(sysfs(&small().machine), &job);
    let root = folder(&files);
    run(|rng| {
        let chosen = rng.choose_multiple(&files, 3);
        for (path, text) in &chosen {
            fs::write(root.path().join(path), damage(rng, text)).unwrap();
        }
        let view = View::read(root.path(), &Variables::new());
        chosen.iter().for_each(|(path, text)| fs::write(root.path().join(path), text).unwrap());
        view.map(|view| use_in_every_way(&view))
    });
}

#[test]
fn cpu_lists() {
    run(|rng| {
        let cpus: CpuSet = damage(rng, "0-3,8,16-31:2").parse()?;
        assert_eq!(cpus.to_string().parse(), Ok(cpus));
        Ok(())
    });
}

#[test]
fn meshes() {
    run(|rng| {
        let last = Mesh::parse(&damage(rng, "pp=2,dp=-1,cp=1,tp=2"), 28)?.coordinates(27);
        assert_eq!(last.iter().map(|place| place.size).product::<usize>(), 28);
        assert!(last.iter().all(|place| place.rank == place.size - 1));
        Ok(())
    });
}

#[test]
fn variables_of_launchers_and_drivers() {
    let valid = variables(
        "SLURM_PROCID=3 SLURM_NTASKS=7 SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_GPUS_ON_NODE=2 \
         SLURM_TASKS_PER_NODE=2(x3),1 CUDA_VISIBLE_DEVICES=2,GPU-a0",
    );
    run(|rng| {
        let mut variables = valid.clone();
        for text in rng.choose_multiple(variables.values_mut(), 2) {
            *text = damage(rng, text);
        }
        let view = View::of_job(small().machine, &variables);
        use_in_every_way(&view);
        let (share, _) = view.share(&Launch::read(&variables)?)?;
        assert!(!share.cpus.is_empty() && share.cpus.is_subset(&view.machine.cpuset));
        Ok(())
    });
}
