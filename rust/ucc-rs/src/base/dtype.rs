//! Element types, with their sizes and PyTorch names.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($variant:ident, $size:literal, $name:literal;)*) => {
        /// The type of a buffer's elements.
        ///
        /// `BitsN` stands for any other type of that width, which can be moved but not reduced.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(u8)]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DType {
            /// Every type, indexed by its code.
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }

            /// The name that messages use, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

// A row's position is its code, which peers and the C++ side rely on: add rows only at the end.
dtypes! {
    Bool, 1, "bool";
    U8, 1, "uint8";
    I8, 1, "int8";
    U16, 2, "uint16";
    I16, 2, "int16";
    U32, 4, "uint32";
    I32, 4, "int32";
    U64, 8, "uint64";
    I64, 8, "int64";
    F16, 2, "float16";
    BF16, 2, "bfloat16";
    F32, 4, "float32";
    F64, 8, "float64";
    Complex32, 4, "complex32";
    Complex64, 8, "complex64";
    Complex128, 16, "complex128";
    F8E4M3Fn, 1, "float8_e4m3fn";
    F8E4M3Fnuz, 1, "float8_e4m3fnuz";
    F8E5M2, 1, "float8_e5m2";
    F8E5M2Fnuz, 1, "float8_e5m2fnuz";
    F8E8M0Fnu, 1, "float8_e8m0fnu";
    Bits8, 1, "bits8";
    Bits16, 2, "bits16";
    Bits32, 4, "bits32";
    Bits64, 8, "bits64";
}

impl DType {
    /// The inverse of `dtype as u8`.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::DType;

    #[test]
    fn codes_are_stable() {
        for &dtype in DType::ALL {
            assert_eq!(DType::from_code(dtype as u8), Some(dtype));
        }
        assert_eq!(DType::from_code(0), Some(DType::Bool));
        assert_eq!(DType::from_code(11), Some(DType::F32));
        assert_eq!(DType::from_code(24), Some(DType::Bits64));
        assert_eq!(DType::from_code(25), None);
    }

    #[test]
    fn each_size_matches_the_width_in_the_name() {
        for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::Bool) {
            let name = dtype.to_string();
            let mut numbers = name.split(|c: char| !c.is_ascii_digit());
            let bits = numbers.find_map(|digits| digits.parse().ok());
            assert_eq!(bits, Some(dtype.size() * 8), "{name}");
        }
    }
}
