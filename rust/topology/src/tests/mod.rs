//! Tests on generated machines. `tests/topology/test_topology_samples.py` has those on real ones.

mod findings;
mod fuzz;
mod generate;
mod launchers;
mod locality;
mod plans;
mod readers;
mod visibility;

use proptest::test_runner::{Config, RngSeed};

use crate::Variables;
use crate::cpus::CpuSet;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Config::default() }
}

fn set(list: &str) -> CpuSet {
    list.parse().unwrap()
}

/// `A=1 B=2`
fn variables(text: &str) -> Variables {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
