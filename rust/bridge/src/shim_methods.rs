// The C++ methods that Rust calls, each documented at its C++ declaration.
//
// This list is the only source of the function table. `function_table.rs` expands it into Rust
// methods, and `build.rs` into signatures that the C++ compiler checks against the real methods.
// A type must have one layout in both languages, and an argument must be a scalar, a pointer, a
// reference or a plain type of `ffi.rs`. `end`, `submit`, `free` and both `release`s never throw,
// and the object must not be used after them.

shim_methods! {
    impl InterruptibleStore {
        fn write(&self, key: &String, value: &Vec<u8>, appends: bool);
        fn get(&self, key: &String, value: &mut Vec<u8>) -> bool;
        fn is_interrupted(&self) -> bool;
    }
    impl BlockingCaller {
        fn has_stopped_waiting(&self) -> bool;
        fn intra_op_threads(&self) -> usize;
        unsafe fn parallel_for(&self, parts: usize, work: usize, context: usize);
    }
    impl Plan {
        fn next_step(&self) -> Step;
        fn start(&self);
        fn finish(&self);
        fn has_long_work(&self) -> bool;
    }
    impl RetainedPlan {
        unsafe fn release_plan(&self);
    }
    impl Call {
        fn retain_plan(&self) -> *mut RetainedPlan;
        unsafe fn end(&self, failure: Failure, message: &String, sender: i32);
    }
    impl FutureCallback {
        unsafe fn submit(&self);
    }
    impl PythonJobs {
        fn submit_stack_reading(&self, reply: usize);
        fn submit_dump(&self);
    }
    impl DeviceStream {
        fn retain(&self);
        unsafe fn release(&self);
        fn device_name(&self) -> String;
        fn native_handle(&self) -> usize;
        fn allocate(&self, bytes: usize, is_pinned: bool) -> *mut StreamMemory;
        fn empty_cache(&self);
        // The memory of the spans must stay valid until the device has done the work.
        unsafe fn copy(&self, to: Span, to_device: bool, from: Span, from_device: bool);
        unsafe fn reduce(&self, spans: *const Span, len: usize, dtype: DType, op: ReduceOp);
        fn record_event(&self) -> u64;
        fn is_complete(&self, event: u64) -> bool;
    }
    impl StreamMemory {
        fn data(&self) -> *mut u8;
        unsafe fn free(&self);
    }
}
