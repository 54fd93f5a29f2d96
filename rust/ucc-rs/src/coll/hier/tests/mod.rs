//! The algorithms between hosts on a simulated network, checked for their results and their costs.

mod algorithms;
mod costs;
mod timed;

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use proptest::prelude::*;

use super::Cluster;
use crate::base::host_map::HostMap;
use crate::call::lower::Lowered;
use crate::call::signature::Signature;
use crate::coll::agree::{Summary, Verdict};
use crate::coll::select::{ClusterConfig, Cpu, select};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::testing::{Case, OPERATIONS, host_views, run_shuffled, seeded};
use crate::transport::shm::slots::Slots;
use crate::transport::shm::team::{HostConfig, Layout};
use crate::transport::ucx::tagged::{TagClass, Tagged};
use crate::transport::ucx::transfer::FRAGMENT;

/// What a rank has cost the network.
#[derive(Clone, Copy, Debug, Default)]
struct Cost {
    bytes_sent: usize,
    /// The longest chain of messages, each sent after the last arrived, that ends at this rank.
    steps: usize,
}

/// A message, and the length of the chain that it ends.
type Message = (BounceBuffer, usize);
type Slot = Arc<Mutex<Option<Message>>>;

/// One direction of a pair. As in UCX, the nth send meets the nth receive.
#[derive(Default)]
struct Direction {
    unreceived: VecDeque<Slot>,
    unsent: VecDeque<Slot>,
}

struct FakeNetwork {
    directions: Mutex<HashMap<(TagClass, usize, usize), Direction>>,
    costs: Mutex<Vec<Cost>>,
    /// Whether a send ends at once, or only when it has been received, as a large one does.
    is_eager: bool,
}

struct FakeTransport(Arc<FakeNetwork>, usize);

enum Request {
    Send(Option<Slot>),
    Receive { slot: Slot, len: usize, network: Arc<FakeNetwork>, rank: usize },
}

impl Future for Request {
    type Output = BounceBuffer;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<BounceBuffer> {
        match &*self {
            Self::Send(Some(slot)) if slot.lock().is_some() => Poll::Pending,
            Self::Send(_) => Poll::Ready(BounceBuffer::new(0)),
            Self::Receive { slot, len, network, rank } => {
                let fits = |message: &mut Message| message.0.buffer().len() <= *len;
                let Some((bounce, chain)) = slot.lock().take_if(fits) else { return Poll::Pending };
                let cost = &mut network.costs.lock()[*rank];
                cost.steps = cost.steps.max(chain);
                Poll::Ready(bounce)
            }
        }
    }
}

impl FakeTransport {
    /// The slot of the next message of a pair, from the side of its sender or of its receiver.
    fn slot(&self, key: (TagClass, usize, usize), is_sender: bool) -> Slot {
        let mut directions = self.0.directions.lock();
        let Direction { unreceived, unsent } = directions.entry(key).or_default();
        let (theirs, mine) = if is_sender { (unsent, unreceived) } else { (unreceived, unsent) };
        let slot = theirs.pop_front().unwrap_or_else(|| {
            mine.push_back(Slot::default());
            mine[mine.len() - 1].clone()
        });
        if theirs.is_empty() && mine.is_empty() {
            directions.remove(&key);
        }
        slot
    }
}

impl Tagged for FakeTransport {
    type Request = Request;

    fn send(&self, class: TagClass, to: usize, bounce: BounceBuffer) -> Request {
        let cost = &mut self.0.costs.lock()[self.1];
        cost.bytes_sent += bounce.buffer().len();
        let slot = self.slot((class, self.1, to), true);
        *slot.lock() = Some((bounce, cost.steps + 1));
        Request::Send(Some(slot).filter(|_| !self.0.is_eager))
    }

    fn receive(&self, class: TagClass, from: usize, len: usize) -> Request {
        let slot = self.slot((class, from, self.1), false);
        Request::Receive { slot, len, network: self.0.clone(), rank: self.1 }
    }

