//! Writes the C++ half of the bridge, `bridge.h` and `bridge.cc`, for the wheel to ship.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/ffi.rs");
    // The shim finds this library by soname, wherever the environment has moved to.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,_native.abi3.so");

    let source = fs::read_to_string("src/ffi.rs")?.parse()?;
    let generated = cxx_gen::generate_header_and_cc(source, &cxx_gen::Opt::default())?;
    let declarations = String::from_utf8(generated.header)?;
    let definitions = String::from_utf8(generated.implementation)?;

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
