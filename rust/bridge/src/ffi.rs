//! What C++ sees. `build.rs` generates `bridge.h` from this file.

pub use bridge::{Caller, DType, Failure, Kind, ReduceOp, Span, Spec, Status, Step};

use crate::convert::{dtype_name, op_name, op_supports};
use crate::order::{FutureRoot, Reservation};
use crate::shared::{allocate_shared, free_shared};
use crate::stream::{is_capturing, is_cuda_memory};
use crate::team::{Request, Team, check_engine, form_team};

// The contract of each unsafe function is stated where it is defined.
#[allow(clippy::missing_safety_doc)]
#[cxx::bridge(namespace = "ucc_rs::bridge")]
mod bridge {
    /// The types from `Bits8` on stand for any other dtype of that width.
    enum DType {
        Bool,
        U8,
        I8,
        U16,
        I16,
        U32,
        I32,
        U64,
        I64,
        F16,
        BF16,
        F32,
        F64,
        Complex32,
        Complex64,
        Complex128,
        F8E4M3Fn,
        F8E4M3Fnuz,
        F8E5M2,
        F8E5M2Fnuz,
        F8E8M0Fnu,
        Bits8,
        Bits16,
        Bits32,
        Bits64,
    }

    enum ReduceOp {
        Sum,
        Product,
        Min,
        Max,
        Avg,
        BitAnd,
        BitOr,
        BitXor,
        PremulSum,
    }

    enum Kind {
        Barrier,
        Broadcast,
        AllReduce,
        Reduce,
        AllGather,
        ReduceScatter,
        Gather,
        Scatter,
        AllToAll,
    }

    /// The kinds of error that the shim tells apart.
    enum Failure {
        None,
        Invalid,
        Timeout,
        PeerLost,
        Closed,
        Other,
    }

    /// Dense bytes, on the call's device if it has one.
    #[derive(Clone, Copy)]
    struct Span {
        data: *mut u8,
        bytes: usize,
    }

    /// One collective of a call.
    struct Step {
        kind: Kind,
        dtype: DType,
        /// The dtype that the user passed, before any widening.
        declared: DType,
        op: ReduceOp,
        remaining: u32,
        root: usize,
        /// The inputs and then the outputs: of each none, one, or one for each rank.
        spans: *const Span,
        input_count: usize,
        output_count: usize,
    }

    /// How a call ended.
    struct Status {
        failure: Failure,
        /// Negative unless the call is a receive that succeeded.
        sender: i64,
        message: String,
    }

    /// The code that posts a collective or attaches a callback. The program has no field set.
    #[derive(Clone, Copy)]
    struct Caller {
        /// The id of a `Reservation`.
        callback: u64,
        /// It is a callback of a send or a receive.
        follows_message: bool,
        /// It is a Python callback of a future that is not ours, running within `callback`.
        is_foreign: bool,
    }

    struct Spec {
        name: String,
        rank: usize,
        size: usize,
        global_ranks: Vec<usize>,
        timeout_ms: i64,
        /// Empty to take it from the environment.
        engine: String,
        overrides_deterministic: bool,
        deterministic: bool,
    }

    extern "Rust" {
        fn dtype_name(dtype: DType) -> &'static str;
        fn op_name(op: ReduceOp) -> &'static str;
        fn op_supports(op: ReduceOp, dtype: DType) -> bool;
        fn check_engine(name: &str) -> Result<()>;
        fn is_cuda_memory(address: usize) -> bool;
        unsafe fn is_capturing(stream: usize) -> bool;
        fn allocate_shared(bytes: usize, is_transient: bool) -> *mut u8;
        unsafe fn free_shared(data: *mut u8);
    }

    extern "Rust" {
        type Team;

        unsafe fn form_team(
            spec: &Spec,
            table: usize,
            rendezvous: usize,
            failure: &mut Failure,
        ) -> Result<Box<Team>>;
        unsafe fn post(
            &self,
            name: &'static str,
            call: usize,
            timeout_ms: i64,
            blocking: bool,
            caller: Caller,
        ) -> Box<Request>;
        unsafe fn send(&self, data: Span, peer: usize, tag: u32, call: usize) -> Box<Request>;
        unsafe fn recv(&self, data: Span, peer: i64, tag: u32, call: usize) -> Box<Request>;
        fn refuse(&self, name: &'static str, caller: Caller);
        fn future_root(&self, request: &Request) -> Result<Box<FutureRoot>>;
        fn set_timeout(&self, timeout_ms: i64) -> Result<()>;
        fn set_name(&self, name: &str) -> Result<()>;
        fn describe(&self) -> Result<String>;
        fn failure(&self) -> Result<Failure>;
        fn abort(&self) -> Result<()>;
        fn drain(&self, limit_ms: i64, caller: Caller) -> Result<bool>;
        fn await_device(&self) -> Result<()>;
        fn void_cause(&self) -> String;
        fn close(&self) -> Result<()>;
    }

    extern "Rust" {
        type Request;

        fn test(&self) -> Result<bool>;
        fn wait(&self, limit_ns: u64) -> Result<bool>;
        fn error(&self) -> String;
    }

    extern "Rust" {
        type FutureRoot;

        fn reserve(&self, is_seen: bool, caller: Caller) -> Result<Box<Reservation>>;
    }

    extern "Rust" {
        type Reservation;

        fn id(&self) -> u64;
        unsafe fn ready(&self, callback: usize) -> Result<()>;
        fn start(&self) -> Result<()>;
        fn set_runs_unseen(&self, runs_unseen: bool) -> bool;
        fn begin_wait(&self, awaited: &FutureRoot, has_limit: bool) -> Result<()>;
        fn end_wait(&self);
    }
}
