//! Macros that declare bindings. Under test, each also lists what it declared as C conditions,
//! so that every binding is compared with the real headers.

macro_rules! aliases {
    ($($name:ident = $ty:ty;)*) => {
        $(pub type $name = $ty;)*

        #[cfg(test)]
        pub(crate) fn alias_assertions() -> Vec<String> {
            vec![$(crate::headers::alias::<$ty>(stringify!($name), stringify!($ty))),*]
        }
    };
}

macro_rules! constants {
    ($($ty:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $ty = $value;)*)*

        #[cfg(test)]
        pub(crate) fn constant_assertions() -> Vec<String> {
            vec![$($(format!("{} == {}", stringify!($name), $name),)*)*]
        }
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $ty:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $ty,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: the fields are numbers, raw pointers, optional function pointers
                    // and aggregates of those, for which all zeros is a value.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) fn struct_assertions() -> Vec<String> {
            vec![$(
                crate::headers::layout::<$name>(stringify!($name)),
                $(crate::headers::field::<$ty>(
                    stringify!($name),
                    stringify!($field),
                    stringify!($ty),
                    std::mem::offset_of!($name, $field),
                ),)*
            )*]
        }
    };
}

macro_rules! functions {
    (
        $(#[$doc:meta])*
        $table:ident $(, version from $get_version:ident, at least $oldest:expr)?;
        $(fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $(-> $result:ty)?;)*
    ) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $table {
            $(
                /// The file that was loaded.
                pub path: std::path::PathBuf,
                #[doc = concat!("Major, minor and release numbers, from `", stringify!($get_version), "`.")]
                pub version: (u32, u32, u32),
            )?
            $(pub $name: unsafe extern "C" fn($($argument: $ty),*) $(-> $result)?,)*
        }

        impl $table {
            /// The result is valid for as long as `object` stays loaded.
            pub(crate) fn bind(object: &crate::shared_object::SharedObject) -> Result<Self, String> {
                $(let $get_version = object.identify(stringify!($get_version), $oldest)?;)?
                Ok(Self {
                    $(path: $get_version.0, version: $get_version.1,)?
                    // SAFETY: the field's type is the function's signature in the headers.
                    $($name: unsafe { object.function(stringify!($name)) }?,)*
                })
            }
        }

        #[cfg(test)]
        pub(crate) fn function_assertions() -> Vec<String> {
            vec![$(crate::headers::function(
                stringify!($name),
                stringify!(fn($($ty),*) $(-> $result)?),
            )),*]
        }
    };
}
