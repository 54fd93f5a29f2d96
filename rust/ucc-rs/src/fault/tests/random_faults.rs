//! Seeded faults in simulated jobs. Every survivor must end in time, and blame the first cause alone.
//!
//! The bounds are those that `docs/errors.md` promises, and not the constants of `timing.rs`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use parking_lot::Mutex;

use super::job::{Afterwards, Ending, Job, START, Settings};
use super::network::{MS, Time};
use super::program::Program;

const FAULTS: u64 = 10_000;
pub(super) const NEVER: Time = 1 << 50;
pub(super) const SILENT: &str = "does not answer";
const LATE: &str = "is late";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    KillHost,
    /// The rank resumes when the others have raised, or while they are finding out.
    Stop,
    /// UCX may give up on the connections that it cuts.
    Partition,
    /// A stop or a partition that ends before the timeout.
    Delay,
}

/// What a survivor's error says. A job counts as the last of these that any survivor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Blame {
    NoError,
    /// It names only ranks that wait: on another team, or for a victim that has just resumed.
    Waiter,
    Cause,
    /// It also names as late a rank that the cause has made raise on another team, or held up.
    CauseAndLateRanks,
    /// It is the victim, which resumed when all that could have told it were gone.
    UninformedVictim,
    CauseAndExitedRanks,
}

/// Most jobs are small, since those show every order of events soonest.
fn size_of_job(seed: u64, rng: &mut Rng) -> usize {
    match seed {
        _ if seed.is_multiple_of(499) => 1024,
        _ if seed.is_multiple_of(97) => rng.usize(65..=256),
        _ if seed.is_multiple_of(11) => rng.usize(17..=64),
        _ => rng.usize(2..=16),
    }
}

/// The ranks that an error says have died, left, fallen silent or are late, each with the words for that.
pub(super) fn accused(error: &str) -> Vec<(usize, &'static str)> {
    let accusation = |text: &str| {
        let (rank, rest) = text.split_once(" (host n07, pid 5120) ")?;
        let mut words = ["died", SILENT, LATE, "exited or destroyed"].into_iter();
        Some((rank.parse().ok()?, words.find(|words| rest.starts_with(words))?))
    };
    error.split("rank ").filter_map(accusation).collect()
}

struct Trial<'a> {
    program: &'a Program,
    settings: Settings,
    fault: Fault,
    /// How long the program takes with no fault.
    length: Time,
    began: Time,
    /// When a stop or a partition ends.
    ended: Time,
    /// The ranks that are killed or stopped, or one side of the partition.
    is_victim: Vec<bool>,
}

impl<'a> Trial<'a> {
    fn random(program: &'a Program, fault: Fault, rng: &mut Rng) -> Self {
        use Afterwards::*;
        let choices: [&[_]; 6] =
            [&[Stay], &[Destroy], &[Exit], &[Quit], &[Exit, Quit], &[Stay, Destroy, Exit, Quit]];
        let hosts = &program.hosts;
        let mut settings = Settings {
            latency: rng
                .choice([MS / 10, 2 * MS, if hosts.len() > 64 { MS } else { 20 * MS }])
                .unwrap(),
            timeout: NEVER,
            afterwards: rng.choice(choices).unwrap(),
            uses_libucc: rng.u8(..4) == 0,
        };
        let mut healthy = Job::new(program, settings.clone(), rng.clone());
        healthy.run(NEVER);
        let length = healthy.network.now - START;
        let margin = rng.u64(500 * MS..3000 * MS);
        settings.timeout = 2 * length + margin;
        let began = START + rng.u64(..=length);
        let victim = rng.usize(..hosts.len());
        let is_one_host = program.teams[0].hosts.count() == 1;
        let fault = match fault {
            Fault::KillHost if is_one_host => Fault::Kill,
            Fault::Partition if is_one_host => Fault::Stop,
            fault => fault,
        };
        let ended = began
            + match fault {
                // A rank that exits waits only 1 s for its last data to arrive.
                Fault::Delay if settings.afterwards != [Stay] => {
                    rng.u64(..margin.min(1000 * MS) - 200 * MS)
                }
                Fault::Delay => rng.u64(..margin - 200 * MS),
                Fault::Stop if rng.bool() => settings.timeout + rng.u64(..3000 * MS),
                Fault::Stop => 3 * settings.timeout + 10_000 * MS,
                _ => NEVER,
            };
        let is_victim = hosts.iter().enumerate().map(|(rank, &host)| match fault {
            Fault::KillHost => host == hosts[victim],
            Fault::Partition => host <= hosts[victim].min(program.teams[0].hosts.count() - 2),
            _ => rank == victim,
        });
        Self { program, settings, fault, length, began, ended, is_victim: is_victim.collect() }
    }

