//! Each rank integrates a part of 4 / (1 + x²), and the group adds the parts up.
//!
//! torchrun --standalone --no-python --nproc-per-node 2 target/debug/examples/pi FOLDER

use std::error::Error;

use ucc_rs::{FileStore, Group, ReduceOp};

const STEPS: usize = 1_000_000;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args_os().nth(1).ok_or("name a folder in which the ranks can meet")?;
    let group = Group::builder().join(&FileStore::open(folder)?)?;

    let middles = (group.rank()..STEPS).step_by(group.size()).map(|step| step as f64 + 0.5);
    let heights = middles.map(|middle| 4.0 / (1.0 + (middle / STEPS as f64).powi(2)));
    let mut area = [heights.sum::<f64>() / STEPS as f64];
    group.all_reduce(&mut area, ReduceOp::Sum)?;
    println!("rank {} of {}: {:.9}", group.rank(), group.size(), area[0]);
    Ok(())
}
