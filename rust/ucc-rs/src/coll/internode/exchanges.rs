//! One rank's steps along the [`Pattern`], of which the first `ceil(log2(size))` carry the agreement.
//!
//! Every call takes those steps with the same peers, and each message says how much data comes
//! with it. So they pair up whatever the ranks have called: data that its receiver does not expect
//! is received and dropped, and the remaining steps carry headers alone.

use std::ops::ControlFlow::{self, Break, Continue};

use futures_lite::future::zip;
use zerocopy::FromZeros;

use super::agreement::{Agreement, LONGEST_HEADER};
use super::local::copy_now;
use super::pattern::Pattern;
use super::subgroup::Subgroup;
use crate::coll::agree::Summary;
use crate::memory::bounce::BounceBuffer;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::{TagClass, Tagged};

/// Data up to this length is copied into its header's message. Longer data follows as a transfer.
const INLINE: usize = 64 << 10;

/// An algorithm goes on, or breaks off because the agreement will not let the call run.
pub(crate) type Flow<T = ()> = ControlFlow<(), T>;

type Consume<'a> = &'a mut (dyn FnMut(usize, Buffer<'_>) + Send);

/// Where a step's incoming data goes.
pub(super) enum Sink<'a> {
    Fill(Buffer<'a>),
    /// This many bytes, in fragments, each with its offset.
    Consume(usize, Consume<'a>),
    /// The same, for a function that overwrites the outgoing data at that offset.
    Overwrite(usize, Consume<'a>),
}

impl Sink<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Fill(target) => target.len(),
            Self::Consume(len, _) | Self::Overwrite(len, _) => *len,
        }
    }

    fn overwrites(&self) -> bool {
        matches!(self, Self::Overwrite(..))
    }
}

pub(crate) struct Exchanges<'a, T> {
    pub(crate) group: Subgroup<'a, T>,
    pub(super) pattern: Pattern,
    agreement: Agreement,
    is_agreeing: bool,
    /// The next step. An algorithm may go through the pattern any number of times.
    step: usize,
}

impl<'a, T: Tagged> Exchanges<'a, T> {
    /// For a call whose signatures have yet to be compared.
    pub(crate) fn new(group: Subgroup<'a, T>, mine: Summary) -> Self {
        let (pattern, agreement) = (Pattern::new(group.size()), Agreement::new(mine));
        Self { group, pattern, agreement, is_agreeing: pattern.steps > 0, step: 0 }
    }

    /// For a call whose signatures have matched, with the `longest` of their summary.
    pub(crate) fn agreed(group: Subgroup<'a, T>, longest: u64) -> Self {
        let summary = Summary { longest, ..Summary::new_zeroed() };
        Self { is_agreeing: false, ..Self::new(group, summary) }
    }

    /// The longest part of an all-to-all, among the ranks that this one has heard from.
    pub(super) fn longest(&self) -> usize {
        self.agreement.summary.longest as usize
    }

    /// Takes the next step. Data reaches `sink` only from ranks that made the same call, and in
    /// the last step of the agreement only if all did.
    pub(super) async fn exchange(&mut self, data: Buffer<'_>, sink: Sink<'_>) -> Flow {
        if self.is_agreeing {
            let waits = sink.overwrites();
            return self.with_header(data, waits, |len| (len == sink.len()).then_some(sink)).await;
        }
        let (_, to, from) = self.advance();
        Box::pin(transfer(self.group, (to, data), from, sink)).await;
        Continue(())
    }

    /// Takes the next step, in which the receiver knows only that the data has at most `most` bytes.
    pub(super) async fn exchange_any(
        &mut self,
        data: Buffer<'_>,
        most: usize,
    ) -> Flow<BounceBuffer> {
        let mut received = None;
        let slot = &mut received;
        self.with_header(data, false, move |len| {
            let memory = (len <= most).then(|| BounceBuffer::new(len))?;
            Some(Sink::Fill(Option::insert(slot, memory).buffer()))
        })
        .await?;
        received.map_or(Break(()), Continue)
    }

