use fastrand::Rng;

use super::Kernel;
use super::isa::Isa;
use super::op::ReduceOp;
use super::reference::Scalar;
use crate::base::dtype::DType;

const GUARD: usize = 64;

/// Bytes at a chosen offset from a cache line's start, with a pattern on both sides.
#[derive(Clone, PartialEq)]
struct Guarded {
    memory: Vec<u8>,
    start: usize,
}

impl Guarded {
    fn new(data: &[u8], offset: usize) -> Self {
        let mut memory = vec![0xa5; data.len() + 4 * GUARD];
        let start = memory.as_ptr().align_offset(64) + GUARD + offset;
        memory[start..][..data.len()].copy_from_slice(data);
        Self { memory, start }
    }
}

/// One call. `out` and `copy` index the inputs, followed by two buffers that are not inputs.
#[derive(Debug)]
struct Case {
    dtype: DType,
    op: ReduceOp,
    divisor: usize,
    offsets: Vec<usize>,
    out: usize,
    copy: Option<usize>,
}

impl Case {
    fn plain(dtype: DType, op: ReduceOp, divisor: usize, inputs: usize) -> Self {
        Self { dtype, op, divisor, offsets: vec![0; inputs + 2], out: inputs, copy: None }
    }

    fn pack(&self, lanes: &[u64]) -> Vec<u8> {
        let size = Scalar::of(self.dtype).size();
        let bytes = |lane: &u64| lane.to_le_bytes().into_iter().take(size);
        lanes.iter().flat_map(bytes).collect()
    }

    /// Checks on every instruction set that the outputs get `expected` and nothing else changes.
    fn expect(&self, inputs: &[Vec<u64>], expected: &[u64]) {
        let expected = self.pack(expected);
        let bytes = expected.len();
        let mut contents: Vec<_> = inputs.iter().map(|lanes| self.pack(lanes)).collect();
        contents.resize(inputs.len() + 2, vec![0x5a; bytes]);
        // Only a long buffer is ever streamed or interleaved.
        let accesses = if bytes < 4096 { &[false][..] } else { &[false, true] };
        for (isa, &is_huge) in
            Isa::available().flat_map(|isa| accesses.iter().map(move |a| (isa, a)))
        {
            let placed = contents.iter().zip(&self.offsets);
            let mut buffers: Vec<_> = placed.map(|(data, &at)| Guarded::new(data, at)).collect();
            let mut wanted = buffers.clone();
            for index in self.copy.into_iter().chain([self.out]) {
                let Guarded { memory, start } = &mut wanted[index];
                memory[*start..][..bytes].copy_from_slice(&expected);
            }
            let address = |buffer: &mut Guarded| buffer.memory[buffer.start..].as_mut_ptr();
            let pointers: Vec<_> = buffers.iter_mut().map(address).collect();
            let sources: Vec<_> = pointers.iter().map(|p| p.cast_const()).collect();
            let (out, copy) = (pointers[self.out], self.copy.map(|index| pointers[index]));
            let kernel = Kernel::for_isa(isa, self.dtype, self.op, self.divisor).unwrap();
            let kernel = kernel.with_access(is_huge, is_huge);
            // SAFETY: the buffers are disjoint and each holds `bytes` bytes of whole elements.
            unsafe { kernel.run(out, copy, &sources[..inputs.len()], bytes) };
            for (index, (got, want)) in buffers.iter().zip(&wanted).enumerate() {
                let wrong = got.memory.iter().zip(&want.memory).position(|(a, b)| a != b);
                let wrong = wrong.map(|at| at as isize - got.start as isize);
                let isa = isa.name();
                assert_eq!(wrong, None, "{isa}, buffer {index}, {bytes} bytes, {self:?}");
            }
        }
    }

    fn compare_with_reference(&self, inputs: &[Vec<u64>]) {
        let element = |i| {
            let column: Vec<_> = inputs.iter().map(|input| input[i]).collect();
            Scalar::of(self.dtype).reduce(self.op, self.divisor, &column)
        };
        let expected: Vec<_> = (0..inputs[0].len()).map(element).collect();
        self.expect(inputs, &expected);
    }
}

fn supported() -> impl Iterator<Item = (DType, ReduceOp)> {
    let pairs = |&dtype| ReduceOp::ALL.iter().map(move |&op| (dtype, op));
    let all = DType::ALL.iter().flat_map(pairs);
    all.filter(|&(dtype, op)| op.supports(dtype))
}

