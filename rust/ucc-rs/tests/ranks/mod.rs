//! Starts the ranks of a test.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use ucc_rs::{FileStore, Group};

const FOLDER: &str = "TEST_STORE";

/// Runs this test again in `size` processes, each of which calls `body`.
pub fn on_ranks(size: usize, body: impl FnOnce(Group)) {
    if let Some(folder) = env::var_os(FOLDER) {
        let builder = Group::builder().timeout(Duration::from_secs(60));
        return body(builder.join(&FileStore::open(folder).unwrap()).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    let start = |rank: usize| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap()]).env(FOLDER, folder.path());
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    for rank in Vec::from_iter((0..size).map(start)) {
        let output = rank.wait_with_output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("running 1 test"), "{text}");
    }
}
