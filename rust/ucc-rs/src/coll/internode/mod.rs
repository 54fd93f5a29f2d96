//! Our algorithms between hosts, over tagged messages.

pub(crate) mod agreement;
mod binomial_tree;
pub(super) mod bruck;
mod pairwise;
mod recursive_doubling;
mod ring;
pub(crate) mod subgroup;
mod two_shot;

use self::subgroup::Subgroup;
use self::two_shot::{all_gather, reduce_scatter};
use super::select::Internode;
use crate::call::lower::Lowered;
use crate::transport::ucx::tagged::Tagged;

/// An algorithm that needs memory of its own goes through a long part in chunks of this size.
const CHUNK: usize = 1 << 20;

/// Runs a checked step whose signatures have matched, among two or more ranks.
pub(super) async fn run(
    group: Subgroup<'_, impl Tagged>,
    algorithm: Internode,
    step: &Lowered<'_>,
) {
    let (send_to, recv_from) = (|to| step.send_to(to), |from| step.recv_from(from));
    let root = step.root.unwrap_or(0);
    match algorithm {
        Internode::BinomialTree => binomial_tree::broadcast(group, step.data(), root).await,
        Internode::Chain => ring::broadcast(group, step.data(), root).await,
        Internode::RecursiveDoubling => recursive_doubling::run(group, step).await,
        Internode::OneShot => bruck::all_reduce(group, step).await,
        Internode::TwoShot(scatter, gather) => {
            two_shot::all_reduce(group, scatter, gather, step).await
        }
        Internode::ReduceScatterGather(scatter) => two_shot::reduce(group, scatter, step).await,
        Internode::ReduceScatter(scatter) => {
            reduce_scatter(group, scatter, step, send_to, step.output()).await;
        }
        Internode::AllGather(gather) => all_gather(group, gather, step.input(), recv_from).await,
        Internode::Pairwise => pairwise::all_to_all(group, send_to, recv_from).await,
    }
}
