//! The Python module `ucc_rs._native`.

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use ucc_rs::engine::Settings;

    use crate::topology::value_error;
    #[pymodule_export]
    use crate::topology::{
        Launch, View, bind, check_dimension_name, check_placements, mesh_coordinates,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python fixes the name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    /// The value of `UCC_RS_CACHE_DIR`. Raises `ValueError` if any `UCC_RS_*` value is bad.
    #[pyfunction]
    fn cache_dir() -> PyResult<Option<OsString>> {
        Ok(Settings::from_env().map_err(value_error)?.cache_dir.map(OsString::from))
    }

    /// Logs a line, unless `UCC_RS_LOG` hides warnings. Raises `ValueError` as `cache_dir` does.
    #[pyfunction]
    fn announce(message: &str, is_warning: bool) -> PyResult<()> {
        let level = if is_warning { log::Level::Warn } else { log::Level::Info };
        crate::logger::announce(Settings::from_env().map_err(value_error)?.log, level, message);
        Ok(())
    }

    /// Adds a folder in which to look for UCX if the system has none.
    #[pyfunction]
    fn add_fallback_library_folder(folder: PathBuf) {
        ucc_rs::engine::add_fallback_library_folder(folder);
    }

    /// Loads UCX and libucc as a group would, and returns what was found, as JSON.
    #[pyfunction]
    fn network_report(python: Python<'_>) -> PyResult<String> {
        let report = python.detach(ucc_rs::engine::network_report).map_err(value_error)?;
        serde_json::to_string(&report).map_err(value_error)
    }

    /// This user's jobs on this host, as JSON.
    #[pyfunction]
    fn host_status(python: Python<'_>, with_stacks: bool) -> PyResult<String> {
        let status = python.detach(|| ucc_rs::engine::host_status(with_stacks));
        serde_json::to_string(&status.map_err(value_error)?).map_err(value_error)
    }

    /// The vector instructions that reductions use on this processor.
    #[pyfunction]
    fn vector_instructions() -> &'static str {
        ucc_rs::engine::vector_instructions()
    }
}
