//! Ranks that give up, stop or die.

use std::path::PathBuf;
use std::pin::pin;

use super::*;
use crate::testing::OPERATIONS;

#[test]
fn a_dropped_step_touches_no_buffer_and_disturbs_no_other_team() {
    quietly(|| {
        let libraries = libraries(3);
        let mut bystander = form(&libraries);
        for operation in OPERATIONS {
            let (mut team, case) = (form(&libraries), case(operation, 3, 100_000));
            let posed = Vec::from_iter((0..3).map(|rank| case.pose(rank)));
            let outputs = || {
                let outputs = posed.iter().flat_map(|posed| posed.lowered().outputs);
                Vec::from_iter(outputs.map(|output| output.to_vec()))
            };
            // Each rank posts its request and gives up, so libucc finishes them all unattended.
            for (rank, posed) in team.iter_mut().zip(&posed) {
                let _ = poll_once(pin!(rank.run(&posed.lowered(), 400_000, &[])));
            }
            let before = outputs();
            let refusal =
                join([team[0].run(&posed[0].lowered(), 400_000, &[])]).remove(0).unwrap_err();
            assert!(refusal.to_string().contains("an earlier one did not finish"));
            drop(team);
            run_case(&mut bystander, &super::case("all_reduce", 3, 300_000));
            assert!(outputs() == before, "{operation}");
        }
    });
}

#[test]
fn forming_can_be_given_up_at_any_point() {
    quietly(|| {
        let libraries = libraries(2);
        for polls in 0..16 {
            let boards = noticeboards(2);
            let create = |rank: usize| Communicator::create(libraries[rank].clone(), &boards[rank]);
            let mut forming = [0, 1].map(|rank| Box::pin(create(rank)));
            let is_formed = (0..polls).any(|turn| poll_once(forming[turn % 2].as_mut()).is_ready());
            assert!(!is_formed || polls > 4);
            drop(forming);
            run_case(&mut form(&libraries), &case("all_gather", 2, 2000));
        }
    });
}

/// An exchange between two processes, through files.
struct Files {
    rank: usize,
    folder: PathBuf,
    chunk: Mutex<usize>,
}

impl OutOfBand for Files {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        2
    }

    async fn all_gather(&self, mine: Buffer<'_>, all: Buffer<'_>) {
        *self.chunk.lock() += 1;
        let file = |rank| self.folder.join(format!("{}-{rank}", self.chunk.lock()));
        std::fs::write(file(self.rank), mine.to_vec()).unwrap();
        let whole = poll_fn(|_| {
            let whole = [0, 1].map(|rank| std::fs::read(file(rank)).unwrap_or_default()).concat();
            if whole.len() == all.len() { Poll::Ready(whole) } else { Poll::Pending }
        });
        all.write(&whole.await[..]);
    }
}

/// Kills the process when the test ends, however it ends.
struct Victim(std::process::Child);

impl Drop for Victim {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Repeats `case` until a step fails or `is_time_up`. Every step that succeeds must be right.
fn repeat(team: &mut Communicator, case: &Case, rank: usize, mut is_time_up: impl FnMut() -> bool) {
    loop {
        let posed = case.pose(rank);
        let step = posed.lowered();
        let mut running = pin!(team.run(&step, 4 * case.count, &[]));
        loop {
            match poll_once(running.as_mut()) {
                Poll::Ready(Ok(())) => break case.verify(rank, &posed),
                Poll::Pending if !is_time_up() => {}
                Poll::Ready(Err(_)) | Poll::Pending => return,
            }
        }
    }
}

#[test]
fn a_killed_peer_causes_no_crash_and_no_wrong_result() {
    const VICTIM: &str = "UCC_RS_TEST_VICTIM";
    let pair_up = |library, rank, folder| {
        let files = Files { rank, folder, chunk: Mutex::new(0) };
        join([Communicator::create(library, &files)]).remove(0).unwrap()
    };
    let trial = |n: usize| Case { root: 1, ..case(OPERATIONS[n % 9], 2, 300_000) };
    isolated(|| {
        if let Ok(order) = std::env::var(VICTIM) {
            let (n, folder) = order.split_once(' ').unwrap();
            let (mut team, start) = (pair_up(open(), 1, folder.into()), Instant::now());
            return repeat(&mut team, &trial(n.parse().unwrap()), 1, || start.elapsed() > LIMIT);
        }
        let (libraries, mut rng) = (libraries(2), fastrand::Rng::with_seed(1));
        let mut bystander = form(&libraries);
        for n in 0..27 {
            let folder = std::env::temp_dir().join(format!("ucc-rs-{}-{n}", std::process::id()));
            std::fs::create_dir(&folder).unwrap();
            let order = format!("{n} {}", folder.display());
            let mut victim = Some(Victim(child().env(VICTIM, order).spawn().unwrap()));
            let mut team = pair_up(libraries[0].clone(), 0, folder.clone());
            let (start, life) = (Instant::now(), Duration::from_micros(rng.u64(..60_000)));
            repeat(&mut team, &trial(n), 0, || {
                victim.take_if(|_| start.elapsed() > life);
                start.elapsed() > life + Duration::from_millis(40)
            });
            drop((team, victim));
            std::fs::remove_dir_all(folder).unwrap();
            run_case(&mut bystander, &case("all_reduce", 2, 50_000));
        }
    });
}