    /// Takes what steps of the agreement remain, without data. An algorithm that leaves the pattern
    /// does this first.
    pub(super) async fn agree(&mut self) -> Flow {
        while self.is_agreeing {
            _ = self.with_header(Buffer::EMPTY, false, |_| None).await;
        }
        if self.agreement.may_run(true) { Continue(()) } else { Break(()) }
    }

    /// The summary of all ranks, with this rank's own signature, and whether any two differ.
    pub(super) fn outcome(&self) -> (Summary, bool) {
        (self.agreement.summary, self.agreement.differs)
    }

    /// The number of the next step, the rank that it sends to, and the one that it receives from.
    fn advance(&mut self) -> (usize, usize, usize) {
        let (step, pattern, rank) = (self.step, self.pattern, self.group.rank);
        self.step = if step + 1 == pattern.steps { 0 } else { step + 1 };
        (step, pattern.ahead(rank, pattern.skip(step)), pattern.behind(rank, pattern.skip(step)))
    }

    /// `sink_for` gives the sink for the length that the peer announces, unless that is wrong. A
    /// transfer starts at once, unless it `waits` to run as one with the transfer that comes in.
    async fn with_header<'s>(
        &mut self,
        data: Buffer<'_>,
        waits: bool,
        sink_for: impl FnOnce(usize) -> Option<Sink<'s>>,
    ) -> Flow {
        let ((step, to, from), group, pattern) = (self.advance(), self.group, self.pattern);
        let [inline, early, late] = match data.len() {
            ..=INLINE => [data, Buffer::EMPTY, Buffer::EMPTY],
            _ if !waits => [Buffer::EMPTY, data, Buffer::EMPTY],
            _ => [Buffer::EMPTY, Buffer::EMPTY, data],
        };
        let at = self.agreement.header_len(pattern, step);
        let message = BounceBuffer::new(at + inline.len());
        self.agreement.write(message.buffer(), pattern, step, data.len());
        copy_now(message.buffer().part(at, inline.len()), inline);
        let Subgroup { transport, members, .. } = group;
        let sent = transport.send(TagClass::Signatures, members[to], message);
        let most = LONGEST_HEADER + INLINE;
        let received = transport.receive(TagClass::Signatures, members[from], most);
        let receive = async {
            let message = received.await;
            if self.is_agreeing {
                self.agreement.merge(message.buffer(), pattern, step);
                self.is_agreeing = self.step > 0;
            }
            let (len, inline) = Agreement::open(message.buffer());
            let sink = self.agreement.may_run(!self.is_agreeing).then(|| sink_for(len)).flatten();
            let flow = if sink.is_some() { Continue(()) } else { Break(()) };
            match sink {
                Some(sink) if len > INLINE => {
                    Box::pin(transfer(group, (to, late), from, sink)).await
                }
                sink => {
                    let dropped = if len > INLINE { len } else { 0 };
                    if dropped > 0 || !late.is_empty() {
                        let sink = Sink::Consume(dropped, &mut |_, _| {});
                        Box::pin(transfer(group, (to, late), from, sink)).await;
                    }
                    match sink {
                        Some(Sink::Fill(target)) => copy_now(target, inline),
                        Some(Sink::Consume(_, consume) | Sink::Overwrite(_, consume)) => {
                            consume(0, inline.part(0, len));
                        }
                        None => {}
                    }
                }
            }
            flow
        };
        let send = async {
            if !early.is_empty() {
                Box::pin(group.send(to, early)).await;
            }
            sent.await;
        };
        zip(send, receive).await.1
    }
}

async fn transfer(
    group: Subgroup<'_, impl Tagged>,
    outgoing: (usize, Buffer<'_>),
    from: usize,
    sink: Sink<'_>,
) {
    let overwrites = sink.overwrites();
    match sink {
        Sink::Fill(target) => group.sendrecv(outgoing, (from, target)).await,
        Sink::Consume(len, consume) | Sink::Overwrite(len, consume) => {
            group.sendrecv_with(outgoing, (from, len), overwrites, consume).await;
        }
    }
}
