//! Teams that do not form, and whom their ranks blame.

use std::time::Duration;

use proptest::prelude::*;

use super::cluster::{Cluster, Halt, Outcome, TIMEOUT};
use super::rank::{host_name, pid};
use crate::base::settings::Engine;
use crate::fault::roster::Ranks;
use crate::team::TeamSpec;
use crate::team::bootstrap::store::{EPOCH_KEY, encode};
use crate::testing::seeded;

const SPREAD: Duration = Duration::from_secs(2);
const PLACEMENTS: [&[usize]; 4] =
    [&[0, 0, 1, 1], &[0, 1, 0, 1], &[0, 0, 0, 0, 0], &[0, 0, 0, 1, 2, 2, 3]];

fn label(cluster: &Cluster, rank: usize) -> String {
    format!("rank {rank} (host {}, pid {})", host_name(cluster.nodes[rank].host), pid(rank))
}

fn errors(outcomes: Vec<Outcome>) -> Vec<String> {
    outcomes.into_iter().flatten().filter_map(|o| Some(o.err()?.to_string())).collect()
}

fn assert_all_say(outcomes: Vec<Outcome>, count: usize, text: &str) {
    let errors = errors(outcomes);
    assert_eq!(errors.len(), count);
    errors.iter().for_each(|error| assert!(error.contains(text), "{text:?} is not in {error:?}"));
}

fn last_end(cluster: &Cluster) -> Duration {
    cluster.nodes.iter().map(|node| node.counts.ended).max().unwrap()
}

/// Halts each rank before each of its actions in turn. `check` gets the victim and the errors.
fn halt_everywhere(
    halt: Halt,
    prepare: impl Fn(&mut Cluster),
    check: impl Fn(&Cluster, usize, &[String]),
) {
    for (hosts, victim) in PLACEMENTS.iter().flat_map(|h| (0..h.len()).map(move |v| (h, v))) {
        for actions in 0.. {
            let mut cluster = Cluster::new(hosts.iter().copied(), SPREAD, actions as u64);
            prepare(&mut cluster);
            cluster.nodes[victim].fault = Some((actions, halt));
            let errors = errors(cluster.form());
            if cluster.nodes[victim].halted.is_none() {
                assert!(errors.is_empty() && actions > 5);
                break;
            }
            // Some ranks form without its last few actions. The team's first call finds it then.
            assert!(!errors.is_empty() && (actions > 5 || errors.len() == hosts.len() - 1));
            check(&cluster, victim, &errors);
        }
    }
}

/// No rank but the victim is mentioned.
fn assert_names_only(victim: usize, error: &str) {
    let rest = error.split(" rank ").skip(1).chain(error.strip_prefix("rank "));
    let named = rest.filter_map(|rest| rest.split(' ').next()?.parse().ok());
    assert_eq!(Vec::<usize>::from_iter(named), [victim], "{error}");
}

#[test]
fn a_rank_that_stops_at_any_point_is_the_one_named() {
    halt_everywhere(
        Halt::Stop,
        |_| {},
        |cluster, victim, errors| {
            errors.iter().for_each(|error| assert_names_only(victim, error));
            if cluster.nodes[victim].counts.actions > 12 && !errors[0].contains("never arrived") {
                assert!(errors[0].contains(" stopped half-way"), "{}", errors[0]);
            }
            assert!(last_end(cluster) < SPREAD + TIMEOUT + Duration::from_secs(1));
        },
    );
}

#[test]
fn a_rank_that_dies_at_any_point_is_the_one_named() {
    halt_everywhere(
        Halt::Kill,
        |_| {},
        |_, victim, errors| errors.iter().for_each(|error| assert_names_only(victim, error)),
    );
}

#[test]
fn a_death_at_any_point_is_named_within_3_seconds_among_ranks_of_a_live_team() {
    let prepare = |cluster: &mut Cluster| {
        assert!(errors(cluster.form()).is_empty());
        cluster.store.clear();
        cluster.has_live_team = true;
    };
    halt_everywhere(Halt::Kill, prepare, |cluster, victim, errors| {
        let (death, _) = cluster.nodes[victim].halted.unwrap();
        for node in &cluster.nodes {
            assert!(node.counts.ended < death.max(node.arrival.unwrap()) + Duration::from_secs(3));
        }
        let finding = format!("{} died", label(cluster, victim));
        errors.iter().for_each(|error| assert!(error.starts_with(&finding), "{error}"));
    });
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn all_ranks_that_never_arrive_are_named(
        size in 2..40usize,
        absent in prop::collection::btree_set(1..40usize, 1..8),
        seed: u64,
    ) {
        let absent = Ranks(absent.into_iter().map(|rank| 1 + rank % (size - 1)).collect());
        let mut cluster = Cluster::new((0..size).map(|rank| rank / 4), SPREAD, seed);
        absent.0.iter().for_each(|&rank| cluster.nodes[rank].arrival = None);
        assert_all_say(cluster.form(), size - absent.0.len(), &format!(": {absent} never arrived"));
    }
}

#[test]
fn a_missing_rank_0_is_named_whatever_the_store_holds() {
    for is_used in [false, true] {
        let mut cluster = Cluster::new([0, 0, 1, 1], SPREAD, 1);
        if is_used {
            cluster.form();
        }
        cluster.nodes[0].arrival = None;
        assert_all_say(cluster.form(), 3, ": rank 0 never arrived");
    }
}

