//! One rank of one contestant, for one round. Every library is timed by the loop in this file.
//!
//! The only argument is a folder that holds `heat.json`. Rank 0 writes `times.json` there.

mod cell;
mod engine;
mod memory;
mod peer;
mod track;

use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use rustix::thread::{CpuSet, sched_setaffinity};
use serde::Deserialize;

use cell::{Cell, Operation};
use memory::Memory;
use track::Track;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What to time.
#[derive(Deserialize)]
struct Heat {
    /// A rival's adapter, or none for our engine.
    peer: Option<PathBuf>,
    /// One for each rank.
    cpus: Vec<usize>,
    cells: Vec<Cell>,
}

/// A library in the race.
trait Contestant {
    /// One blocking call.
    fn run(&self, cell: &Cell, input: &mut [u8], output: &mut [u8]) -> Result<()>;
}

fn main() -> Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("run this through `make bench`")?);
    let heat: Heat = serde_json::from_slice(&fs::read(folder.join("heat.json"))?)?;
    let rank = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"].iter().find_map(|n| env::var(n).ok());
    let rank: usize = rank.ok_or("no launcher has given this process a rank")?.parse()?;
    let mut cpu = CpuSet::new();
    cpu.set(heat.cpus[rank]);
    sched_setaffinity(None, &cpu)?;
    race(&heat, &folder, &Track::open(&folder.join("track"), rank, heat.cpus.len())?)
}

fn race(heat: &Heat, folder: &Path, track: &Track) -> Result<()> {
    let contestant: Box<dyn Contestant> = match &heat.peer {
        Some(adapter) => Box::new(peer::Peer::open(adapter, track)?),
        None => Box::new(engine::Engine::open(folder, track)?),
    };
    let medians = heat.cells.iter().map(|cell| time(&*contestant, cell, track));
    let medians = medians.collect::<Result<Vec<u64>>>()?;
    if track.rank == 0 {
        fs::write(folder.join("times.json"), serde_json::to_vec(&medians)?)?;
    }
    Ok(())
}

/// The median, over the calls, of the slowest rank's time in nanoseconds.
fn time(contestant: &dyn Contestant, cell: &Cell, track: &Track) -> Result<u64> {
    let (input_bytes, output_bytes) = cell.buffer_bytes(track.size);
    let mut input = Memory::new(input_bytes, cell.is_shared);
    let mut output = Memory::new(output_bytes, cell.is_shared);
    let (input, output) = (input.bytes(), output.bytes());
    let warm_ups = cell.calls.div_ceil(10).max(2);
    let mut times = Vec::new();
    for call in 0..warm_ups + cell.calls {
        cell.write_input(input, track.rank, call);
        track.line_up();
        let start = Instant::now();
        match cell.operation {
            Operation::Copy => output.copy_from_slice(input),
            _ => contestant.run(cell, input, output)?,
        }
        let mine = start.elapsed().as_nanos() as u64;
        times.push(track.greatest(mine));
    }
    if !cell.is_right(input, output, track, times.len() - 1) {
        return Err(format!("rank {} has a wrong result in {cell:?}", track.rank).into());
    }
    let times = &mut times[warm_ups..];
    times.sort_unstable();
    Ok(times[times.len() / 2])
}
