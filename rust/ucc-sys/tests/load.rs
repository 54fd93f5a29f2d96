//! Loading, each case in a process of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use ucc_sys::{load, prefixes_for_test};

/// Whether this is the process for the current test's body. If not, runs that process.
fn is_child() -> bool {
    const CHILD: &str = "UCC_RS_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        return true;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args([std::thread::current().name().unwrap(), "--exact"]).env(CHILD, "1");
    let output = child.output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    assert!(!printed.contains("WARN"), "{printed}");
    false
}

/// A folder in which the library `name` is compiled from `source`.
fn fake_library(name: &str, source: &str) -> PathBuf {
    let test = std::thread::current().name().unwrap().to_owned();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test).join(name);
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("source.c"), source).unwrap();
    let arguments = ["-shared", "-fPIC", "source.c", "-o", name];
    assert!(Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success());
    folder
}

fn version_only(library: &str, minor: u32) -> String {
    format!(
        "void {library}_get_version(int *a, int *b, int *c) {{ *a = 1; *b = {minor}; *c = 0; }}"
    )
}

/// Every handler, this thread's signal stack and the environment.
fn process_state() -> impl PartialEq + std::fmt::Debug {
    // SAFETY: all zeros is a value of both structs, and these calls only write to them.
    unsafe {
        let handlers = Vec::from_iter((1..32).map(|signal| {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }));
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack);
        (handlers, stack.ss_sp, Vec::from_iter(std::env::vars_os()))
    }
}

#[test]
fn loading_leaves_handlers_and_environment_as_they_were() {
    let Some(prefixes) = prefixes_for_test("loading UCX") else { return };
    if is_child() {
        let before = process_state();
        let libraries = load(&prefixes, &[]);
        assert!(process_state() == before);
        for path in [&libraries.ucp.as_ref().unwrap().path, &libraries.ucc.as_ref().unwrap().path] {
            assert!(prefixes.iter().any(|prefix| path.starts_with(prefix)), "{path:?}");
        }
    }
}

#[test]
fn an_unusable_library_gives_way_to_the_next() {
    let Some(prefixes) = prefixes_for_test("the search for UCX") else { return };
    if is_child() {
        let old = ["ucp", "ucc"].iter().zip(["libucp.so.0", "libucc.so.1"]);
        let old = Vec::from_iter(
            old.map(|(library, name)| fake_library(name, &version_only(library, 2))),
        );
        let fallbacks = Vec::from_iter(prefixes.iter().map(|prefix| prefix.join("lib")));
        assert!(load(&old, &fallbacks).ucp.as_ref().unwrap().version >= (1, 14, 0));
    }
}

#[test]
fn errors_say_what_was_tried_and_why_it_failed() {
    if is_child() {
        let old = fake_library("libucp.so.0", &version_only("ucp", 9));
        let partial = fake_library("libucc.so.1", &version_only("ucc", 8));
        let libraries = load(&[old.clone(), partial.clone()], &[]);
        // Where the system has the real library, that is found instead.
        match &libraries.ucp {
            Ok(ucp) => assert!(!ucp.path.starts_with(&old)),
            Err(error) => {
                let cause = "it is version 1.9.0, and 1.14 or a later 1.x is needed";
                assert!(error.contains(&format!("{} ({cause})", old.display())), "{error}");
            }
        }
        match &libraries.ucc {
            Ok(ucc) => assert!(!ucc.path.starts_with(&partial)),
            Err(error) => {
                assert!(error.contains("it lacks the function ucc_lib_config_read"), "{error}");
                assert!(error.contains(&format!("{} (no such file)", old.display())), "{error}");
            }
        }
    }
}
