//! Any collective between two ranks: one exchange, straight from the inputs to the outputs.

use futures_lite::future::zip;

use super::exchanges::{Exchanges, Flow, Sink};
use super::local::copy;
use super::sums::Sums;
use crate::call::lower::Lowered;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

pub(super) async fn run(exchanges: &mut Exchanges<'_, impl Tagged>, step: &Lowered<'_>) -> Flow {
    let (rank, peer) = (step.rank, 1 - step.rank);
    let (outgoing, mine) = (step.send_to(peer), step.send_to(rank));
    if step.op.is_none() {
        let exchange = exchanges.exchange(outgoing, Sink::Fill(step.recv_from(peer)));
        return zip(exchange, copy(step.recv_from(rank), mine)).await.0;
    }
    let (output, sums) = (step.output(), Sums::of(step));
    let add = &mut |offset, theirs: Buffer<'_>| {
        let mine = mine.part(offset, theirs.len());
        let terms = if peer < rank { [theirs, mine] } else { [mine, theirs] };
        sums.total(output.part(offset, theirs.len()), &terms);
    };
    let sink = match output.as_ptr() == outgoing.as_ptr() {
        true => Sink::Overwrite(output.len(), add),
        false => Sink::Consume(output.len(), add),
    };
    exchanges.exchange(outgoing, sink).await
}
