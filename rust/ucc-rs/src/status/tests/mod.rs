//! Reports of made-up jobs, for the tests of their analysis.

mod causes;
mod stalls;
mod stragglers;

use std::time::Duration;

use proptest::prelude::*;

use super::rank_list::RankList;
use super::report::{Call, Group, Member, Report, Wait};
use crate::fault::query::Standing;
use crate::fault::roster::Identity;
use crate::progress::lane::Needs;
use crate::testing::seeded;

const LIMIT: Duration = Duration::from_secs(60);

/// What a rank waits in.
#[derive(Clone, Debug, PartialEq)]
enum Blocked {
    /// The next collective of the group with this index.
    Collective(usize),
    /// A receive on the first group, from this rank or from any.
    Receive(Option<usize>),
}

/// Each group's global ranks. The first is the world.
struct Groups(Vec<Vec<usize>>);

impl Groups {
    /// Every group has finished 411 collectives.
    fn report(&self, rank: usize, blocked: Option<(&Blocked, Duration)>) -> Report {
        let group = |(index, members): (usize, &Vec<usize>)| {
            let own = members.binary_search(&rank).ok()?;
            let call = blocked.and_then(|(blocked, length)| {
                let (name, needs) = match *blocked {
                    Blocked::Collective(on) if on == index => {
                        ("all_reduce #412", Needs::Everyone(412))
                    }
                    Blocked::Receive(from) if index == 0 => {
                        ("recv #7", from.map_or(Needs::AnyPeer, Needs::Peer))
                    }
                    _ => return None,
                };
                let wait = Some(Wait { length, limit: Some(LIMIT), stall: None });
                Some(Call { name: name.to_owned(), note: String::new(), needs, age: length, wait })
            });
            Some(Group {
                id: (members[0] as u128, index as u32),
                name: format!("g{index}"),
                rank: own,
                members: members.iter().copied().collect(),
                posted: 411
                    + u64::from(call.as_ref().is_some_and(|c| c.needs == Needs::Everyone(412))),
                calls: Vec::from_iter(call),
                ..Group::default()
            })
        };
        Report {
            groups: self.0.iter().enumerate().filter_map(group).collect(),
            ..Report::default()
        }
    }
}

fn identity(rank: usize) -> Identity {
    Identity { global_rank: rank, host: format!("n{:02}", rank / 8), pid: 5000 + rank as u32 }
}

fn member(rank: usize, standing: Standing<Report>) -> Member {
    Member { id: rank as u128, identity: identity(rank), standing }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_rank_list_gives_back_any_ranks(ranks in prop::collection::vec(prop_oneof![0..6usize, any::<usize>()], 0..40)) {
        assert!(RankList::from_iter(ranks.iter().copied()).iter().eq(ranks));
    }
}

#[test]
fn a_report_of_thousands_of_large_groups_fits_a_packet_and_keeps_the_one_that_waits() {
    let groups = Groups(Vec::from_iter((0..3000).map(|_| Vec::from_iter((0..4096).step_by(4)))));
    let bytes = groups.report(8, Some((&Blocked::Collective(2999), LIMIT))).encode();
    let report: Report = postcard::from_bytes(&bytes).unwrap();
    assert!(bytes.len() < 32 << 10 && report.groups.len() > 300);
    assert_eq!(report.groups[0].name, "g2999");
}