#[test]
fn a_rank_that_differs_is_named_beside_rank_0_on_every_rank() {
    for odd in 1..6 {
        let form = |change: fn(&mut TeamSpec)| {
            let mut cluster = Cluster::new([0, 0, 1, 1, 2, 2], SPREAD, odd as u64);
            let adjust = |spec: &mut TeamSpec| {
                if spec.rank == odd {
                    change(spec);
                }
            };
            let outcomes = cluster.form_among(&[0, 1, 2, 3, 4, 5], adjust);
            assert!(last_end(&cluster) < 2 * SPREAD);
            (outcomes, label(&cluster, odd))
        };
        let (outcomes, _) = form(|spec| spec.size = 9);
        assert_all_say(outcomes, 6, &format!("rank 0 expects 6 ranks, but rank {odd} expects 9"));
        let (outcomes, who) = form(|spec| spec.engine = Some(Engine::Ucc));
        assert_all_say(outcomes, 6, &format!("but {who} has UCC_RS_ENGINE=ucc"));
    }
}

#[test]
fn ucx_settings_must_match_only_where_ucx_is_used() {
    for (hosts, failures) in [([0, 0, 0, 0], 0), ([0, 0, 0, 1], 4), ([0, 1, 2, 3], 4)] {
        let mut cluster = Cluster::new(hosts, SPREAD, 1);
        cluster.nodes[1].ucx_settings = "SEGMENT=1m".to_owned();
        let text = format!("{} has SEGMENT=1m", label(&cluster, 1));
        assert_all_say(cluster.form(), failures, &text);
        assert!(!cluster.nodes[1].counts.has_opened_ucx);
    }
}

#[test]
fn a_host_with_no_ucx_or_no_route_is_named_on_every_rank() {
    for victim in 0..9 {
        let mut cluster = Cluster::new(0..9, SPREAD, victim as u64);
        let who = label(&cluster, victim);
        cluster.nodes[victim].lacks_ucx = true;
        assert_all_say(cluster.form(), 9, &format!("{who}: UCX is needed"));
        assert!(last_end(&cluster) < 2 * SPREAD);

        let mut cluster = Cluster::new(0..9, SPREAD, victim as u64);
        cluster.nodes[victim].is_cut_off = true;
        let errors = errors(cluster.form());
        assert_eq!(errors.len(), 9);
        assert!(errors.iter().all(|e| e.contains(&who) && e.contains("UCX_NET_DEVICES")));
    }
}

#[test]
fn a_rank_0_of_the_release_before_the_tree_is_named() {
    let mut cluster = Cluster::new([0, 0, 1], SPREAD, 1);
    cluster.nodes[0].arrival = None;
    cluster.store.insert(EPOCH_KEY.to_owned(), b"f00d".to_vec());
    let entry = ("0.1.0", 0_usize, 3_usize, 7_u128, vec![1_u8; 40]);
    cluster.store.insert("ucc_rs/f00d/1/open".to_owned(), encode(&entry));
    assert_all_say(cluster.form(), 2, "rank 0 runs an older build");
}

#[test]
fn damaged_values_and_tables_form_a_team_or_give_an_error() {
    crate::fuzz::run(|rng| {
        let mut cluster = Cluster::new([0, 0, 1], Duration::ZERO, rng.u64(..));
        (cluster.damages, cluster.address_bytes) = (true, 16);
        let shorten = |spec: &mut TeamSpec| spec.timeout = Duration::from_millis(20);
        let mut formed = 0;
        for (rank, outcome) in cluster.form_among(&[0, 1, 2], shorten).into_iter().enumerate() {
            let Ok(agreed) = outcome.unwrap() else { continue };
            agreed.decision.loads[agreed.decision.hosts.map.host_of(rank)].wait_policy(2);
            assert_eq!((agreed.ids().len(), agreed.processes.list.len()), (3, 3));
            formed += 1;
        }
        formed == 3
    });
}

#[test]
fn of_1000_ranks_that_wait_for_a_host_one_warns_and_one_asks_for_its_stacks_at_the_timeout() {
    for (host, finding) in [(0, "rank 0 has not arrived"), (70, "ranks 560-567 have not arrived")] {
        let mut cluster = Cluster::new((0..1000).map(|rank| rank / 8), SPREAD, 1);
        (cluster.stall_time, cluster.has_live_team) = (Some(Duration::from_secs(3)), true);
        cluster.nodes.iter_mut().filter(|node| node.host == host).for_each(|n| n.arrival = None);
        let everyone = Vec::from_iter(0..1000);
        let outcomes = cluster.form_among(&everyone, |spec| spec.timeout = Duration::from_secs(6));
        assert_all_say(outcomes, 992, "never arrived");
        let [warning] = &cluster.warnings[..] else { panic!("{:?}", cluster.warnings) };
        assert!(warning.contains(&format!("{finding} for forming group \"dp\"")), "{warning}");
        let absent = if host == 0 { vec![0] } else { Vec::from_iter(560..568) };
        assert_eq!(cluster.stacks_shown, [absent.clone(), absent]);
    }
}
