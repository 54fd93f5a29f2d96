//! How many warnings a job of 1,000 ranks on 125 hosts prints. Real detectors carry its surveys, on
//! virtual time, and this file stands in for `context::inspector`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::Blocked::{self, Collective, Receive};
use super::{Groups, LIMIT, identity, member};
use crate::base::host_map::HostMap;
use crate::fault::control::{ControlMessage, Purpose, Status};
use crate::fault::detector::{Detector, FaultEvent};
use crate::fault::query::Standing;
use crate::fault::roster::Roster;
use crate::status::report::{Report, Wait};
use crate::status::stall::{Rounds, warning};

const SIZE: usize = 1000;
const SECOND: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

/// For a rank: a message with its sender, or a tick.
type Event = (usize, Option<(usize, ControlMessage)>);

struct Rank {
    detector: Detector,
    rounds: Rounds,
    /// What it waits in, and from when.
    wait: Option<(Blocked, Duration)>,
    is_surveying: bool,
}

struct Cluster {
    groups: Groups,
    ranks: Vec<Rank>,
    stopped: Option<usize>,
    epoch: Instant,
    now: Duration,
    events: BTreeMap<(Duration, u64), Event>,
    sent: u64,
    surveys: usize,
    warnings: Vec<(Duration, String)>,
}

impl Cluster {
    fn schedule(&mut self, after: Duration, rank: usize, message: Option<(usize, ControlMessage)>) {
        self.sent += 1;
        self.events.insert((self.now + after, self.sent), (rank, message));
    }

    fn report(&self, rank: usize) -> Report {
        let wait = self.ranks[rank].wait.as_ref();
        let wait = wait.and_then(|(wait, since)| Some((wait, self.now.checked_sub(*since)?)));
        self.groups.report(rank, wait)
    }

    fn marked_report(&mut self, rank: usize) -> Report {
        let (mut report, now) = (self.report(rank), self.epoch + self.now);
        let rounds = &mut self.ranks[rank].rounds;
        report.is_surveying = rounds.is_surveying;
        let calls = report.groups.iter_mut().flat_map(|group| &mut group.calls);
        calls.flat_map(|call| &mut call.wait).for_each(|wait| rounds.mark(wait, now));
        report
    }

    fn step(&mut self, rank: usize, message: Option<(usize, ControlMessage)>) {
        let now = self.epoch + self.now;
        match message {
            Some((from, ControlMessage::StatusQuery(purpose))) => {
                self.ranks[rank].rounds.join(now);
                let status =
                    Status { report: self.marked_report(rank).encode(), ..Status::default() };
                self.ranks[rank].detector.handle(FaultEvent::Asked(from, purpose, status), now);
            }
            Some((from, message)) => {
                self.ranks[rank].detector.handle(FaultEvent::Received(from, message), now)
            }
            None => self.tick(rank, now),
        }
        for (to, message) in self.ranks[rank].detector.take_messages() {
            let is_near = to / 8 == rank / 8;
            self.schedule(
                Duration::from_millis(if is_near { 1 } else { 10 }),
                to,
                Some((rank, message)),
            );
        }
    }

    fn tick(&mut self, rank: usize, now: Instant) {
        self.schedule(TICK, rank, None);
        let Rank { detector, rounds, wait, is_surveying } = &mut self.ranks[rank];
        if *is_surveying {
            let Some(standings) = detector.surveyed(now) else { return };
            let decode =
                |standing: Standing<&[u8]>| standing.map(|bytes| postcard::from_bytes(bytes).ok());
            let mut members = Vec::from_iter(
                standings.into_iter().enumerate().map(|(r, s)| member(r, decode(s))),
            );
            *is_surveying = false;
            members[rank].standing = Standing::Answered(self.marked_report(rank));
            self.warnings.extend(warning(&members, rank).map(|warning| (self.now, warning.text)));
        } else if let Some(length) =
            wait.as_ref().and_then(|(_, since)| self.now.checked_sub(*since))
        {
            let wait = Wait { length, limit: Some(LIMIT), stall: None };
            if rounds.is_turn(&wait, (rank, SIZE), now) && detector.survey(Purpose::Stall, now) {
                rounds.start(now);
                (*is_surveying, self.surveys) = (true, self.surveys + 1);
            }
        }
    }
}