    async fn sendrecv(
        &self,
        class: TagClass,
        (to, data): (usize, Buffer<'_>),
        (from, len): (usize, usize),
        overwrites: bool,
        mut consume: impl FnMut(usize, Buffer<'_>) + Send,
    ) {
        for offset in (0..len.max(data.len())).step_by(FRAGMENT) {
            let fragment = data.window(offset, FRAGMENT);
            let (copy, rest) = (fragment.to_vec(), len.saturating_sub(offset).min(FRAGMENT));
            let sent =
                (!copy.is_empty()).then(|| self.send(class, to, BounceBuffer::from_bytes(&copy)));
            if rest > 0 {
                consume(offset, self.receive(class, from, rest).await.buffer().part(0, rest));
            }
            if let Some(sent) = sent {
                sent.await;
            }
            assert!(
                overwrites || fragment.to_vec() == copy,
                "data changed while it was being sent"
            );
        }
    }
}

async fn run_selected(
    cluster: &Cluster<impl Tagged>,
    slots: &mut Slots,
    step: &Lowered<'_>,
    signature: Signature,
) -> Verdict {
    let selected = select(step.shape(), HostConfig::for_tests(false), Some(&cluster.config));
    let Cpu::Cluster { algorithm, .. } = selected.cpu else { panic!("{selected:?}") };
    cluster.run(slots, None, algorithm, step, signature).await.unwrap()
}

#[derive(Clone, Debug, Default)]
struct World {
    /// Each rank's host.
    labels: Vec<usize>,
    chunk_bytes: Option<usize>,
    is_deterministic: bool,
    is_eager: bool,
    seed: u64,
}

impl World {
    fn of(hosts: usize, ranks_each: usize) -> Self {
        Self {
            labels: (0..hosts * ranks_each).map(|rank| rank / ranks_each).collect(),
            ..Self::default()
        }
    }

    fn ranks(&self) -> (Vec<(Cluster<FakeTransport>, Slots)>, Arc<FakeNetwork>) {
        let costs = Mutex::new(vec![Cost::default(); self.labels.len()]);
        let network =
            Arc::new(FakeNetwork { directions: Mutex::default(), costs, is_eager: self.is_eager });
        (self.ranks_on(|rank| FakeTransport(network.clone(), rank)), network)
    }

    fn ranks_on<T>(&self, transport: impl Fn(usize) -> T) -> Vec<(Cluster<T>, Slots)> {
        let (size, hosts) = (self.labels.len(), Arc::new(HostMap::new(self.labels.clone())));
        let views = Vec::from_iter((0..hosts.count()).map(|host| {
            let ranks = hosts.ranks_of(host).len();
            host_views(
                Layout::new(ranks, HostConfig::for_tests(false)).with_capacity(4096 * ranks),
                ranks,
            )
        }));
        let ranks = (0..size).map(|rank| {
            let slots = Slots::new(views[hosts.host_of(rank)][hosts.local_rank(rank)].clone());
            let config = ClusterConfig {
                hosts: hosts.clone(),
                is_deterministic: self.is_deterministic,
                has_libucc: false,
                chunk_bytes: self.chunk_bytes,
            };
            (Cluster::new(transport(rank), rank, config), slots)
        });
        ranks.collect()
    }

    /// Runs `program(rank)` on each rank, checks each result that a rank accepts, and gives how many
    /// calls each rank completed. Once one rank has stopped, the others are told, as in a team.
    fn run(&self, program: impl Fn(usize) -> Vec<Case>) -> (Vec<usize>, Vec<Cost>) {
        let ((ranks, network), has_stopped) = (self.ranks(), &Mutex::new(false));
        let ranks = ranks.into_iter().enumerate().map(|(rank, (cluster, mut slots))| {
            let program = program(rank);
            Box::pin(async move {
                for (done, case) in program.iter().enumerate() {
                    let posed = case.pose(rank);
                    let (step, signature) = (posed.lowered(), posed.signature(0));
                    let mut call = Box::pin(run_selected(&cluster, &mut slots, &step, signature));
                    let ended = std::future::poll_fn(|context| match call.as_mut().poll(context) {
                        Poll::Ready(Verdict::Run) => Poll::Ready(true),
                        Poll::Pending if !*has_stopped.lock() => Poll::Pending,
                        _ => Poll::Ready(false),
                    });
                    if !ended.await {
                        *has_stopped.lock() = true;
                        return done;
                    }
                    case.verify(rank, &posed);
                }
                program.len()
            }) as Pin<Box<dyn Future<Output = usize>>>
        });
        let completed = run_shuffled(ranks.collect(), self.seed);
        (completed, network.costs.lock().clone())
    }

    fn case(&self, operation: &'static str, count: usize) -> Case {
        let size = self.labels.len();
        Case {
            operation,
            size,
            root: size - 1,
            count,
            is_uneven: false,
            is_in_place: true,
            is_exact: true,
        }
    }

    /// The most bytes that any host sent, and the most steps, for one right call.
    fn cost(&self, operation: &'static str, count: usize) -> Cost {
        let size = self.labels.len();
        let case = self.case(operation, count);
        let (completed, costs) = self.run(|_| vec![case.clone()]);
        assert_eq!(completed, vec![1; size]);
        let mut by_host = HashMap::<usize, usize>::new();
        self.labels
            .iter()
            .zip(&costs)
            .for_each(|(&host, cost)| *by_host.entry(host).or_default() += cost.bytes_sent);
        let steps = costs.iter().map(|cost| cost.steps).max().unwrap();
        Cost { bytes_sent: by_host.into_values().max().unwrap(), steps }
    }
}

/// Hosts of any sizes, whose ranks are numbered in any order, and calls for them.
fn world_and_calls(max_count: usize) -> impl Strategy<Value = (World, Vec<Case>)> {
    let labels = prop_oneof![
        prop::collection::vec(0..5usize, 2..10),
        (2..5usize, 2..4usize)
            .prop_flat_map(|(hosts, each)| Just(World::of(hosts, each).labels).prop_shuffle()),
        (2..8usize).prop_map(|n| (0..n).collect())
    ];
    labels
        .prop_filter("one host", |labels: &Vec<usize>| labels.iter().any(|&host| host != labels[0]))
        .prop_flat_map(move |labels| {
            let calls = prop::collection::vec(Case::any(labels.len(), max_count), 1..4);
            let chunk_bytes = prop::option::of(max_count / 4..max_count * 4);
            (chunk_bytes, any::<[bool; 2]>(), any::<u64>(), calls).prop_map(
                move |(chunk_bytes, [is_deterministic, is_eager], seed, mut calls)| {
                    // Only the deterministic mode promises the bits of the sum in rank order.
                    calls.iter_mut().for_each(|case| case.is_exact = !is_deterministic);
                    (
                        World {
                            labels: labels.clone(),
                            chunk_bytes,
                            is_deterministic,
                            is_eager,
                            seed,
                        },
                        calls,
                    )
                },
            )
        })
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn any_program_is_right_on_any_hosts_under_any_timing((world, calls) in world_and_calls(30_000)) {
        prop_assert_eq!(world.run(|_| calls.clone()).0, vec![calls.len(); world.labels.len()]);
    }

    #[test]
    fn no_rank_completes_a_call_that_one_rank_makes_differently(
        (world, calls) in world_and_calls(30_000),
        odd_rank: prop::sample::Index,
        other_operation in prop::option::of(prop::sample::select(&OPERATIONS[..])),
    ) {
        let (case, size) = (&calls[0], world.labels.len());
        let odd = match other_operation {
            Some(operation) => Case { operation, ..case.clone() },
            None => Case { count: 2 * case.count + 8, ..case.clone() },
        };
        prop_assume!(odd.operation != case.operation || odd.count != case.count && case.operation != "barrier");
        let program = |rank| vec![if rank == odd_rank.index(size) { odd.clone() } else { case.clone() }];
        prop_assert_eq!(world.run(program).0, vec![0; size]);
    }
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn parts_of_many_fragments_and_chunks_are_right((world, calls) in world_and_calls(700_000)) {
        prop_assert_eq!(world.run(|_| calls[..1].to_vec()).0, vec![1; world.labels.len()]);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_rank_hears_of_one_ranks_device_and_of_the_longest_input(
        (world, calls) in world_and_calls(20),
        odd_rank: prop::sample::Index,
    ) {
        let ranks = world.ranks().0.into_iter().map(|(cluster, mut slots)| {
            let signature = calls[0].pose(cluster.rank).signature(0);
            let mine = match cluster.rank == odd_rank.index(world.labels.len()) {
                true => Summary::new(signature.on_device(), 9),
                false => Summary::new(signature, 5),
            };
            Box::pin(async move {
                let all = cluster.agree(&mut slots, mine).await.unwrap();
                (all.verdict(), all.longest)
            }) as Pin<Box<dyn Future<Output = _>>>
        });
        let heard = run_shuffled(ranks.collect(), world.seed);
        prop_assert!(heard.iter().all(|heard| *heard == (Verdict::Device, 9u64)));
    }

    #[test]
    fn a_short_all_to_all_hears_of_a_device_on_any_host_and_can_be_run_again(
        (world, calls) in world_and_calls(20),
        odd_rank: prop::sample::Index,
    ) {
        let case = &Case { operation: "all_to_all", ..calls[0].clone() };
        let ranks = world.ranks().0.into_iter().map(|(cluster, mut slots)| {
            Box::pin(async move {
                let posed = case.pose(cluster.rank);
                let (step, signature) = (posed.lowered(), posed.signature(0));
                let verdict = if cluster.rank == odd_rank.index(case.size) {
                    let mine = Summary::new(signature.on_device(), 0);
                    cluster.agree(&mut slots, mine).await.unwrap().verdict()
                } else {
                    run_selected(&cluster, &mut slots, &step, signature).await
                };
                assert_eq!(verdict, Verdict::Device);
                assert_eq!(run_selected(&cluster, &mut slots, &step, signature).await, Verdict::Run);
                case.verify(cluster.rank, &posed);
            }) as Pin<Box<dyn Future<Output = ()>>>
        });
        run_shuffled(ranks.collect(), world.seed);
    }
}

/// 128 hosts of 8 ranks. The bounds are the textbook's for 128 nodes: the ranks of a host add nothing.
mod at_1024_ranks {
    use super::World;

    const HOSTS: usize = 128;
    const LOG: usize = 7;

    /// What the signatures take in each step of the agreement.
    const HEADER: usize = 80;

    /// The steps, and the bytes per host beyond the agreement's.
    fn cost(operation: &'static str, count: usize) -> (usize, usize) {
        let cost = World::of(HOSTS, 8).cost(operation, count);
        (cost.steps, cost.bytes_sent - LOG * HEADER)
    }

    #[test]
    fn short_calls_take_log_steps_in_all() {
        assert_eq!(cost("barrier", 0), (LOG, 0));
        assert_eq!(cost("all_reduce", 256), (LOG, LOG * 1024));
        assert_eq!(cost("reduce", 256), (LOG, LOG * 1024));
        assert_eq!(cost("broadcast", 256), (LOG, LOG * 1024));
        assert_eq!(cost("all_gather", 8), (LOG, (HOSTS - 1) * 8 * 32));
        assert_eq!(cost("reduce_scatter", 1), (LOG, (HOSTS - 1) * 8 * 4));
    }

    #[test]
    fn a_longer_all_reduce_sends_the_fewest_bytes_possible_in_twice_as_many() {
        let bytes = 256 << 10;
        let (steps, sent) = cost("all_reduce", bytes / 4);
        // This network counts a header and the data that follows it as two steps.
        assert!((2 * LOG..=2 * LOG + 1).contains(&steps), "{steps}");
        assert_eq!(sent, 2 * bytes / HOSTS * (HOSTS - 1));
    }

    /// In each step half of the blocks move, each after four bytes that give its length.
    #[test]
    fn short_parts_for_single_ranks_are_gathered_by_host_and_take_log_steps() {
        let lengths = LOG * HOSTS / 2 * 4;
        assert_eq!(cost("scatter", 16), (LOG, lengths + (HOSTS - 1) * 8 * 64));
        assert_eq!(cost("gather", 16), (LOG, lengths + HOSTS / 2 * 8 * 64));
        assert_eq!(cost("all_to_all", 1), (LOG, lengths + LOG * HOSTS / 2 * 8 * 8 * 4));
    }

    #[test]
    fn longer_parts_for_single_ranks_cross_the_network_once() {
        assert_eq!(cost("gather", 128).1, 8 * 512);
        assert_eq!(cost("scatter", 128), (LOG + 1, (HOSTS - 1) * 8 * 512));
        assert_eq!(World::of(8, 4).cost("all_to_all", 1024).bytes_sent, 3 * HEADER + 4 * 28 * 4096);
    }
}

#[test]
fn stripes_that_are_summed_in_the_output_are_right_in_place_and_not() {
    for (hosts, ranks_each, is_in_place) in [(2, 2, true), (2, 3, false), (3, 2, true)] {
        let world = World::of(hosts, ranks_each);
        let case = Case { is_in_place, ..world.case("all_reduce", (1 << 20) + 37) };
        assert_eq!(world.run(|_| vec![case.clone()]).0, vec![1; hosts * ranks_each]);
    }
}
