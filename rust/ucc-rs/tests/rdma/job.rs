//! Starts the ranks of a test. Ranks of different users share no memory, so a user is a host.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};
use ucc_rs::engine::{Engine, Team, TeamSpec};
use ucc_rs::{Error, FileStore};

use crate::network;

const FOLDER: &str = "RDMA_TEST_FOLDER";

/// Only a hang takes this long.
pub const LIMIT: Duration = Duration::from_secs(60);

pub struct Job {
    ranks_per_host: usize,
    engine: Engine,
    has_device_per_host: bool,
    locked_bytes: Option<usize>,
}

impl Job {
    /// Two hosts, each with the device at its end of the cable.
    pub fn new(ranks_per_host: usize, engine: Engine) -> Self {
        Self { ranks_per_host, engine, has_device_per_host: true, locked_bytes: None }
    }

    /// Every rank sees both devices, and TCP.
    pub fn with_all_devices(self) -> Self {
        Self { has_device_per_host: false, ..self }
    }

    /// `ulimit -l` on the second host.
    pub fn with_locked_bytes(self, bytes: usize) -> Self {
        Self { locked_bytes: Some(bytes), ..self }
    }

    /// Runs this test again in a process for each rank, which calls `body`.
    pub fn run(self, body: impl FnOnce(&Rank)) {
        let size = 2 * self.ranks_per_host;
        if let Some(folder) = env::var_os(FOLDER) {
            let (rank, folder) = (env::var("RANK").unwrap().parse().unwrap(), folder.into());
            let rank = Rank { rank, size, engine: self.engine, folder };
            body(&rank);
            return rank.tell(&format!("{} passed", rank.rank));
        }
        network::turn_off_caching();
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let start = |rank| Process(self.command(rank).env(FOLDER, folder).spawn().unwrap());
        let mut processes = Vec::from_iter((0..size).map(start));
        let has = |rank, note| folder.join(format!("{rank} {note}")).exists();
        let has_ended = |(rank, process): (usize, &mut Process)| {
            let Some(status) = process.0.try_wait().unwrap() else { return false };
            let was_killed = status.signal() == Some(libc::SIGKILL) && has(rank, "died");
            assert!(status.success() && has(rank, "passed") || was_killed, "rank {rank}: {status}");
            true
        };
        let ended =
            |all: &mut [Process]| all.iter_mut().enumerate().map(has_ended).filter(|&e| e).count();
        wait_until("the ranks' end", 3 * LIMIT, || ended(&mut processes) == size);
    }

    fn command(&self, rank: usize) -> Command {
        let host = rank / self.ranks_per_host;
        let mut command = Command::new("prlimit");
        let limit = self.locked_bytes.filter(|_| host == 1).map(|bytes| bytes.to_string());
        command.arg(format!("--memlock={}", limit.as_deref().unwrap_or("unlimited")));
        // These let the users share a store and resume each other, but not exceed `ulimit -l`.
        command.args([
            "setpriv",
            "--inh-caps=+dac_override,+kill",
            "--ambient-caps=+dac_override,+kill",
        ]);
        command.arg(format!("--reuid={}", 1000 + host)).arg(env::current_exe().unwrap());
        command.args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()]);
        if self.has_device_per_host {
            command.env("UCX_NET_DEVICES", format!("rxe{host}:1"));
        }
        if self.engine != Engine::Auto && self.locked_bytes.is_none() {
            // The default pools take most of a test's time to fill.
            command.envs([("UCX_IB_RX_QUEUE_LEN", "256"), ("UCX_IB_TX_BUFS_GROW", "256")]);
            // On so slow a device UCX would push every fragment, and the peer's never fetch one.
            command.env("UCX_RNDV_THRESH", "16k");
        }
        if self.engine == Engine::Ucc {
            // libucc would find that the two hosts have one kernel, and use shared memory.
            command.env("UCX_TLS", "^sm");
        }
        command.stdout(Stdio::null()).process_group(0);
        command
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", (2 * self.ranks_per_host).to_string());
        command.env("LOCAL_RANK", (rank % self.ranks_per_host).to_string());
        command.env("LOCAL_WORLD_SIZE", self.ranks_per_host.to_string());
        command.env("UCX_LOG_FILE", "stderr");
        command
    }
}

/// A rank and its children end with the test, however that ends.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        self.0.wait().unwrap();
    }
}

pub struct Rank {
    pub rank: usize,
    pub size: usize,
    pub engine: Engine,
    folder: PathBuf,
}

impl Rank {
    pub fn try_form(&self, name: &str) -> Result<Team, Error> {
        let spec = TeamSpec {
            name: name.to_owned(),
            rank: self.rank,
            size: self.size,
            global_ranks: Vec::new(),
            timeout: LIMIT,
            engine: Some(self.engine),
            deterministic: None,
        };
        Team::form(spec, &FileStore::open(self.folder.join(name))?)
    }

    pub fn form(&self, name: &str) -> Team {
        self.try_form(name).unwrap()
    }

    /// Leaves a note for the other ranks, past the product. It holds this process's id.
    pub fn tell(&self, note: &str) {
        let draft = self.folder.join(format!("draft {}", self.rank));
        fs::write(&draft, format!("{} {}", std::process::id(), uptime().as_nanos())).unwrap();
        fs::rename(draft, self.folder.join(note)).unwrap();
    }

    /// Waits for a note. Gives its author, and how long ago it was left.
    pub fn hear(&self, note: &str) -> (Pid, Duration) {
        let path = self.folder.join(note);
        wait_until(note, LIMIT, || path.exists());
        let text = fs::read_to_string(path).unwrap();
        let (pid, time) = text.split_once(' ').unwrap();
        let age = uptime() - Duration::from_nanos(time.parse().unwrap());
        (Pid::from_raw(pid.parse().unwrap()).unwrap(), age)
    }

    /// A barrier that sends no packet.
    pub fn meet(&self, place: &str) {
        self.tell(&format!("{} {place}", self.rank));
        (0..self.size).for_each(|rank| _ = self.hear(&format!("{rank} {place}")));
    }

    pub fn die(&self) {
        self.tell(&format!("{} died", self.rank));
        kill_process(getpid(), Signal::KILL).unwrap();
    }
}

/// A clock that all processes share.
fn uptime() -> Duration {
    let text = fs::read_to_string("/proc/uptime").unwrap();
    Duration::from_secs_f64(text.split(' ').next().unwrap().parse().unwrap())
}

pub fn wait_until(what: &str, limit: Duration, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < limit, "waited in vain for: {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Forks a child that runs `body`, and exits with status 0 if that gives true.
pub fn fork(body: impl FnOnce() -> bool) -> Pid {
    // SAFETY: glibc's allocator works in a forked child, and the engine promises to.
    match unsafe { libc::fork() } {
        // SAFETY: the child ends here, and never returns into the test.
        0 => unsafe { libc::_exit(i32::from(!body())) },
        child => Pid::from_raw(child).unwrap(),
    }
}
