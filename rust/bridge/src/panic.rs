//! Keeps panics from crossing into C++, where cxx would abort the process.

use std::panic::{AssertUnwindSafe, catch_unwind};

pub fn catch_panic<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        format!("internal error in ucc_rs: {}. Please report it.", text.unwrap_or("a panic"))
    })
}

/// For a caller that has no way to raise an error.
pub fn log_panic<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_panic(body).inspect_err(|message| log::error!("{message}")).ok()
}
