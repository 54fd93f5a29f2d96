//! Writes the C++ half of the bridge, `bridge.h` and `bridge.cc`, for the wheel to ship.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

macro_rules! shim_methods {
    ($(impl $class:ident {$(
        $(unsafe)? fn $method:ident(&self $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;
    )*})*) => {
        /// The class, name, result type and argument types of each method.
        const METHODS: &[(&str, &str, &str, &[&str])] = &[$($(
            (stringify!($class), stringify!($method), stringify!($($result)?), &[$(stringify!($type)),*]),
        )*)*];
    };
}

macro_rules! shim_enum {
    ($name:ident: $($variant:ident)+) => {
        #[expect(non_upper_case_globals, reason = "it has the name of the enum that it declares")]
        const $name: &str =
            concat!("enum class ", stringify!($name), " : uint8_t {", stringify!($($variant),+), "};");
    };
}

include!("src/shim_enums.rs");
include!("src/shim_methods.rs");

/// Only pointers and references need translating: cxx gives C++ Rust's names for the rest.
fn cpp_type(rust: &str) -> String {
    [("&mut ", "&"), ("&", " const&"), ("*mut ", "*"), ("*const ", " const*")]
        .iter()
        .find_map(|(prefix, suffix)| Some(cpp_type(rust.strip_prefix(prefix)?) + suffix))
        .unwrap_or_else(|| if rust.is_empty() { "void" } else { rust }.to_owned())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/ffi.rs");
    // The shim finds this library by soname, wherever the environment has moved to.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,_native.abi3.so");

    let source = fs::read_to_string("src/ffi.rs")?.parse()?;
    let generated = cxx_gen::generate_header_and_cc(source, &cxx_gen::Opt::default())?;
    let mut types =
        format!("#include <cstdint>\nnamespace ucc_rs::bridge {{ {DType} {ReduceOp} }}\n");
    let mut methods = "#define UCC_RS_SHIM_METHODS(ENTRY)".to_owned();
    for (class, name, result, arguments) in METHODS {
        let arguments = String::from_iter(arguments.iter().map(|ty| format!(", {}", cpp_type(ty))));
        types += &format!("namespace ucc_rs {{ class {class}; }}\n");
        methods +=
            &format!(" \\\n  ENTRY({class}::{name}, {}({class}&{arguments}))", cpp_type(result));
    }
    let declarations = format!("{types}{}{methods}\n", String::from_utf8(generated.header)?);
    let definitions = types + &String::from_utf8(generated.implementation)?;

    // A cdylib exports no C++ symbols, so the shim compiles its own copy of cxx's runtime
    // (`rust::String` and the like). That cannot share a translation unit with the generated code.
    let cxx_header = PathBuf::from(env::var("DEP_CXXBRIDGE1_HEADER")?);
    let runtime = fs::read_to_string(cxx_header.with_file_name("../src/cxx.cc"))?
        .replace("#include \"../include/cxx.h\"", cxx_gen::HEADER)
        .replace("#pragma once", "");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("bridge.h"), format!("{}{declarations}", cxx_gen::HEADER))?;
    fs::write(
        out.join("bridge.cc"),
        format!("#ifdef UCC_RS_CXX_RUNTIME\n{runtime}\n#else\n{definitions}\n#endif\n"),
    )?;
    Ok(())
}
