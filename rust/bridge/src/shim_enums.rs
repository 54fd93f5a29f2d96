// The engine's enums that C++ knows. `enums.rs` expands them into Rust, and `build.rs` into C++.

// The types from `Bits8` on stand for any other dtype of that width.
shim_enum!(DType: Bool U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64 Complex32 Complex64 Complex128
    F8E4M3Fn F8E4M3Fnuz F8E5M2 F8E5M2Fnuz F8E8M0Fnu Bits8 Bits16 Bits32 Bits64);
shim_enum!(ReduceOp: Sum Product Min Max Avg BitAnd BitOr BitXor PremulSum);
