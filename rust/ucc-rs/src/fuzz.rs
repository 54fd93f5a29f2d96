//! Feeds damaged input to the code that decodes what peers and the store send.
//!
//! Random bytes rarely get past a decoder's first field, so each target damages something valid.
//! `FUZZ_CASES` and `FUZZ_SEED` make a run longer or different. This file has the targets that need
//! nothing private; `team` and `message` have the others.

use std::future::{Ready, pending, ready};
use std::ops::ControlFlow::Continue;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use parking_lot::Mutex;
use zerocopy::{IntoBytes, transmute};

use crate::call::signature::Signature;
use crate::coll::agree::Summary;
use crate::coll::internode;
use crate::coll::internode::exchanges::Exchanges;
use crate::coll::internode::subgroup::Subgroup;
use crate::coll::select::cost::{AllToAll, Internode};
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::testing::{Case, OPERATIONS};
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// Runs `case` many times. It returns whether its input was accepted, and both must happen.
pub(crate) fn run(mut case: impl FnMut(&mut Rng) -> bool) {
    let setting = |name, default: u64| {
        std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
    };
    let (first, cases) = (setting("FUZZ_SEED", 0), setting("FUZZ_CASES", 2000));
    let mut accepted = 0;
    for seed in first..first + cases {
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        accepted += u64::from(outcome.unwrap_or_else(|panic| {
            eprintln!("Repeat this with FUZZ_SEED={seed} FUZZ_CASES=1");
            resume_unwind(panic)
        }));
    }
    assert!(cases < 100 || (1..cases).contains(&accepted), "{accepted} of {cases} were accepted");
}

/// Makes up to three changes: a bit, a byte, a huge number, an insertion, a gap or a cut.
pub(crate) fn damage(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..rng.usize(..4) {
        let at = rng.usize(..=bytes.len());
        let end = bytes.len().min(at + rng.usize(1..10));
        match rng.u8(..6) {
            0 if at < end => bytes[at] ^= 1 << rng.u8(..8),
            1 if at < end => bytes[at] = rng.u8(..10),
            2 => bytes[at..end].fill(0xff),
            3 => bytes.insert(at, rng.u8(..)),
            4 => drop(bytes.drain(at..end)),
            _ => bytes.truncate(at),
        }
    }
    bytes
}

/// The same, for a field of fixed size.
pub(crate) fn damage_array<const N: usize>(rng: &mut Rng, bytes: [u8; N]) -> [u8; N] {
    let damaged = damage(rng, bytes.to_vec());
    std::array::from_fn(|at| damaged.get(at).copied().unwrap_or(0))
}

fn any_case(rng: &mut Rng) -> Case {
    Case {
        operation: OPERATIONS[rng.usize(..OPERATIONS.len())],
        size: 2,
        root: rng.usize(..2),
        count: rng.usize(..12),
        is_uneven: rng.bool(),
        is_in_place: false,
        is_exact: true,
    }
}

#[test]
fn a_signature_matches_only_if_its_call_is_intact_and_can_always_be_shown() {
    run(|rng| {
        let posed = any_case(rng).pose(0);
        let mine = posed.signature(rng.u64(..1000));
        let sent: [u8; 32] = transmute!(mine);
        let received = damage_array(rng, sent);
        let theirs: Signature = transmute!(received);
        assert_eq!(theirs.as_bytes(), received);
        assert!(theirs.describe(|root| root).contains('#'));
        // The lowest bit of byte 3 is the kind of memory, and an uneven call's checksum is at 16.
        let is_free = |at: usize| posed.lowered().shape().is_uneven && (16..24).contains(&at);
        let differs = |at: usize| (sent[at] ^ received[at]) > u8::from(at == 3);
        let is_intact = (0..sent.len()).all(|at| is_free(at) || !differs(at));
        assert_eq!(mine.matches(theirs), is_intact);
        is_intact
    });
}

/// Keeps what is sent. It answers with `reply`, or else with the message itself.
struct Tape {
    sent: Mutex<Vec<u8>>,
    reply: Option<Vec<u8>>,
}

impl Tagged for Tape {
    type Request = Ready<BounceBuffer>;

    fn send(&self, _: TagClass, _: usize, bounce: BounceBuffer) -> Self::Request {
        *self.sent.lock() = bounce.buffer().to_vec();
        ready(bounce)
    }

    fn receive(&self, _: TagClass, _: usize, _: usize) -> Self::Request {
        ready(BounceBuffer::from_bytes(self.reply.as_ref().unwrap_or(&self.sent.lock())))
    }

    /// No transfer follows, whatever a header has announced.
    async fn sendrecv(
        &self,
        _: TagClass,
        _: (usize, Buffer<'_>),
        _: (usize, usize),
        _: bool,
        _: impl FnMut(usize, Buffer<'_>) + Send,
    ) {
        pending().await
    }
}

/// A message that lies about its lengths may fail a bounds check, which fails its team.
#[test]
fn an_agreements_message_is_never_read_past_its_end() {
    run(|rng| {
        let case = any_case(rng);
        let algorithm = match case.operation {
            "all_to_all" => Internode::AllToAll(AllToAll::Bruck { limit: 1000 }),
            _ => Internode::Pair,
        };
        let meet = |rank: usize, reply: Option<Vec<u8>>| {
            let (posed, transport) = (case.pose(rank), Tape { sent: Mutex::default(), reply });
            let (step, class) = (posed.lowered(), TagClass::Data);
            let subgroup = Subgroup { transport: &transport, class, members: &[0, 1], rank };
            let mut exchanges = Exchanges::new(subgroup, Summary::of(&step, posed.signature(1)));
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let call = pin!(internode::run(&mut exchanges, algorithm, &step));
                call.poll(&mut Context::from_waker(Waker::noop())) == Poll::Ready(Continue(()))
            }));
            (outcome, transport.sent.into_inner(), posed)
        };
        let record = meet(1, None).1;
        let damaged = damage(rng, record.clone());
        let (outcome, _, posed) = meet(0, Some(damaged.clone()));
        let is_done = outcome.unwrap_or_else(|panic| {
            assert_eq!(panic.downcast_ref(), Some(&"a part lies outside its buffer"));
            false
        });
        if damaged == record {
            assert!(is_done);
            case.verify(0, &posed);
        }
        is_done
    });
}
