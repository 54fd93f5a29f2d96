//! What a fault costs a large team, in time, connections and messages.

use fastrand::Rng;

use super::job::{Afterwards, Job, START, Settings};
use super::network::{MS, Time};
use super::program::Program;
use super::random_faults::{NEVER, SILENT, accused};

const TIMEOUT: Time = 2000 * MS;

fn start(program: &Program, latency: Time) -> Job<'_> {
    let afterwards = &[Afterwards::Stay];
    let settings = Settings { latency, timeout: TIMEOUT, afterwards, uses_libucc: false };
    let mut job = Job::new(program, settings, Rng::with_seed(1));
    job.run(START);
    job
}

fn assert_known_within_1_s(mut job: Job<'_>, size: usize, victims: &[usize]) {
    job.run(START + 1000 * MS);
    for rank in (0..size).filter(|rank| !victims.contains(rank)) {
        let lost = job.lost_ranks(rank);
        assert!(
            !lost.is_empty() && lost.iter().all(|lost| victims.contains(lost)),
            "{rank}: {lost:?}"
        );
    }
}

#[test]
fn every_idle_rank_on_1024_hosts_that_are_20_ms_apart_knows_of_a_death_within_1_s() {
    let program = Program::one_collective(1024, 2, NEVER);
    for victims in [&[701][..], &[700], &[700, 701]] {
        let mut job = start(&program, 20 * MS);
        victims.iter().for_each(|&victim| job.kill(victim));
        assert_known_within_1_s(job, 2048, victims);
    }
}

#[test]
fn the_host_of_a_dead_leader_tells_the_others_if_its_connections_stay_open() {
    let program = Program::one_collective(9, 3, NEVER);
    for victims in [&[12][..], &[12, 13]] {
        let mut job = start(&program, MS);
        // No other host notices what ends behind a partition.
        job.network.partition(program.hosts.iter().map(|&host| host == 4).collect());
        victims.iter().for_each(|&victim| job.kill(victim));
        job.heal();
        assert_known_within_1_s(job, 27, victims);
    }
}

/// 1,024 ranks on 128 hosts time out at once. Gives the ranks that each one's error calls silent.
fn time_out(fault: impl Fn(&mut Job<'_>)) -> Vec<Vec<usize>> {
    let program = Program::one_collective(128, 8, MS);
    let mut job = start(&program, MS);
    fault(&mut job);
    job.run(START + TIMEOUT + 3800 * MS);
    // A leader's 13 neighbours, up to 64 ranks that have not answered, and a few that ask it.
    // Asking every rank would take 1,016.
    assert!(job.most_connections() <= 96, "{} connections", job.most_connections());
    // If all ranks asked all, each would send thousands.
    assert!(job.control_messages <= 400 * 1024, "{} messages", job.control_messages);
    let silent = |rank| {
        let error = job.ending(rank).and_then(|ending| ending.error.as_ref());
        let accused = accused(&error.map(ToString::to_string).unwrap_or_default());
        assert!(accused.iter().all(|&(_, how)| how == SILENT), "{error:?}");
        accused.into_iter().map(|(rank, _)| rank).collect()
    };
    (0..1024).map(silent).collect()
}

#[test]
fn a_query_finds_stopped_ranks_with_few_connections_and_around_stopped_leaders() {
    for victims in [&[515][..], &[0], &[512], &[8, 16, 32, 517]] {
        let named = time_out(|job| victims.iter().for_each(|&victim| job.stop(victim)));
        for (rank, named) in named.iter().enumerate().filter(|(rank, _)| !victims.contains(rank)) {
            assert_eq!(named, victims, "rank {rank}");
        }
    }
}

#[test]
fn each_side_of_a_partition_names_the_other_with_few_connections_and_messages() {
    let cuts: [fn(usize) -> bool; 3] =
        [|host| host < 64, |host| host % 3 == 0, |host| [9, 70].contains(&host)];
    for cut in cuts {
        let side = |rank: usize| cut(rank / 8);
        let named = time_out(|job| job.network.partition((0..1024).map(side).collect()));
        for (rank, named) in named.iter().enumerate() {
            let is_right =
                !named.is_empty() && named.iter().all(|&other| side(other) != side(rank));
            assert!(is_right, "rank {rank} names {named:?}");
        }
    }
}
