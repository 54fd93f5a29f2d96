//! Has the C compiler compare every binding with the real headers.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::{cuda, prefixes_for_test, ucc, ucp};

/// Spells a Rust type in C.
fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(pointee) = rust.strip_prefix("*mut") {
        format!("{} *", c_type(pointee))
    } else if let Some(pointee) = rust.strip_prefix("*const") {
        format!("{} const *", c_type(pointee))
    } else if let Some(array) = rust.strip_prefix('[') {
        let (element, length) = array.split_once(';').unwrap();
        format!("{}[{length}", c_type(element))
    } else if let Some((_, signature)) = rust.split_once('(') {
        let (arguments, rest) = signature.split_once(')').unwrap();
        let arguments: Vec<_> = arguments.split(',').map(c_type).collect();
        let result = rest.trim_matches(|c: char| c != '_' && !c.is_alphanumeric());
        let result = match rest.split_once('*') {
            Some((_, pointer)) => c_type(&format!("*{}", pointer.trim_end_matches(['>', ' ']))),
            None if result.is_empty() => "void".to_owned(),
            None => c_type(result),
        };
        format!("{result} (*)({})", arguments.join(", "))
    } else {
        match rust {
            "c_void" | "c_char" | "c_int" => rust[2..].to_owned(),
            "c_uint" | "c_ulong" => format!("unsigned {}", &rust[3..]),
            "c_ulonglong" => "unsigned long long".to_owned(),
            "u16" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
            "sockaddr" | "sockaddr_storage" => format!("struct {rust}"),
            "i8" => "int8_t".to_owned(),
            "usize" => "size_t".to_owned(),
            "f64" => "double".to_owned(),
            _ => rust.to_owned(),
        }
    }
}

fn same_type(c: &str, rust: &str) -> String {
    format!("__builtin_types_compatible_p({c}, {})", c_type(rust))
}

pub(crate) fn layout<T>(name: &str) -> String {
    format!("sizeof({name}) == {} && _Alignof({name}) == {}", size_of::<T>(), align_of::<T>())
}

pub(crate) fn alias<T>(name: &str, rust: &str) -> String {
    // A handle points to a struct that only the library knows.
    let is_handle = name.ends_with("_h") || ["CUcontext", "CUstream"].contains(&name);
    if is_handle { layout::<T>(name) } else { same_type(name, rust) }
}

pub(crate) fn field<T>(owner: &str, name: &str, rust: &str, offset: usize) -> String {
    let name = name.trim_start_matches("r#");
    let c = format!("__typeof__((({owner} *)0)->{name})");
    let has_no_c_name = rust.ends_with("_union") || rust.starts_with("Unused");
    let kind = if has_no_c_name { layout::<T>(&c) } else { same_type(&c, rust) };
    format!("offsetof({owner}, {name}) == {offset} && {kind}")
}

pub(crate) fn function(name: &str, rust: &str) -> String {
    same_type(&format!("__typeof__(&{name})"), rust)
}

/// Compiles each assertion as a `_Static_assert`. The error holds the compiler's messages.
fn compile(prefixes: &[PathBuf], headers: &[&str], assertions: &[String]) -> Result<(), String> {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .args(prefixes.iter().map(|prefix| format!("-I{}/include", prefix.display())))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source =
        String::from_iter(headers.iter().map(|header| format!("#include <{header}>\n")));
    source.extend(
        assertions.iter().map(|assertion| format!("_Static_assert({assertion}, {assertion:?});\n")),
    );
    let mut input = compiler.stdin.take().unwrap();
    let writer = std::thread::spawn(move || input.write_all(source.as_bytes()));
    let output = compiler.wait_with_output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    writer.join().unwrap().map_err(|error| error.to_string())
}

#[test]
fn every_binding_matches_the_headers() {
    let Some(prefixes) = prefixes_for_test("the bindings against the C headers") else { return };
    let assertions = [
        [
            ucp::alias_assertions(),
            ucp::constant_assertions(),
            ucp::struct_assertions(),
            ucp::function_assertions(),
        ],
        [
            ucc::alias_assertions(),
            ucc::constant_assertions(),
            ucc::struct_assertions(),
            ucc::function_assertions(),
        ],
    ];
    let headers = ["ucp/api/ucp.h", "ucc/api/ucc.h"];
    compile(&prefixes, &headers, &assertions.concat().concat())
        .unwrap_or_else(|errors| panic!("{errors}"));

    for wrong in [
        alias::<i32>("ucs_status_t", "c_int"),
        layout::<[u64; 3]>("ucp_tag_recv_info_t"),
        field::<usize>("ucp_tag_recv_info_t", "length", "usize", 0),
        function("ucp_worker_progress", "fn(ucp_worker_h) -> c_int"),
    ] {
        assert!(compile(&prefixes, &headers, &[wrong]).unwrap_err().contains("static"));
    }
}

#[test]
fn every_cuda_binding_matches_the_header() {
    let Some(prefix) = std::env::var_os("CUDA_HEADER_PREFIX") else {
        let notice = "the bindings against cuda.h: CUDA_HEADER_PREFIX does not name its prefix";
        assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI must test {notice}");
        return writeln!(std::io::stderr(), "left out {notice}").unwrap();
    };
    let headers = ["stddef.h", "cuda.h"];
    let check = |assertions: &[String]| compile(&[PathBuf::from(&prefix)], &headers, assertions);
    let assertions = [
        cuda::alias_assertions(),
        cuda::constant_assertions(),
        cuda::struct_assertions(),
        cuda::function_assertions(),
    ];
    check(&assertions.concat()).unwrap_or_else(|errors| panic!("{errors}"));

    let by_pointer = "fn(*mut CUdeviceptr, *mut CUipcMemHandle, c_uint) -> CUresult";
    assert!(
        check(&[function("cuIpcOpenMemHandle_v2", by_pointer)]).unwrap_err().contains("static")
    );
}

#[test]
fn status_pointers_decode() {
    let status = |address: isize| ucp::ucs_ptr_status(address as ucp::ucs_status_ptr_t);
    assert_eq!([0, -16, -100, -101, 4096].map(status), [0, -16, -100, 1, 1]);
}
