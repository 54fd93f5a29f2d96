//! How Rust calls C++: through a table that the shim fills from `shim_methods.rs`.
//!
//! An entry takes the object, room for the result, an error string and the method's arguments. It
//! either writes the result and returns true, or puts an exception's text in the string.

#![allow(unused_parens, reason = "they make an absent result the unit type")]

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use crate::enums::{DType, ReduceOp};
use crate::ffi::{
    BlockingCaller, Call, DeviceStream, Failure, FutureCallback, InterruptibleStore, Plan,
    PythonJobs, RetainedPlan, Span, Step, StreamMemory,
};

/// The tables of Python's shim and of the library for C++ programs, which a process may both have.
/// They are built from the same classes, and Python's comes first because it also minds the GIL.
static TABLES: [OnceLock<&Table>; 2] = [const { OnceLock::new() }; 2];

/// # Safety
///
/// `address` must be that of the shim's table, which lives for ever.
pub unsafe fn set_function_table(address: usize, has_interpreter: bool) {
    // SAFETY: the caller vouches for the table.
    let table = unsafe { &*(address as *const Table) };
    TABLES[usize::from(!has_interpreter)].get_or_init(|| table);
}

// `$never` matches nothing. A repetition needs a variable, and `unsafe` is only a keyword.
macro_rules! shim_methods {
    ($(impl $class:ident {$(
        $(unsafe $($never:lifetime)?)?
        fn $method:ident(&self $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;
    )*})*) => {
        #[repr(C)]
        struct Table {$($(
            $method: unsafe extern "C" fn(&$class, *mut ($($result)?), &mut String, $($type),*) -> bool,
        )*)*}

        $(impl $class {$(
            pub $(unsafe $($never)?)?
            fn $method(&self, $($argument: $type),*) -> Result<($($result)?), String> {
                let table = TABLES.iter().find_map(OnceLock::get);
                let entry = table.ok_or("the shim has not been loaded")?.$method;
                let (mut result, mut error) = (MaybeUninit::uninit(), String::new());
                // SAFETY: the entry has this signature, and on success it has written the result.
                unsafe {
                    let succeeded = entry(self, result.as_mut_ptr(), &mut error, $($argument),*);
                    if succeeded { Ok(result.assume_init()) } else { Err(error) }
                }
            }
        )*})*
    };
}

include!("shim_methods.rs");
