//! The real libucc over loopback. The ranks of a test share a process, and each has a context.

mod faults;
mod results;

use std::future::poll_fn;
use std::pin::Pin;
use std::process::Command;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::call::Step;
use crate::coll::libucc::OutOfBand;
use crate::coll::libucc::communicator::Communicator;
use crate::coll::libucc::library::Library;
use crate::memory::buffer::Buffer;
use crate::testing::Case;

/// Only a hang takes this long.
const LIMIT: Duration = Duration::from_secs(120);

/// Set in the process that runs a test's body.
const CHILD: &str = "UCC_RS_TEST_CHILD";

/// Runs the current test again in a new process, where UCX is confined to loopback.
fn child() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        std::thread::current().name().unwrap(),
        "--exact",
        "--nocapture",
        "--include-ignored",
    ]);
    command.envs([(CHILD, "1"), ("UCX_NET_DEVICES", "lo"), ("UCX_TLS", "tcp,self")]);
    command
}

/// Runs `body` in a process of its own, and returns what that printed.
fn isolated(body: impl FnOnce()) -> Option<String> {
    let name = std::thread::current().name().unwrap().to_owned();
    let prefixes = ucc_sys::prefixes_for_test(&name)?;
    if std::env::var_os(CHILD).is_some() {
        ucc_sys::load(&prefixes, &[]);
        body();
        return None;
    }
    let output = child().output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "{}\n{printed}",
        output.status
    );
    Some(printed)
}

/// As [`isolated`], for a body that gives the libraries nothing to complain of.
fn quietly(body: impl FnOnce()) {
    let printed = isolated(body).unwrap_or_default();
    assert!(!printed.contains("WARN") && !printed.contains("ERROR"), "{printed}");
}

fn open() -> Arc<Library> {
    Library::open(ucc_sys::load(&[], &[]).ucc.as_ref().unwrap()).unwrap()
}

fn libraries(size: usize) -> Vec<Arc<Library>> {
    (0..size).map(|_| open()).collect()
}

fn poll_once<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Polls the futures in a random order. One that has ended is not polled again.
fn join<F: Future + Send>(futures: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let mut running = Vec::from_iter(futures.into_iter().map(Box::pin).enumerate());
    let (mut results, mut rng, start) = (Vec::new(), fastrand::Rng::with_seed(1), Instant::now());
    while !running.is_empty() {
        assert!(start.elapsed() < LIMIT, "{} ranks hang", running.len());
        let at = rng.usize(..running.len());
        if let Poll::Ready(result) = poll_once(running[at].1.as_mut()) {
            results.push((running.swap_remove(at).0, result));
        }
    }
    results.sort_by_key(|(rank, _)| *rank);
    results.into_iter().map(|(_, result)| result).collect()
}

/// One rank's end of an exchange through a list, for each rank, of all that it has contributed.
struct Noticeboard {
    rank: usize,
    posts: Arc<Mutex<Vec<Vec<Vec<u8>>>>>,
}

fn noticeboards(size: usize) -> Vec<Noticeboard> {
    let posts = Arc::new(Mutex::new(vec![Vec::new(); size]));
    (0..size).map(|rank| Noticeboard { rank, posts: posts.clone() }).collect()
}

impl OutOfBand for Noticeboard {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.posts.lock().len()
    }

    async fn all_gather(&self, mine: Buffer<'_>, all: Buffer<'_>) {
        let chunk = self.posts.lock()[self.rank].len();
        self.posts.lock()[self.rank].push(mine.to_vec());
        let parts = poll_fn(|_| {
            let parts = self.posts.lock().iter().map(|posts| posts.get(chunk).cloned()).collect();
            Option::<Vec<_>>::map_or(parts, Poll::Pending, Poll::Ready)
        });
        all.write(&parts.await.concat()[..]);
    }
}

fn form(libraries: &[Arc<Library>]) -> Vec<Communicator> {
    let boards = noticeboards(libraries.len());
    let forming = libraries.iter().zip(&boards).map(|(l, b)| Communicator::create(l.clone(), b));
    join(forming).into_iter().map(Result::unwrap).collect()
}

fn run<'a>(team: &mut [Communicator], steps: impl Iterator<Item = &'a Step<'a>>) {
    let steps = Vec::from_iter(steps.enumerate().map(|(rank, step)| step.lower(rank, team.len())));
    let inputs = steps.iter().flat_map(|step| step.inputs);
    let longest = inputs.map(|buffer| buffer.len()).max().unwrap_or(0);
    let running = team.iter_mut().zip(&steps).map(|(rank, step)| rank.run(step, longest, &[]));
    join(running).into_iter().for_each(Result::unwrap);
}

fn case(operation: &'static str, size: usize, count: usize) -> Case {
    let root = count % size;
    Case { operation, size, root, count, is_uneven: false, is_in_place: false, is_exact: true }
}

fn run_case(team: &mut [Communicator], case: &Case) {
    let posed = Vec::from_iter((0..case.size).map(|rank| case.pose(rank)));
    run(team, posed.iter().map(|posed| posed.step()));
    posed.iter().enumerate().for_each(|(rank, posed)| case.verify(rank, posed));
}
