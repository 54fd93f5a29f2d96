//! Sends the engine's log to standard error.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let pid = std::process::id();
        let line = format!("[ucc_rs {} pid {pid}] {}\n", record.level(), record.args());
        // One write for each line, so that ranks on one terminal do not mix their words. There is
        // nowhere to report a failure.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}

/// Writes a line that shows at the default level, although it may be no warning.
pub fn announce(setting: LevelFilter, level: Level, message: &str) {
    if setting >= LevelFilter::Warn {
        Stderr.log(&Record::builder().level(level).args(format_args!("{message}")).build());
    }
}

pub fn enable(level: LevelFilter) {
    // Fails only when an earlier group has installed it.
    let _ = log::set_logger(&Stderr);
    log::set_max_level(level);
}
