//! One operation at one size: its buffers, their contents and the right result.

use half::{bf16, f16};
use serde::Deserialize;

use crate::oob::Oob;

/// Inputs repeat after this many elements. It is prime, so that a misplaced chunk shows.
const PERIOD: usize = 2039;

/// In the order of `operation` in adapters/adapter.h.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
#[repr(C)]
pub enum Operation {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
    Broadcast,
    /// From each even rank to the next.
    SendRecv,
    /// Each rank copies its input to its output, with no library.
    Copy,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Float {
    Float32,
    Bfloat16,
    Float16,
}

#[derive(Debug, Deserialize)]
pub struct Case {
    pub operation: Operation,
    /// The size of a rank's larger buffer.
    bytes: usize,
    pub dtype: Float,
    pub is_shared: bool,
    pub calls: usize,
}

/// Small whole numbers, which every dtype holds exactly.
fn value(rank: usize, call: usize, index: usize) -> f32 {
    ((index % PERIOD + 3 * rank + call) % 7) as f32
}

impl Case {
    fn width(&self) -> usize {
        if matches!(self.dtype, Float::Float32) { 4 } else { 2 }
    }

    /// The elements in one rank's part.
    pub fn count(&self, size: usize) -> usize {
        use Operation::{AllGather, AllToAll, ReduceScatter};
        let is_split = matches!(self.operation, ReduceScatter | AllGather | AllToAll);
        (self.bytes / self.width() / if is_split { size } else { 1 }).max(1)
    }

    /// The sizes of the input and of the output, which is empty for calls that work in place.
    pub fn buffer_bytes(&self, size: usize) -> (usize, usize) {
        let part = self.count(size) * self.width();
        match self.operation {
            Operation::AllReduce | Operation::Broadcast | Operation::SendRecv => (part, 0),
            Operation::ReduceScatter => (part * size, part),
            Operation::AllGather => (part, part * size),
            Operation::AllToAll => (part * size, part * size),
            Operation::Copy => (part, part),
        }
    }

    /// The bytes of the first period of a buffer, or of all of it if it is shorter.
    fn period(&self, bytes: usize, value: impl Fn(usize) -> f32) -> Vec<u8> {
        let mut period = Vec::new();
        for value in (0..PERIOD.min(bytes / self.width())).map(value) {
            match self.dtype {
                Float::Float32 => period.extend(value.to_ne_bytes()),
                Float::Bfloat16 => period.extend(bf16::from_f32(value).to_ne_bytes()),
                Float::Float16 => period.extend(f16::from_f32(value).to_ne_bytes()),
            }
        }
        period
    }

    pub fn write_input(&self, input: &mut [u8], rank: usize, call: usize) {
        let period = self.period(input.len(), |index| value(rank, call, index));
        for chunk in input.chunks_mut(period.len()) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
    }

    fn holds(&self, buffer: &[u8], value: impl Fn(usize) -> f32) -> bool {
        let period = self.period(buffer.len(), value);
        buffer.chunks(period.len()).all(|chunk| period.starts_with(chunk))
    }

    pub fn is_correct(&self, input: &[u8], output: &[u8], oob: &Oob, call: usize) -> bool {
        let (rank, count) = (oob.rank, self.count(oob.size));
        let of = |from: usize, first: usize| move |index| value(from, call, first + index);
        let sum = |first: usize| move |index| (0..oob.size).map(|r| of(r, first)(index)).sum();
        let mut parts = output.chunks(count * self.width()).enumerate();
        match self.operation {
            Operation::AllReduce => self.holds(input, sum(0)),
            Operation::ReduceScatter => self.holds(output, sum(rank * count)),
            Operation::AllGather => parts.all(|(from, part)| self.holds(part, of(from, 0))),
            Operation::AllToAll => {
                parts.all(|(from, part)| self.holds(part, of(from, rank * count)))
            }
            Operation::Broadcast => self.holds(input, of(0, 0)),
            Operation::SendRecv => self.holds(input, of(rank & !1, 0)),
            Operation::Copy => self.holds(output, of(rank, 0)),
        }
    }
}