fn special_values(scalar: Scalar) -> Vec<u64> {
    let sign = 1 << (scalar.size() * 8 - 1);
    let mut values = vec![0, 1, 2, sign - 1];
    if let Scalar::Float(float) = scalar {
        let (normal, infinity) = (1 << float.fraction, float.infinity());
        values.extend([normal - 1, normal, infinity - 1, infinity, infinity + 1]);
        values.extend([0.5, 1.0, 3.0, f64::NAN].map(|x| float.encode(x)));
    }
    values.iter().flat_map(|&x| [x, x | sign]).collect()
}

/// A value that keeps a long reduction informative, or with a chance of 1 in `rarity` any at all.
fn draw(rng: &mut Rng, scalar: Scalar, op: ReduceOp, rarity: usize) -> u64 {
    let any = rng.u64(..) >> (64 - scalar.size() * 8);
    let wild = rng.usize(..rarity) == 0;
    match (scalar, op) {
        _ if wild && rng.bool() => rng.choice(special_values(scalar)).unwrap(),
        _ if wild => any,
        (Scalar::Float(float), _) => float.encode(0.5 + rng.f64() * 1.25) | (any & float.sign()),
        (_, ReduceOp::BitAnd) => u64::MAX >> (64 - scalar.size() * 8),
        (_, ReduceOp::BitOr) | (Scalar::Bool, ReduceOp::Sum | ReduceOp::Max) => 0,
        (_, ReduceOp::Product) => any | 1,
        _ => any,
    }
}

#[test]
fn every_kernel_matches_the_reference_at_any_length_alignment_and_aliasing() {
    let mut rng = Rng::with_seed(1);
    for (dtype, op) in supported() {
        let (scalar, size) = (Scalar::of(dtype), dtype.size());
        let edges = [16, 32, 64, 128, 256, 320, 512, 768];
        let around = edges.into_iter().flat_map(|at| [at - size, at, at + size]);
        for bytes in (0..16).step_by(size).chain(around) {
            let count = rng.choice([1, 2, 2, 3, 4, 7, 8, 64, 130]).unwrap();
            let spread = rng.choice([1, 64, 64]).unwrap();
            let case = Case {
                dtype,
                op,
                divisor: rng.choice([count, count, 1, 3, 8, 300]).unwrap(),
                offsets: (0..count + 2).map(|_| rng.usize(..spread)).collect(),
                out: if rng.bool() { count } else { rng.usize(..count) },
                copy: [None, Some(count + 1), Some(rng.usize(..count))][rng.usize(..3)],
            };
            let lanes = bytes / scalar.size();
            let input = |_| (0..lanes).map(|_| draw(&mut rng, scalar, op, 2 * count)).collect();
            case.compare_with_reference(&(0..count).map(input).collect::<Vec<_>>());
        }
    }
}

#[test]
fn every_pair_of_special_values_matches_the_reference() {
    for (dtype, op) in supported() {
        let values = special_values(Scalar::of(dtype));
        let left = values.iter().flat_map(|&x| vec![x; values.len()]).collect();
        let inputs = [left, values.repeat(values.len())];
        let case = Case::plain(dtype, op, 2, 2);
        case.compare_with_reference(&inputs);
        // Calls this short take the narrow loop.
        let lanes = 32 / Scalar::of(dtype).size();
        for (left, right) in inputs[0].chunks(lanes).zip(inputs[1].chunks(lanes)) {
            case.compare_with_reference(&[left.to_vec(), right.to_vec()]);
        }
    }
}

#[test]
fn every_16_bit_float_rounds_as_the_reference_does() {
    let all: Vec<u64> = (0..1 << 16).collect();
    let mut rng = Rng::with_seed(2);
    let near = all.iter().map(|x| x ^ (rng.u64(..) & 0x87ff)).collect();
    let inputs = [all, near];
    for dtype in [DType::F16, DType::BF16] {
        Case::plain(dtype, ReduceOp::Sum, 1, 2).compare_with_reference(&inputs);
        Case::plain(dtype, ReduceOp::Product, 1, 2).compare_with_reference(&inputs);
        for divisor in [1, 3, 4] {
            Case::plain(dtype, ReduceOp::Avg, divisor, 1).compare_with_reference(&inputs[..1]);
        }
    }
}

