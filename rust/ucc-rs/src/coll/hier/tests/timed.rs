//! A simulator with a clock, on which the real algorithms run dry: messages have lengths, but no data.
//!
//! Time is counted in bytes. The ranks of a host share one link each way, which carries one message
//! at a time. A message arrives one latency after its last byte has crossed, and only then does its
//! send end. A transfer of data can leave up to one latency before its receive is posted, as a
//! window allows. Work within a host takes no time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use futures_lite::future::zip;
use parking_lot::Mutex;

use super::{World, run_selected};
use crate::base::dtype::DType;
use crate::call::lower::{Kind, Lowered};
use crate::call::origin::Origin;
use crate::call::signature::{CallId, Signature};
use crate::coll::agree::Verdict;
use crate::coll::hier::Cluster;
use crate::coll::internode::local::{IS_DRY_RUN, unbacked};
use crate::coll::select::cost::LATENCY;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::reduce::op::ReduceOp;
use crate::transport::shm::slots::Slots;
use crate::transport::ucx::tagged::{TagClass, Tagged};

#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub(super) kind: Kind,
    pub(super) dtype: DType,
    pub(super) op: Option<ReduceOp>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Cost {
    /// The bytes of the whole tensor, after rounding its parts up to whole elements.
    pub(super) whole: usize,
    pub(super) time: usize,
    /// The most that any has sent, headers included.
    pub(super) bytes_of_host: usize,
    pub(super) bytes_of_rank: usize,
}

/// A class, a sender and a receiver. The nth send of one meets its nth receive.
type Channel = (TagClass, usize, usize);

#[derive(Default)]
struct Message {
    /// When each side was posted.
    sent: Option<usize>,
    awaited: Option<usize>,
    arrival: Option<usize>,
    len: usize,
    content: Option<BounceBuffer>,
}

#[derive(Default)]
struct Network {
    now: usize,
    ranks_each: usize,
    /// Without it, the time tells the steps.
    has_bandwidth_limit: bool,
    /// When each host's link is busy, outwards and inwards.
    busy: Vec<[Vec<Range<usize>>; 2]>,
    sent: Vec<usize>,
    /// The messages of which only one side has been posted.
    unmatched: HashMap<Channel, VecDeque<Arc<Mutex<Message>>>>,
    /// When a host has something to do.
    events: BinaryHeap<Reverse<(usize, usize)>>,
}

impl Network {
    /// Posts a send if `data` is given, with its length, and else a receive.
    fn post(
        &mut self,
        channel: Channel,
        data: Option<(usize, Option<BounceBuffer>)>,
    ) -> Arc<Mutex<Message>> {
        let queue = self.unmatched.entry(channel).or_default();
        let is_other_side =
            queue.front().is_some_and(|first| first.lock().sent.is_some() != data.is_some());
        let shared = if is_other_side {
            queue.pop_front().unwrap()
        } else {
            queue.push_back(Arc::default());
            queue[queue.len() - 1].clone()
        };
        if queue.is_empty() {
            self.unmatched.remove(&channel);
        }
        let mut message = shared.lock();
        match data {
            Some((len, content)) => {
                (message.sent, message.len, message.content) = (Some(self.now), len, content)
            }
            None => message.awaited = Some(self.now),
        }
        let ready = match *message {
            Message { arrival: Some(_), .. } => None,
            Message { sent, content: Some(_), .. } => sent,
            Message { sent, awaited, .. } => {
                sent.zip(awaited).map(|(s, a)| s.max(a.saturating_sub(LATENCY)))
            }
        };
        if let Some(ready) = ready {
            message.arrival = Some(self.cross(channel, ready, message.len));
        }
        shared.clone()
    }

    /// Books both hosts' links for a message, and gives the time of its arrival.
    fn cross(&mut self, (_, from, to): Channel, ready: usize, len: usize) -> usize {
        let [source, target] = [from, to].map(|rank| rank / self.ranks_each);
        let duration = if self.has_bandwidth_limit { len } else { 0 };
        let left = book(&mut self.busy[source][0], self.now, ready, duration);
        let arrival =
            book(&mut self.busy[target][1], self.now, left - duration, duration) + LATENCY;
        self.events.extend([source, target].map(|host| Reverse((arrival, host))));
        self.sent[from] += len;
        arrival
    }
}

/// Takes the first `duration` from `start` on that is not busy, and gives its end.
fn book(busy: &mut Vec<Range<usize>>, now: usize, start: usize, duration: usize) -> usize {
    let mut booked = start..start + duration;
    busy.retain(|other| {
        let overlaps = start < other.end && other.start < booked.end;
        if overlaps {
            booked = booked.start.min(other.start)..booked.end + other.end - other.start.max(start);
        }
        !overlaps && now < other.end + LATENCY
    });
    let end = booked.end;
    busy.insert(busy.partition_point(|other| other.start < booked.start), booked);
    end
}

struct Link(Arc<Mutex<Network>>, usize);

impl Link {
    /// See [`Network::post`]. This ends when the message arrives.
    fn post(
        &self,
        channel: Channel,
        data: Option<(usize, Option<BounceBuffer>)>,
    ) -> impl Future<Output = Arc<Mutex<Message>>> + use<> {
        let (network, message) = (self.0.clone(), self.0.lock().post(channel, data));
        poll_fn(move |context| {
            let now = network.lock().now;
            if message.lock().arrival.is_none_or(|arrival| now < arrival) {
                return Poll::Pending;
            }
            context.waker().wake_by_ref();
            Poll::Ready(message.clone())
        })
    }
}