    fn run(&self, rng: &mut Rng) -> Job<'a> {
        let mut job = Job::new(self.program, self.settings.clone(), rng.fork());
        let (hosts, size) = (&self.program.hosts, self.is_victim.len());
        let victims = || (0..size).filter(|&rank| self.is_victim[rank]);
        job.run(self.began);
        match self.fault {
            Fault::Kill | Fault::KillHost => victims().for_each(|rank| job.kill(rank)),
            Fault::Partition => {
                job.network.partition(self.is_victim.clone());
                if rng.bool() {
                    let keepalive = rng.u64(..2 * self.settings.timeout);
                    for (a, b) in victims().flat_map(|a| (0..size).map(move |b| (a, b))) {
                        for (from, to) in
                            [(a, b), (b, a)].into_iter().filter(|_| !self.is_victim[b])
                        {
                            job.network.break_connection(from, to, self.began + keepalive);
                        }
                    }
                }
            }
            Fault::Delay if rng.bool() => {
                let host = hosts[rng.usize(..size)];
                job.network.partition(hosts.iter().map(|&other| other <= host).collect());
            }
            Fault::Stop | Fault::Delay => victims().for_each(|rank| job.stop(rank)),
        }
        let limit = self.began + 8 * self.settings.timeout + 40_000 * MS;
        job.run(self.ended.min(limit));
        if self.ended < limit {
            job.heal();
            victims().for_each(|rank| job.resume(rank));
            job.run(limit);
        }
        job
    }

    fn is_kill(&self) -> bool {
        matches!(self.fault, Fault::Kill | Fault::KillHost)
    }

    /// When a call that is blocked since `since` must have raised.
    fn deadline(&self, job: &Job<'_>, rank: usize, since: Time) -> Time {
        let teams = &self.program.teams;
        let is_far = teams.iter().any(|team| {
            team.processes.binary_search(&rank).is_ok_and(|rank| team.hosts.host_of(rank) >= 4)
        });
        let ticks = 300 * MS;
        let mut overdue = since + self.settings.timeout;
        if self.fault == Fault::Stop && self.is_victim[rank] {
            overdue = overdue.max(self.ended);
        }
        let by_timeout = overdue + 1500 * MS + if is_far { 2000 * MS } else { 0 } + ticks;
        if self.is_kill() && teams.len() == 1 && !job.has_any_succeeded {
            // A rank may first wait for others that compute, as it would with no fault.
            by_timeout.min(since.max(self.began) + self.length + 1000 * MS + ticks)
        } else {
            by_timeout
        }
    }

    fn judge(&self, rank: usize, job: &Job<'_>) -> Result<Blame, String> {
        let Ending { at, since, error } = job.ending(rank).ok_or("it hangs")?;
        let Some(error) = error.as_ref().map(ToString::to_string) else {
            return Ok(Blame::NoError);
        };
        let mut accused = accused(&error);
        let has_resumed = self.fault == Fault::Stop && self.ended < *at;
        let has_raised =
            |other| job.ending(other).is_some_and(|end| end.error.is_some() && end.at <= *at);
        let listed = accused.len();
        accused.retain(|&(other, how)| {
            how != LATE
                || self.is_victim[other] && self.fault == Fault::Stop
                || !(has_raised(other) || has_resumed)
        });
        let has_late_ranks = accused.len() < listed;
        // Two limits that `docs/errors.md` states. Nobody may be left to tell a rank that resumes.
        let listed = accused.len();
        if self.fault == Fault::Stop
            && self.is_victim[rank]
            && accused.iter().all(|&(other, _)| other != rank && job.has_left(other))
        {
            accused.clear();
        }
        let is_uninformed_victim = accused.len() < listed;
        // And ranks that have exited look stopped, if they told only the victim. They follow it.
        let (first, listed) = (accused.first().copied(), accused.len());
        accused.retain(|&named @ (other, how)| {
            let has_exited = job.has_left(other) && !self.is_victim[other];
            Some(named) == first || !(self.fault == Fault::Stop && has_exited && how == SILENT)
        });
        let is_guilty = |&(other, how): &(usize, &str)| match self.fault {
            Fault::Kill | Fault::KillHost => self.is_victim[other] && how != "exited or destroyed",
            Fault::Stop => self.is_victim[other] && [SILENT, LATE].contains(&how),
            Fault::Partition => self.is_victim[other] != self.is_victim[rank],
            Fault::Delay => false,
        };
        // A cause crosses teams only when the rank between them has timed out itself.
        let is_chain = self.program.teams.len() > 1 && error.contains("is itself waiting in");
        if self.fault == Fault::Delay || !accused.iter().all(is_guilty) {
            Err(format!("it blames the wrong rank: {error}"))
        } else if accused.is_empty() && !is_chain && !has_resumed {
            Err(format!("it blames nobody: {error}"))
        } else if *at > self.deadline(job, rank, *since) {
            Err(format!(
                "it is {} ms late with: {error}",
                (at - self.deadline(job, rank, *since)) / MS
            ))
        } else if accused.len() < listed {
            Ok(Blame::CauseAndExitedRanks)
        } else if is_uninformed_victim {
            Ok(Blame::UninformedVictim)
        } else if accused.is_empty() {
            Ok(Blame::Waiter)
        } else {
            Ok(if has_late_ranks { Blame::CauseAndLateRanks } else { Blame::Cause })
        }
    }
}

