//! How Rust calls C++: through a table that the shim fills from `shim_methods.rs`.
//!
//! An entry takes the object, room for the result, an error string and the method's arguments. It
//! either writes the result and returns true, or puts an exception's text in the string.

#![allow(unused_parens, reason = "they make an absent result the unit type")]

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use crate::enums::{DType, ReduceOp};
use crate::ffi::{
    Call, DeviceStream, Failure, FutureCallback, InterruptibleStore, Plan, RetainedPlan, Span,
    Step, StreamMemory,
};

static TABLE: OnceLock<&Table> = OnceLock::new();

/// # Safety
///
/// `address` must be that of the shim's table, which lives for ever.
pub unsafe fn set_function_table(address: usize) {
    // SAFETY: the caller vouches for the table.
    TABLE.get_or_init(|| unsafe { &*(address as *const Table) });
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
                let entry = TABLE.get().ok_or("the shim has not been loaded")?.$method;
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
