//! Our engine, through its blocking calls.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ucc_rs::{Buffer, Buffers, Collective, DType, ReduceOp, Step, Store, Team, TeamSpec};

use crate::cell::{Cell, Float, Operation};
use crate::track::Track;
use crate::{Contestant, Result};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Engine {
    team: Team,
    rank: usize,
    size: usize,
}

/// A store with a file for each key.
struct Folder<'a>(&'a Path);

impl Folder<'_> {
    fn file(&self, key: &str) -> PathBuf {
        self.0.join(key.replace('/', "-"))
    }
}

impl Store for Folder<'_> {
    fn set(&self, key: &str, value: &[u8]) -> std::result::Result<(), String> {
        let draft = self.0.join(std::process::id().to_string());
        let written = fs::write(&draft, value).and_then(|()| fs::rename(draft, self.file(key)));
        written.map_err(|error| error.to_string())
    }

    fn append(&self, key: &str, value: &[u8]) -> std::result::Result<(), String> {
        let file = File::options().create(true).append(true).open(self.file(key));
        file.and_then(|mut file| file.write_all(value)).map_err(|error| error.to_string())
    }

    fn get(&self, key: &str) -> std::result::Result<Option<Vec<u8>>, String> {
        match fs::read(self.file(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(|error| error.to_string()),
        }
    }
}

impl Engine {
    pub fn open(folder: &Path, &Track { rank, size, .. }: &Track) -> Result<Self> {
        let spec = TeamSpec {
            name: "race".to_owned(),
            rank,
            size,
            global_ranks: Vec::new(),
            timeout: TIMEOUT,
            engine: None,
            deterministic: None,
        };
        Ok(Self { team: Team::form(spec, &Folder(folder))?, rank, size })
    }
}

fn whole(bytes: &mut [u8]) -> Buffer {
    // SAFETY: `run` has the bytes to itself, and returns only when its call has ended.
    unsafe { Buffer::host(bytes.as_mut_ptr(), bytes.len()) }
}

impl Contestant for Engine {
    fn run(&self, cell: &Cell, input: &mut [u8], output: &mut [u8]) -> Result<()> {
        let Self { team, rank, size } = self;
        let cut = |bytes: &mut [u8]| -> Buffers {
            bytes.chunks_mut(bytes.len() / size).map(whole).collect()
        };
        let dtype = match cell.dtype {
            Float::Float32 => DType::F32,
            Float::Bfloat16 => DType::BF16,
            Float::Float16 => DType::F16,
        };
        let run = |collective| Ok(team.run("call", &Step::new(collective, dtype))?);
        let (data, op) = (whole(input), ReduceOp::Sum);
        match cell.operation {
            Operation::AllReduce => run(Collective::AllReduce { input: data, output: data, op }),
            Operation::ReduceScatter => {
                run(Collective::ReduceScatter { inputs: cut(input), output: whole(output), op })
            }
            Operation::AllGather => {
                run(Collective::AllGather { input: data, outputs: cut(output) })
            }
            Operation::AllToAll => {
                run(Collective::AllToAll { inputs: cut(input), outputs: cut(output) })
            }
            Operation::Broadcast => run(Collective::Broadcast { data, root: 0 }),
            Operation::SendRecv if rank ^ 1 >= *size => Ok(()),
            Operation::SendRecv if rank % 2 == 0 => Ok(team.run_send(data, rank + 1, 0)?),
            Operation::SendRecv => Ok(team.run_recv(data, Some(rank - 1), 0).map(drop)?),
            Operation::Copy => unreachable!("a copy needs no library"),
        }
    }
}
