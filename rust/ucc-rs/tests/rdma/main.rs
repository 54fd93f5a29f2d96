//! The engine on a real verbs stack. `make test-rdma` runs these in the machine of `tests/rdma`.

mod calls;
mod collectives;
mod faults;
mod job;
mod network;
mod ownership;
mod setups;

/// Declares tests that only the RDMA machine can run. Each starts one [`job::Job`].
macro_rules! tests {
    ($($name:ident: $job:expr, $body:expr;)*) => {$(
        #[test]
        #[ignore = "needs the machine of `make test-rdma`"]
        fn $name() {
            $job.run($body);
        }
    )*};
}
use tests;