/// Checks one element's result in every lane of the wide and the narrow loops.
fn expect_everywhere(dtype: DType, op: ReduceOp, inputs: &[u64], expected: u64) {
    let inputs: Vec<_> = inputs.iter().map(|&x| vec![x; 351]).collect();
    Case::plain(dtype, op, inputs.len(), inputs.len()).expect(&inputs, &[expected; 351]);
}

#[test]
fn results_are_those_worked_out_on_paper() {
    use DType::*;
    use ReduceOp::*;

    // (2^24 + 1) - 2^24 loses the 1; any other order of a sum's terms may keep it.
    expect_everywhere(F32, Sum, &[0x4b80_0000, 0x3f80_0000, 0xcb80_0000], 0);
    // 256 + 1 + 1 = 258 and 2048 + 1 + 1 = 2050 need a wider accumulator.
    expect_everywhere(BF16, Sum, &[0x4380, 0x3f80, 0x3f80], 0x4381);
    expect_everywhere(F16, Sum, &[0x6800, 0x3c00, 0x3c00], 0x6801);
    // The ties 257 and 259 go to the even neighbours 256 and 260.
    expect_everywhere(BF16, Sum, &[0x4380, 0x3f80], 0x4380);
    expect_everywhere(BF16, Sum, &[0x4381, 0x3f80], 0x4382);
    // Twice the largest float16 overflows as a sum, but not on the way to an average.
    expect_everywhere(F16, Sum, &[0x7bff, 0x7bff], 0x7c00);
    expect_everywhere(F16, Avg, &[0x7bff, 0x7bff], 0x7bff);
    expect_everywhere(F32, Sum, &[0x7f80_0000, 0xff80_0000], 0x7fc0_0000);
    expect_everywhere(F32, Max, &[0xffff_ffff, 0x7f80_0000], 0x7fc0_0000);
    expect_everywhere(F32, Min, &[0, 0x8000_0000, 0], 0x8000_0000);
    expect_everywhere(F32, Max, &[0x8000_0000, 0, 0x8000_0000], 0);
    // -7 / 2 = -3, and 200 + 100 wraps to 44 before it is halved.
    expect_everywhere(I8, Avg, &[0xfd, 0xfc], 0xfd);
    expect_everywhere(U8, Avg, &[200, 100], 22);
    expect_everywhere(Bool, BitAnd, &[2, 4], 1);
    expect_everywhere(Bool, BitXor, &[2, 4], 0);
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn a_thread_that_flushes_denormals_gets_the_same_bits_and_keeps_its_setting() {
    use super::float_mode::register::{IEEE, SETTINGS, read, write};

    let flush = if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };
    write(IEEE | flush);
    expect_everywhere(DType::F32, ReduceOp::Sum, &[1, 2], 3);
    expect_everywhere(DType::BF16, ReduceOp::Max, &[2, 1], 2);
    let after = read();
    write(IEEE);
    assert_eq!(after & SETTINGS, IEEE | flush);
}

#[test]
fn a_kernel_exists_exactly_for_supported_pairs() {
    // Bool, 8 integer types, 4 float types and 3 complex types.
    assert_eq!(supported().count(), 7 + 8 * 8 + 4 * 6 + 3 * 3);
    for (code, &op) in (0..).zip(ReduceOp::ALL) {
        assert_eq!((op as u8, ReduceOp::from_code(code)), (code, Some(op)));
        for &dtype in DType::ALL {
            let size = Kernel::new(dtype, op, 2).map(|kernel| kernel.element_size());
            assert_eq!(size, op.supports(dtype).then_some(dtype.size()));
        }
    }
    assert_eq!(ReduceOp::from_code(9), None);
    assert!(Kernel::new(DType::I32, ReduceOp::Avg, 0).is_none());
}

#[test]
fn long_buffers_are_right_in_place_and_apart_at_any_alignment() {
    let mut rng = Rng::with_seed(1);
    for (dtype, offset, out) in [(DType::F32, 0, 3), (DType::BF16, 0, 1), (DType::I64, 8, 3)] {
        for bytes in [16 << 10, (48 << 10) - 8, 40_008] {
            let (scalar, op) = (Scalar::of(dtype), ReduceOp::Sum);
            let mut lanes =
                || (0..bytes / scalar.size()).map(|_| draw(&mut rng, scalar, op, 50)).collect();
            let case = Case {
                offsets: vec![offset; 5],
                out,
                copy: Some(4),
                ..Case::plain(dtype, op, 1, 3)
            };
            case.compare_with_reference(&[lanes(), lanes(), lanes()]);
        }
    }
}
