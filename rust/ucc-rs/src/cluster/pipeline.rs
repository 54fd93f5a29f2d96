//! Runs a hierarchical step in chunks. While one chunk crosses the network, the next goes up inside
//! its host and the one before goes down.

use super::{Hosts, Libucc, Site, Stop, between};
use crate::across::{Circle, Fold, Totals, Wire};
use crate::algorithm::{Agreed, Rounds};
use crate::parcel::Parcel;
use crate::progress::try_join;
use crate::reduce::Kernel;
use crate::shm::Board;
use crate::signature::Signature;
use crate::{Buffer, Step};

/// The bytes of a stage. Small chunks overlap better and stay in cache, but each must still give
/// every step of a ring a message worth its latency.
pub(super) fn stage_bytes(hosts: &Hosts) -> usize {
    (hosts.count() * (256 << 10)).min(16 << 20)
}

/// One rank's part in a hierarchical step. Each chunk has a stage to itself while it is under way.
pub(super) trait Phases {
    fn chunks(&self) -> usize;

    fn stage_len(&self) -> usize;

    /// Brings a chunk to the stages of the ranks that send it. `kernel` is for reductions.
    async fn up(
        &self,
        board: &mut impl Rounds,
        chunk: usize,
        stage: Buffer,
        kernel: Option<Kernel>,
    ) -> Agreed;

    /// What those ranks do with it between hosts.
    fn across(&self, chunk: usize, stage: Buffer) -> Step;

    /// Brings the result to the ranks that want it. Every rank takes a round, even with nothing to
    /// get, because that is how it learns that the other hosts agree.
    async fn down(&self, board: &mut impl Rounds, chunk: usize, stage: Buffer) -> Agreed;
}

/// `senders` is the circle that this rank crosses the network in, if it does. A `signature` has yet
/// to be compared, which happens with the first chunk; the senders are then the leaders.
pub(super) async fn run<W: Wire>(
    site: &Site<W>,
    board: &mut Board,
    senders: Option<Circle<'_, W>>,
    mut libucc: Option<&mut Libucc>,
    phases: &impl Phases,
    fold: Option<Fold>,
    signature: Option<Signature>,
) -> Result<(), Stop> {
    signature.inspect(|&signature| board.sign(signature));
    let chunks = phases.chunks();
    let stages = Vec::from_iter((0..chunks.min(3)).map(|_| Parcel::new(phases.stage_len())));
    let stage = |chunk: usize| stages[chunk % 3].buffer();
    for turn in 0..chunks + 2 {
        let local = async {
            if turn >= 2 {
                phases.down(board, turn - 2, stage(turn - 2)).await.map_err(|d| site.on_host(d))?;
            }
            if turn < chunks {
                let kernel = fold.map(|fold| fold.kernel(false));
                phases.up(board, turn, stage(turn), kernel).await.map_err(|d| site.on_host(d))?;
            }
            Ok(())
        };
        let remote = async {
            let Some(senders) = senders.filter(|_| (1..=chunks).contains(&turn)) else {
                return Ok(());
            };
            let step = phases.across(turn - 1, stage(turn - 1));
            if let (1, Some(signature)) = (turn, signature) {
                let short = libucc.is_none().then_some((&step, fold));
                if site.agree_across(senders, signature, Totals::default(), short).await?.is_done {
                    return Ok(());
                }
            }
            between(senders, libucc.as_deref_mut(), &step, fold, 0).await
        };
        try_join(remote, local).await?;
    }
    Ok(())
}
