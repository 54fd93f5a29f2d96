//! One rank of the benchmark. Every library is timed by the loop in this file.
//!
//! The arguments are a folder, each rank's CPU, and another library's adapter, `--posted`, or
//! nothing for our safe interface. Cases come as lines of JSON from the folder's `socket`. Each is
//! answered with its time.

mod adapter;
mod case;
mod engine;
mod memory;
mod oob;
mod posted;

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_setaffinity};

use case::{Case, Operation};
use memory::Memory;
use oob::Oob;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A library that is being timed.
trait Backend {
    /// One blocking call.
    fn run(&self, case: &Case, input: &mut [u8], output: &mut [u8]) -> Result<()>;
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
    let oob = Oob::open(&folder.join("oob"), rank, cpus.len())?;
    let backend: Box<dyn Backend> = match adapter {
        [flag] if flag == "--posted" => Box::new(posted::Posted::open(folder, &oob)?),
        [adapter] => Box::new(adapter::Adapter::open(Path::new(adapter), &oob)?),
        _ => Box::new(engine::Engine::open(folder, &oob)?),
    };
    writeln!(&socket, "0")?;
    for line in BufReader::new(&socket).lines() {
        let median = time(&*backend, &serde_json::from_str(&line?)?, &oob)?;
        (&socket).write_all(format!("{median}\n").as_bytes())?;
    }
    Ok(())
}

/// The median, over the calls, of the slowest rank's time in nanoseconds.
fn time(backend: &dyn Backend, case: &Case, oob: &Oob) -> Result<u64> {
    let (input_bytes, output_bytes) = case.buffer_bytes(oob.size);
    let mut input = Memory::new(input_bytes, case.is_shared);
    let mut output = Memory::new(output_bytes, case.is_shared);
    let (input, output) = (input.bytes(), output.bytes());
    let warm_ups = case.calls.div_ceil(10).max(2);
    let mut times = Vec::new();
    for call in 0..warm_ups + case.calls {
        case.write_input(input, oob.rank, call);
        oob.start_barrier();
        let start = Instant::now();
        match case.operation {
            Operation::Copy => output.copy_from_slice(input),
            _ => backend.run(case, input, output)?,
        }
        let mine = start.elapsed().as_nanos() as u64;
        times.push(oob.max(mine));
    }
    if !case.is_correct(input, output, oob, times.len() - 1) {
        return Err(format!("rank {} has a wrong result in {case:?}", oob.rank).into());
    }
    let times = &mut times[warm_ups..];
    times.sort_unstable();
    Ok(times[times.len() / 2])
}
