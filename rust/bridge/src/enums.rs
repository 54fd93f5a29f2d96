//! Dtypes and ops as C++ has them. A variant that only one side has fails to compile.

use ucc_rs::engine;

macro_rules! shim_enum {
    ($name:ident: $($variant:ident)+) => {
        #[derive(Clone, Copy)]
        #[repr(u8)]
        pub enum $name { $($variant),+ }

        // SAFETY: `build.rs` declares the same variants in the same order, in one byte.
        unsafe impl cxx::ExternType for $name {
            type Id = cxx::type_id!(ucc_rs::bridge::$name);
            type Kind = cxx::kind::Trivial;
        }

        impl From<$name> for engine::$name {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),+ }
            }
        }

        impl From<engine::$name> for $name {
            fn from(value: engine::$name) -> Self {
                match value { $(engine::$name::$variant => Self::$variant),+ }
            }
        }
    };
}

include!("shim_enums.rs");

pub fn dtype_name(dtype: DType) -> &'static str {
    engine::DType::from(dtype).name()
}

pub fn op_name(op: ReduceOp) -> &'static str {
    engine::ReduceOp::from(op).name()
}

pub fn op_supports(op: ReduceOp, dtype: DType) -> bool {
    engine::ReduceOp::from(op).supports(dtype.into())
}

pub fn device_supports(op: ReduceOp, dtype: DType) -> bool {
    engine::ReduceOp::from(op).is_on_devices(dtype.into())
}
