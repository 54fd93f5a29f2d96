//! The one shared library of ucc_rs: the Python module `ucc_rs._native`, and the functions that
//! the C++ shim calls. Types cross here; nothing is decided here.

mod blocking_caller;
mod convert;
mod enums;
mod ffi;
mod function_table;
mod logger;
mod operands;
mod order;
mod panic;
mod plan;
mod python;
mod python_jobs;
mod shared_memory;
mod store;
mod stream;
mod team;
mod topology;