impl Tagged for Link {
    type Request = Pin<Box<dyn Future<Output = BounceBuffer> + Send>>;

    fn send(&self, class: TagClass, to: usize, bounce: BounceBuffer) -> Self::Request {
        let sent = self.post((class, self.1, to), Some((bounce.buffer().len(), Some(bounce))));
        Box::pin(async {
            sent.await;
            BounceBuffer::new(0)
        })
    }

    fn receive(&self, class: TagClass, from: usize, len: usize) -> Self::Request {
        let received = self.post((class, from, self.1), None);
        Box::pin(async move {
            let content = received.await.lock().content.take();
            content.filter(|content| content.buffer().len() <= len).unwrap()
        })
    }

    async fn sendrecv(
        &self,
        class: TagClass,
        (to, data): (usize, Buffer<'_>),
        (from, len): (usize, usize),
        _: bool,
        _: impl FnMut(usize, Buffer<'_>) + Send,
    ) {
        let send = async {
            if !data.is_empty() {
                self.post((class, self.1, to), Some((data.len(), None))).await;
            }
        };
        let receive = async {
            if len > 0 {
                let message = self.post((class, from, self.1), None).await;
                assert_eq!(message.lock().len, len);
            }
        };
        zip(send, receive).await;
    }
}

#[derive(Default)]
struct Advanced(AtomicBool);

impl Wake for Advanced {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub(super) struct Simulator {
    network: Arc<Mutex<Network>>,
    ranks: Vec<(Cluster<Link>, Slots)>,
    ranks_each: usize,
}

impl Simulator {
    pub(super) fn new(hosts: usize, ranks_each: usize) -> Self {
        let network = Arc::<Mutex<Network>>::default();
        let ranks = World::of(hosts, ranks_each).ranks_on(|rank| Link(network.clone(), rank));
        Self { network, ranks, ranks_each }
    }

    pub(super) fn hosts(&self) -> usize {
        self.ranks.len() / self.ranks_each
    }

    /// The longest chain of messages, each sent after the last has arrived.
    pub(super) fn steps(&mut self, call: Call, bytes: usize) -> usize {
        self.run(call, bytes, false).time / LATENCY
    }

    /// `bytes` are those of the whole tensor: an all-gather's output, and a reduce-scatter's input.
    pub(super) fn time(&mut self, call: Call, bytes: usize) -> Cost {
        self.run(call, bytes, true)
    }

    fn run(
        &mut self,
        Call { kind, dtype, op }: Call,
        bytes: usize,
        has_bandwidth_limit: bool,
    ) -> Cost {
        let (size, hosts, ranks_each) = (self.ranks.len(), self.hosts(), self.ranks_each);
        let count = if kind.has_parts() { size } else { 1 };
        let parts = vec![unbacked(bytes.div_ceil(count).next_multiple_of(dtype.size())); count];
        let side = |is_per_rank| if is_per_rank { &parts[..] } else { &parts[..1] };
        *self.network.lock() = Network {
            ranks_each,
            has_bandwidth_limit,
            busy: vec![Default::default(); hosts],
            sent: vec![0; size],
            events: (0..hosts).map(|host| Reverse((0, host))).collect(),
            ..Network::default()
        };
        let mut running = Vec::from_iter(self.ranks.iter_mut().map(|(cluster, slots)| {
            let root = (kind == Kind::Broadcast).then_some(size - 1);
            let step = Lowered { kind, dtype, op, root, ..Lowered::refusal(cluster.rank, size) }
                .with(side(kind.scatters()), side(kind.gathers()));
            let signature = Signature::of(&step, CallId { sequence: 0, origin: Origin::Program });
            Some(Box::pin(async move {
                assert_eq!(run_selected(cluster, slots, &step, signature).await, Verdict::Run);
            }))
        }));
        let advanced = Arc::<Advanced>::default();
        let waker = Waker::from(advanced.clone());
        let next_event = || {
            let network = &mut *self.network.lock();
            let event = network.events.pop()?;
            while network.events.peek() == Some(&event) {
                network.events.pop();
            }
            network.now = event.0.0;
            Some(event.0.1)
        };
        IS_DRY_RUN.set(true);
        while let Some(host) = next_event() {
            // A rank's flag in shared memory wakes nobody, so its peers get one more look.
            let mut idle_sweeps = 0;
            while idle_sweeps < ranks_each.min(2) {
                for rank in &mut running[host * ranks_each..][..ranks_each] {
                    rank.take_if(|call| {
                        call.as_mut().poll(&mut Context::from_waker(&waker)).is_ready()
                    });
                }
                idle_sweeps = if advanced.0.swap(false, Relaxed) { 0 } else { idle_sweeps + 1 };
            }
        }
        IS_DRY_RUN.set(false);
        let Network { now, sent, unmatched, .. } = &*self.network.lock();
        assert!(running.iter().all(Option::is_none) && unmatched.is_empty(), "{kind:?} is stuck");
        Cost {
            whole: parts[0].len() * count,
            time: *now,
            bytes_of_host: sent.chunks(ranks_each).map(|host| host.iter().sum()).max().unwrap(),
            bytes_of_rank: *sent.iter().max().unwrap(),
        }
    }
}
