//! Our engine, through the interface that Rust programs use.

use std::path::Path;
use std::time::Duration;

use bytemuck::{Pod, cast_slice_mut};
use ucc_rs::{Element, FileStore, Group, ReduceOp, bf16, f16};

use crate::case::{Case, Float, Operation};
use crate::oob::Oob;
use crate::{Backend, Result};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Engine(Group);

impl Engine {
    pub fn open(folder: &Path, &Oob { rank, size, .. }: &Oob) -> Result<Self> {
        let builder = Group::builder().rank(rank, size).timeout(TIMEOUT);
        Ok(Self(builder.join(&FileStore::open(folder)?)?))
    }

    fn run_as<T: Element + Pod>(
        &self,
        operation: &Operation,
        input: &mut [u8],
        output: &mut [u8],
    ) -> Result<()> {
        let (input, output) = (cast_slice_mut::<u8, T>(input), cast_slice_mut::<u8, T>(output));
        let (group, rank) = (&self.0, self.0.rank());
        Ok(match operation {
            Operation::AllReduce => group.all_reduce(input, ReduceOp::Sum),
            Operation::ReduceScatter => group.reduce_scatter(input, output, ReduceOp::Sum),
            Operation::AllGather => group.all_gather(input, output),
            Operation::AllToAll => group.all_to_all(input, output),
            Operation::Broadcast => group.broadcast(input, 0),
            Operation::SendRecv if rank ^ 1 >= group.size() => Ok(()),
            Operation::SendRecv if rank % 2 == 0 => group.send(input, rank + 1, 0),
            Operation::SendRecv => group.recv(input, rank - 1, 0),
            Operation::Copy => unreachable!("a copy needs no library"),
        }?)
    }
}

impl Backend for Engine {
    fn run(&self, case: &Case, input: &mut [u8], output: &mut [u8]) -> Result<()> {
        match case.dtype {
            Float::Float32 => self.run_as::<f32>(&case.operation, input, output),
            Float::Bfloat16 => self.run_as::<bf16>(&case.operation, input, output),
            Float::Float16 => self.run_as::<f16>(&case.operation, input, output),
        }
    }
}
