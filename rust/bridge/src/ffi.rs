//! What C++ sees. `build.rs` generates `bridge.h` from this file.

pub use bridge::{
    BlockingCaller, Call, CallHandle, Caller, DeviceStream, Failure, Finished, FutureCallback,
    InterruptibleStore, Kind, Message, Operand, Plan, PythonJobs, RetainedPlan, Side, Span, Spec,
    Splits, Step, StreamMemory,
};
use ucc_rs::engine::{
    create_stream, is_capturing, is_cuda_memory, relax_capture_mode, restore_capture_mode,
};

use crate::enums::{device_supports, dtype_name, op_name, op_supports};
use crate::function_table::set_function_table;
use crate::operands::{count_splits, find_overlaps};
use crate::order::{FutureRoot, Reservation};
use crate::python_jobs::{deliver_stacks, set_python_jobs};
use crate::shared_memory::{allocate_shared, free_shared};
use crate::team::{Request, Team, check_engine, close_open_teams, form_team};

// The contract of each unsafe function is stated where it is defined.
#[allow(clippy::missing_safety_doc)]
#[cxx::bridge(namespace = "ucc_rs::bridge")]
mod bridge {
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
        NeedsGloo,
        Other,
    }

    /// Dense bytes, on the call's device if it has one.
    #[derive(Clone, Copy)]
    struct Span {
        data: *mut u8,
        bytes: usize,
    }

    /// The inputs or the outputs of a step.
    struct Side {
        span_count: usize,
        /// Unless this is zero, the one span is split into so many parts.
        parts: usize,
        /// The elements of each part, or null if they are equal.
        counts: *const i64,
    }

    /// The engine's `Operand`, which documents the fields.
    struct Operand {
        address: usize,
        element_size: usize,
        sizes: *const i64,
        strides: *const i64,
        dims: usize,
        is_output: bool,
        is_staged: bool,
        step: usize,
        parts: usize,
    }

    /// The input or the output of an `all_to_all_single`, and its `len` split sizes.
    struct Splits {
        is_output: bool,
        rows: i64,
        elements: i64,
        sizes: *mut i64,
        len: usize,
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
        inputs: Side,
        outputs: Side,
    }

    /// The code that posts a collective or attaches a callback. Outside any callback, all is zero.
    #[derive(Clone, Copy)]
    struct Caller {
        /// The id of a `Reservation`.
        callback: u64,
        /// It is a callback of a send or a receive.
        follows_message: bool,
        /// It is a Python callback of a future that is not ours, running within `callback`.
        is_foreign: bool,
    }

    /// A call to post. Until it is told that it has ended, it keeps alive itself, its plan, its
    /// stream and the memory that the plan names.
    struct CallHandle {
        call: *const Call,
        plan: *const Plan,
        /// Null unless the call is on a device.
        stream: *const DeviceStream,
        caller: Caller,
        /// See the engine's `Owner::follows_gloo`.
        follows_gloo: bool,
    }

    /// A collective that has skipped the queue, unless `sequence` is zero.
    struct Finished {
        sequence: u64,
        failure: Failure,
    }

    struct Message {
        data: Span,
        is_send: bool,
        peer: i32,
        tag: u32,
    }

    struct Spec<'a> {
        name: String,
        rank: usize,
        size: usize,
        global_ranks: &'a [usize],
        /// This and the next three are the engine's `TeamOptions`.
        former_ranks: &'a [usize],
        is_standalone: bool,
        replaces_gloo: bool,
        threads: usize,
        timeout_ms: i64,
        /// Empty to take it from the environment.
        engine: String,
        overrides_deterministic: bool,
        deterministic: bool,
    }

    extern "C++" {
        type DType = crate::enums::DType;
        type ReduceOp = crate::enums::ReduceOp;
    }

    // `shim_methods.rs` has their methods.
    #[namespace = "ucc_rs"]
    extern "C++" {
        type BlockingCaller;
        type Call;
        type DeviceStream;
        type FutureCallback;
        type InterruptibleStore;
        type Plan;
        type PythonJobs;
        type RetainedPlan;
        type StreamMemory;
    }

    extern "Rust" {
        unsafe fn set_function_table(address: usize, has_interpreter: bool);
        fn set_python_jobs(jobs: &'static PythonJobs);
        unsafe fn deliver_stacks(reply: usize, stacks: String);
        fn dtype_name(dtype: DType) -> &'static str;
        fn op_name(op: ReduceOp) -> &'static str;
        fn op_supports(op: ReduceOp, dtype: DType) -> bool;
        fn device_supports(op: ReduceOp, dtype: DType) -> bool;
        fn check_engine(name: &str) -> Result<()>;
        fn close_open_teams(has_failed: bool, caller: Caller) -> Result<()>;
        // These take pointers, because making a `rust::Slice` is itself a call into Rust.
        unsafe fn find_overlaps(first: *mut Operand, len: usize, rank: usize) -> Result<i64>;
        unsafe fn count_splits(splits: &Splits, rank: usize, ranks: usize) -> Result<i64>;
        fn is_cuda_memory(address: usize) -> bool;
        fn create_stream(address: usize) -> Result<usize>;
        fn relax_capture_mode() -> u32;
        fn restore_capture_mode(mode: u32) -> u32;
        unsafe fn is_capturing(stream: usize) -> bool;
        fn allocate_shared(bytes: usize, is_transient: bool) -> *mut u8;
        unsafe fn free_shared(data: *mut u8);
    }

    extern "Rust" {
        type Team;

        fn form_team(
            spec: &Spec,
            store: &InterruptibleStore,
            failure: &mut Failure,
        ) -> Result<Box<Team>>;
        unsafe fn post(
            &self,
            call: CallHandle,
            name: &'static str,
            timeout_ms: i64,
            blocking: bool,
        ) -> Box<Request>;
        unsafe fn try_run(
            &self,
            step: &Step,
            name: &'static str,
            timeout_ms: i64,
            caller: &BlockingCaller,
            finished: &mut Finished,
        ) -> Result<()>;
        unsafe fn try_message(&self, message: Message, waits: bool) -> Result<bool>;
        unsafe fn prepare_device(&self, stream: *const DeviceStream) -> Result<bool>;
        unsafe fn post_message(&self, call: CallHandle, message: Message) -> Box<Request>;
        fn refuse(&self, name: &'static str, caller: Caller);
        fn future_root(&self, request: &Request) -> Result<Box<FutureRoot>>;
        fn finished_root(&self, sequence: u64) -> Box<FutureRoot>;
        fn crowded_cpus(&self, threads: usize) -> usize;
        fn set_timeout(&self, timeout_ms: i64) -> Result<()>;
        fn set_name(&self, name: &str) -> Result<()>;
        fn describe(&self) -> Result<String>;
        fn failure(&self) -> Result<Failure>;
        fn abort(&self) -> Result<()>;
        fn drain(&self, limit_ms: i64, caller: Caller) -> Result<bool>;
        fn close_after_grace(&self, caller: Caller) -> Result<()>;
        fn async_error(&self) -> String;
        fn close(&self) -> Result<bool>;
    }

    extern "Rust" {
        type Request;

        fn test(&self) -> Result<bool>;
        fn start_timeout(&self);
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
        unsafe fn ready(&self, callback: &'static FutureCallback) -> Result<()>;
        fn start(&self) -> Result<()>;
        fn set_runs_unseen(&self, runs_unseen: bool) -> bool;
        fn begin_wait(&self, awaited: &FutureRoot, has_limit: bool) -> Result<()>;
        fn end_wait(&self);
    }
}
