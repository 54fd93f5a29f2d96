//! One rank of one contestant. Every library is timed by the loop in this file.
//!
//! The arguments are a folder, each rank's CPU, and a rival's adapter unless our engine runs. Cells
//! come as lines of JSON from the folder's `socket`, and each is answered with its time.

mod cell;
mod engine;
mod memory;
mod peer;
mod track;

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_setaffinity};

use cell::{Cell, Operation};
use memory::Memory;
use track::Track;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A library in the race.
trait Contestant {
    /// One blocking call.
    fn run(&self, cell: &Cell, input: &mut [u8], output: &mut [u8]) -> Result<()>;
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let [folder, cpus, adapter @ ..] = &arguments[..] else {
        return Err("run this through `make bench`".into());
    };
    let (folder, cpus) = (Path::new(folder), Vec::from_iter(cpus.split(',')));
    let rank = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"].iter().find_map(|n| env::var(n).ok());
    let rank: usize = rank.ok_or("no launcher has given this process a rank")?.parse()?;
    let mut cpu = CpuSet::new();
    cpu.set(cpus[rank].parse()?);
    sched_setaffinity(None, &cpu)?;

    let socket = UnixStream::connect(folder.join("socket"))?;
    let track = Track::open(&folder.join("track"), rank, cpus.len())?;
    let contestant: Box<dyn Contestant> = match adapter {
        [adapter] => Box::new(peer::Peer::open(Path::new(adapter), &track)?),
        _ => Box::new(engine::Engine::open(folder, &track)?),
    };
    writeln!(&socket, "0")?;
    for line in BufReader::new(&socket).lines() {
        let median = time(&*contestant, &serde_json::from_str(&line?)?, &track)?;
        (&socket).write_all(format!("{median}\n").as_bytes())?;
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
