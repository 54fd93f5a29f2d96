//! The one shared library of ucc_rs: the Python module `ucc_rs._native`, and the functions that
//! the C++ shim calls. Types cross here; nothing is decided here.

mod callbacks;
mod convert;
mod ffi;
mod logger;
mod order;
mod python;
mod shared;
mod stream;
mod team;
mod topology;
