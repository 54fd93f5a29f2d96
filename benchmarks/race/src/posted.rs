//! Our engine as PyTorch drives it: calls are posted on a team, and the network reads their memory
//! where it lies. The safe interface cannot allow that, as a failed call gives its slices back.

use std::path::Path;
use std::time::Duration;

use ucc_rs::FileStore;
use ucc_rs::engine::{
    Buffer, Collective, DType, MemoryKind, Mode, Outcome, Owner, Plan, ReduceOp, Step, Team,
    TeamSpec, split_buffer,
};

use crate::case::{Case, Operation};
use crate::oob::Oob;
use crate::{Backend, Result};

pub struct Posted {
    team: Team,
    rank: usize,
    size: usize,
}

struct OneStep(Step<'static>);

impl Owner for OneStep {
    fn end(self: Box<Self>, _: &Outcome) {}
}

impl Plan for OneStep {
    fn next_step(&mut self) -> std::result::Result<Step<'_>, String> {
        Ok(self.0.clone())
    }
}

impl Posted {
    pub fn open(folder: &Path, &Oob { rank, size, .. }: &Oob) -> Result<Self> {
        let (name, global_ranks, timeout) = ("race".into(), Vec::new(), Duration::from_secs(60));
        let spec =
            TeamSpec { name, rank, size, global_ranks, timeout, engine: None, deterministic: None };
        Ok(Self { team: Team::form(spec, &FileStore::open(folder)?)?, rank, size })
    }
}

impl Backend for Posted {
    fn run(&self, case: &Case, input: &mut [u8], output: &mut [u8]) -> Result<()> {
        // SAFETY: this waits for the call's end, and if that is a failure the process exits.
        let [input, output] = [input, output].map(|bytes| unsafe {
            Buffer::new(MemoryKind::Host, bytes.as_mut_ptr(), bytes.len()).retained()
        });
        let (Self { team, rank, size }, op) = (self, ReduceOp::Sum);
        let parts = |whole| split_buffer(whole, size_of::<f32>(), &[], *size);
        let plan = |collective| Box::new(OneStep(Step::new(collective, DType::F32)));
        let post = |collective| team.post("call", plan(collective), None, Mode::Blocking);
        let request = match case.operation {
            Operation::AllReduce => post(Collective::AllReduce { input, output: input, op }),
            Operation::ReduceScatter => {
                post(Collective::ReduceScatter { inputs: parts(input), output, op })
            }
            Operation::AllGather => post(Collective::AllGather { input, outputs: parts(output) }),
            Operation::AllToAll => {
                post(Collective::AllToAll { inputs: parts(input), outputs: parts(output) })
            }
            Operation::Broadcast => post(Collective::Broadcast { data: input, root: 0 }),
            // SAFETY: as above.
            Operation::SendRecv => unsafe {
                let owner = plan(Collective::Barrier);
                match rank % 2 {
                    0 => team.send(input, rank + 1, 0, owner, Mode::Blocking),
                    _ => team.recv(input, Some(rank - 1), 0, owner, Mode::Blocking),
                }
            },
            Operation::Copy => unreachable!("a copy needs no library"),
        };
        request.wait(Duration::MAX);
        if let Some(Err(error)) = request.outcome() {
            eprintln!("{error}");
            std::process::exit(1);
        }
        Ok(())
    }
}