fn try_seed(seed: u64) -> Result<Blame, String> {
    let rng = &mut Rng::with_seed(seed);
    let size = size_of_job(seed, rng);
    let program = Program::random(size, rng);
    let faults = [Fault::Kill, Fault::KillHost, Fault::Stop, Fault::Partition, Fault::Delay];
    let trial = Trial::random(&program, faults[seed as usize % faults.len()], rng);
    let job = trial.run(rng);
    let survivors = (0..size).filter(|&rank| !(trial.is_kill() && trial.is_victim[rank]));
    let mut verdicts = survivors.map(|rank| {
        trial.judge(rank, &job).map_err(|problem| {
            let victims = Vec::from_iter((0..size).filter(|&rank| trial.is_victim[rank]).take(16));
            let (fault, teams) = (trial.fault, program.teams.len());
            format!("seed {seed}, {fault:?} of {victims:?}, {size} ranks, {teams} teams, rank {rank}: {problem}")
        })
    });
    verdicts.try_fold(Blame::NoError, |worst, blame| Ok(worst.max(blame?)))
}

#[test]
fn every_survivor_of_a_random_fault_ends_in_time_and_blames_the_first_cause_alone() {
    let faults = std::env::var("FAULT_CASES").map_or(FAULTS, |count| count.parse().unwrap());
    let (next, results) = (AtomicU64::new(0), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get().min(4) {
            let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let tried = seeds.take_while(|&seed| seed < faults).map(try_seed);
            scope.spawn(|| tried.for_each(|result| results.lock().push(result)));
        }
    });
    let results = results.into_inner();
    let problems = Vec::from_iter(results.iter().filter_map(|result| result.clone().err()));
    assert!(problems.is_empty(), "{} problems: {problems:#?}", problems.len());
    let mut jobs = BTreeMap::<Blame, u64>::new();
    results.into_iter().flatten().for_each(|blame| *jobs.entry(blame).or_default() += 1);
    println!("{jobs:?}");
    let count = |blame| jobs.get(&blame).copied().unwrap_or(0);
    assert!(count(Blame::Cause) >= faults / 2, "few faults were noticed: {jobs:?}");
    let vague = count(Blame::Waiter) + count(Blame::CauseAndLateRanks);
    assert!(vague <= 1 + faults / 50, "many errors name ranks that were held up: {jobs:?}");
    let excused = count(Blame::UninformedVictim) + count(Blame::CauseAndExitedRanks);
    assert!(excused <= 1 + faults / 200, "the two limits are no longer rare: {jobs:?}");
}
