//! Translates between the bridge's plain types and the engine's.

use ucc_rs::engine::{Buffer, Buffers, Caller, Collective, DType, MemoryKind, Step, split_buffer};
use ucc_rs::{Error, ErrorKind};

use crate::ffi::{self, Failure, Kind, Side, Span};

pub fn caller(caller: ffi::Caller) -> Caller {
    match caller {
        ffi::Caller { callback, is_foreign: true, .. } => {
            Caller::Foreign((callback != 0).then_some(callback))
        }
        ffi::Caller { callback: 0, follows_message: false, .. } => Caller::Program,
        ffi::Caller { callback: 0, follows_message: true, .. } => Caller::MessageCallback,
        ffi::Caller { callback, .. } => Caller::Callback(callback),
    }
}

pub fn failure(error: &Error) -> Failure {
    match error.kind() {
        ErrorKind::Invalid => Failure::Invalid,
        ErrorKind::Timeout => Failure::Timeout,
        ErrorKind::PeerLost => Failure::PeerLost,
        ErrorKind::NeedsGloo => Failure::NeedsGloo,
        _ => Failure::Other,
    }
}

/// # Safety
///
/// `data` must be null, which gives an empty slice, or point to `len` values.
pub unsafe fn slice<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the array.
    if data.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}

/// # Safety
///
/// The span must be fit for [`Buffer::new`], and its call's plan must keep its memory alive.
pub unsafe fn buffer<'a>(span: &Span, kind: MemoryKind) -> Buffer<'a> {
    // SAFETY: the caller's promise, and a plan can be retained.
    unsafe { Buffer::new(kind, span.data, span.bytes).retained() }
}

/// # Safety
///
/// The step's arrays must be as long as it says, and each span fit for [`buffer`].
pub unsafe fn step<'a>(step: &ffi::Step, kind: MemoryKind) -> Result<Step<'a>, String> {
    // SAFETY: the caller vouches for the array.
    let spans = unsafe { slice(step.spans, step.inputs.span_count + step.outputs.span_count) };
    let (inputs, outputs) = spans.split_at(step.inputs.span_count);
    // SAFETY: the caller vouches for every span.
    let convert = |span: &Span| unsafe { buffer(span, kind) };
    let one = |spans: &[Span]| spans.first().map_or(Buffer::EMPTY, convert);

    let (dtype, op, root) = (DType::from(step.dtype), step.op.into(), step.root);
    let each = |spans: &[Span], side: &Side| -> Buffers<'a> {
        let ([whole], 1..) = (spans, side.parts) else {
            return spans.iter().map(convert).collect();
        };
        // SAFETY: the caller vouches for the array.
        let counts = unsafe { slice(side.counts, side.parts) };
        split_buffer(convert(whole), dtype.size(), counts, side.parts)
    };
    let (each_input, each_output) =
        (|| each(inputs, &step.inputs), || each(outputs, &step.outputs));
    let collective = match step.kind {
        Kind::Barrier => Collective::Barrier,
        Kind::Broadcast => Collective::Broadcast { data: one(spans), root },
        Kind::AllReduce => Collective::AllReduce { input: one(inputs), output: one(outputs), op },
        Kind::Reduce => Collective::Reduce { input: one(inputs), output: one(outputs), op, root },
        Kind::AllGather => Collective::AllGather { input: one(inputs), outputs: each_output() },
        Kind::ReduceScatter => {
            Collective::ReduceScatter { inputs: each_input(), output: one(outputs), op }
        }
        Kind::Gather => Collective::Gather { input: one(inputs), outputs: each_output(), root },
        Kind::Scatter => Collective::Scatter { inputs: each_input(), output: one(outputs), root },
        Kind::AllToAll => Collective::AllToAll { inputs: each_input(), outputs: each_output() },
        _ => return Err("the shim does not match this library; run `ucc-rs build`".to_owned()),
    };
    Ok(Step { collective, dtype, declared: step.declared.into(), remaining: step.remaining })
}