/// Runs until every wait has long stalled. The groups are the world, and then each host's ranks.
fn run(
    stopped: Option<usize>,
    mut wait: impl FnMut(usize) -> Option<(Blocked, Duration)>,
) -> Cluster {
    let everyone = Vec::from_iter(0..SIZE);
    let groups =
        Groups([&everyone[..]].into_iter().chain(everyone.chunks(8)).map(Vec::from).collect());
    let hosts = Arc::new(HostMap::new((0..SIZE).map(|rank| rank / 8)));
    let members: Arc<[_]> = (0..SIZE).map(identity).collect();
    let ranks = Vec::from_iter((0..SIZE).map(|rank| {
        let roster = Arc::new(Roster { rank, members: members.clone(), ..Roster::default() });
        let detector = Detector::new(roster, hosts.clone(), true);
        Rank { detector, rounds: Rounds::default(), wait: wait(rank), is_surveying: false }
    }));
    let last = ranks.iter().filter_map(|rank| Some(rank.wait.as_ref()?.1)).max().unwrap();
    let (events, sent, surveys, warnings) = Default::default();
    let (epoch, now) = (Instant::now(), 59 * SECOND);
    let mut cluster =
        Cluster { groups, ranks, stopped, epoch, now, events, sent, surveys, warnings };
    let mut rng = Rng::with_seed(1);
    (0..SIZE).for_each(|rank| cluster.schedule(TICK.mul_f64(rng.f64()), rank, None));
    while let Some(((now, _), (rank, message))) = cluster.events.pop_first()
        && now < last + 70 * SECOND
    {
        cluster.now = now;
        if Some(rank) != cluster.stopped {
            cluster.step(rank, message);
        }
    }
    cluster
}

fn only_warning(cluster: &Cluster) -> &str {
    let [(at, text)] = &cluster.warnings[..] else { panic!("{:#?}", cluster.warnings) };
    assert!((60 * SECOND..62 * SECOND + 5 * TICK).contains(at), "{at:?}");
    text
}

#[test]
fn ranks_that_stall_together_print_one_warning_after_few_surveys_whichever_is_late_or_stopped() {
    for (late, is_stopped) in [(0, false), (0, true), (517, false), (256, true)] {
        let stopped = is_stopped.then_some(late);
        let cluster =
            run(stopped, |rank| (rank != late).then_some((Collective(0), Duration::ZERO)));
        let text = only_warning(&cluster);
        let finding = if is_stopped { "does not answer" } else { "is late" };
        assert!(text.contains(&format!("{} {finding}", identity(late))), "{text}");
        assert!(text.contains("and 999 ranks wait for it"), "{text}");
        assert!(cluster.surveys <= 32, "{} surveys", cluster.surveys);
    }
}

#[test]
fn a_stall_that_spreads_through_many_groups_and_messages_for_20_s_is_one_warning() {
    let mut rng = Rng::with_seed(2);
    // On each host the first rank receives from the host before, and the others wait for it.
    let cluster = run(None, |rank| {
        let since = 20 * SECOND.mul_f64(rng.f64()) * u32::from(rank != 900);
        match rank % 8 {
            0 => rank.checked_sub(8).map(|before| (Receive(Some(before)), since)),
            _ => Some((Collective(1 + rank / 8), since)),
        }
    });
    assert!(only_warning(&cluster).contains(&format!("{} is late", identity(0))));
    assert!(cluster.surveys <= 32, "{} surveys", cluster.surveys);
}

#[test]
fn a_second_cause_gets_a_warning_of_its_own() {
    let cluster = run(None, |rank| match rank {
        9..16 => Some((Collective(2), Duration::ZERO)),
        801..808 => Some((Collective(101), SECOND)),
        _ => None,
    });
    let [(_, first), (_, second)] = &cluster.warnings[..] else {
        panic!("{:#?}", cluster.warnings)
    };
    assert!(first.contains("rank 8 ") && !first.contains("rank 800 "), "{first}");
    assert!(second.contains("rank 800 ") && !second.contains("rank 8 "), "{second}");
}
