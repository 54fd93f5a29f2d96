//! Translates between the bridge's plain types and the engine's.

use std::slice;

use ucc_rs::engine::{Buffer, Buffers, Caller, Collective, DType, MemoryKind, Outcome, Step};
use ucc_rs::{Error, ErrorKind, ReduceOp};

use crate::ffi::{self, Failure, Kind, Span, Status};

/// Defines `$function`, which maps each variant to the engine's of the same name, and its inverse.
macro_rules! same_variants {
    ($function:ident, $inverse:ident, $name:ident: $($variant:ident)+) => {
        fn $function(value: ffi::$name) -> Option<$name> {
            match value {
                $(ffi::$name::$variant => Some($name::$variant),)+
                _ => None,
            }
        }

        pub fn $inverse(value: $name) -> ffi::$name {
            match value {
                $($name::$variant => ffi::$name::$variant,)+
            }
        }
    };
}

same_variants!(engine_dtype, shim_dtype, DType:
    Bool U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64 Complex32 Complex64 Complex128
    F8E4M3Fn F8E4M3Fnuz F8E5M2 F8E5M2Fnuz F8E8M0Fnu Bits8 Bits16 Bits32 Bits64);
same_variants!(engine_op, shim_op, ReduceOp: Sum Product Min Max Avg BitAnd BitOr BitXor PremulSum);

pub fn dtype_name(dtype: ffi::DType) -> &'static str {
    engine_dtype(dtype).map_or("unknown", DType::name)
}

pub fn op_name(op: ffi::ReduceOp) -> &'static str {
    engine_op(op).map_or("unknown", ReduceOp::name)
}

pub fn op_supports(op: ffi::ReduceOp, dtype: ffi::DType) -> bool {
    engine_op(op).zip(engine_dtype(dtype)).is_some_and(|(op, dtype)| op.supports(dtype))
}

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
        ErrorKind::Closed => Failure::Closed,
        _ => Failure::Other,
    }
}

pub fn status(outcome: &Outcome) -> Status {
    match outcome {
        Ok(sender) => Status {
            failure: Failure::None,
            sender: sender.map_or(-1, |rank| rank as i64),
            message: String::new(),
        },
        Err(error) => Status { failure: failure(error), sender: -1, message: error.to_string() },
    }
}

/// # Safety
///
/// `step.spans` must point to as many spans as the step counts, each fit for [`Buffer::new`].
pub unsafe fn step<'a>(step: &ffi::Step, kind: MemoryKind) -> Result<Step<'a>, String> {
    // SAFETY: the caller vouches for the array.
    let spans = unsafe { slice::from_raw_parts(step.spans, step.input_count + step.output_count) };
    let (inputs, outputs) = spans.split_at(step.input_count);
    // SAFETY: the caller vouches for every span.
    let convert = |span: &Span| unsafe { Buffer::new(kind, span.data, span.bytes) };
    let one = |spans: &[Span]| spans.first().map_or(Buffer::EMPTY, convert);
    let each = |spans: &[Span]| spans.iter().map(convert).collect::<Buffers>();

    let unknown = || "the shim does not match this library; run `ucc-rs build`".to_owned();
    let dtype = engine_dtype(step.dtype).ok_or_else(unknown)?;
    let op = engine_op(step.op).ok_or_else(unknown)?;
    let root = step.root;
    let collective = match step.kind {
        Kind::Barrier => Collective::Barrier,
        Kind::Broadcast => Collective::Broadcast { data: one(spans), root },
        Kind::AllReduce => Collective::AllReduce { input: one(inputs), output: one(outputs), op },
        Kind::Reduce => Collective::Reduce { input: one(inputs), output: one(outputs), op, root },
        Kind::AllGather => Collective::AllGather { input: one(inputs), outputs: each(outputs) },
        Kind::ReduceScatter => {
            Collective::ReduceScatter { inputs: each(inputs), output: one(outputs), op }
        }
        Kind::Gather => Collective::Gather { input: one(inputs), outputs: each(outputs), root },
        Kind::Scatter => Collective::Scatter { inputs: each(inputs), output: one(outputs), root },
        Kind::AllToAll => Collective::AllToAll { inputs: each(inputs), outputs: each(outputs) },
        _ => return Err(unknown()),
    };
    let declared = engine_dtype(step.declared).ok_or_else(unknown)?;
    Ok(Step { collective, dtype, declared, remaining: step.remaining })
}
