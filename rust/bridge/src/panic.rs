//! Keeps panics from crossing into C++, where cxx would abort the process.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ucc_rs::engine::panic_error;

pub fn catch_panic<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|panic| panic_error(panic).to_string())
}

/// For a caller that has no way to raise an error.
pub fn log_panic<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_panic(body).inspect_err(|message| log::error!("{message}")).ok()
}
