//! Recursive halving: a reduce-scatter in `ceil(log2(size))` steps.
//!
//! Each step sends about half of the parts that a rank still holds, and each part but its own
//! once: the least that any algorithm can. The first step's parts are inputs. The later ones are
//! partial sums, so 16-bit floats take about one and a half times their bytes in all.

use std::ops::ControlFlow::Continue;

use super::chunks;
use super::exchanges::{Exchanges, Flow, Sink};
use super::local::{Copier, Workspace, pieces, starts};
use super::sums::Sums;
use crate::memory::buffer::Buffer;
use crate::transport::ucx::tagged::Tagged;

/// Reduces every rank's `send_to(r)` into rank `r`'s `output`. The terms' order depends on `r`.
pub(super) async fn reduce_scatter<'a>(
    exchanges: &mut Exchanges<'_, impl Tagged>,
    sums: Sums<'_>,
    send_to: &(impl Fn(usize) -> Buffer<'a> + Sync),
    output: Buffer<'_>,
) -> Flow {
    let (pattern, rank, mut copier) = (exchanges.pattern, exchanges.group.rank, Copier::default());
    // A part is known by its rank's distance ahead. It leaves in the first step of its route.
    let mut leaving = vec![Vec::new(); pattern.steps + 1];
    for (distance, route) in pattern.routes().into_iter().enumerate() {
        leaving[pattern.steps.min(route.trailing_zeros() as usize)].push(distance);
    }
    let width = |step: usize| if step == 0 { 1 } else { sums.width };
    for (offset, len) in chunks(pattern.size, send_to) {
        let input = |distance| send_to(pattern.ahead(rank, distance)).window(offset, len);
        // Each step's parts lie end to end, and this rank's own after them.
        let (mut places, mut ends) = (vec![0; pattern.size], vec![0]);
        for (step, distances) in leaving.iter().enumerate() {
            let mut end = ends[step];
            for &distance in distances {
                places[distance] = end;
                end += input(distance).len() * width(step);
            }
            ends.push(end);
        }
        let (memory, mut has_sum) =
            (Workspace::new(ends[leaving.len()]), vec![false; pattern.size]);
        let place = |distance: usize, at: usize, len: usize, width: usize| {
            memory.buffer().part(places[distance] + at * width, len * width)
        };
        for (step, distances) in leaving[..pattern.steps].iter().enumerate() {
            for &distance in distances {
                let (input, is_ready) = (input(distance), has_sum[distance]);
                let target = place(distance, 0, input.len(), width(step));
                if !is_ready && width(step) == 1 {
                    copier.copy(target, input).await;
                } else if !is_ready {
                    copier.count(target.len()).await;
                    sums.partial(target, &[input]);
                }
            }
            // What arrives has come one skip nearer.
            let nearer = |nth: usize| distances[nth] - pattern.skip(step);
            let starts =
                starts((0..distances.len()).map(|nth| input(nearer(nth)).len() * width(step)));
            let add = &mut |at, fragment: Buffer<'_>| {
                for (nth, at, theirs) in pieces(&starts, at, fragment) {
                    let (distance, at, len) =
                        (nearer(nth), at / width(step), theirs.len() / width(step));
                    let sum = place(distance, at, len, sums.width);
                    let mine = if has_sum[distance] { sum } else { input(distance).part(at, len) };
                    match step + 1 == pattern.steps {
                        true => sums.total(output.part(offset + at, len), &[theirs, mine]),
                        false => sums.partial(sum, &[theirs, mine]),
                    }
                }
            };
            let outgoing = memory.buffer().part(ends[step], ends[step + 1] - ends[step]);
            exchanges.exchange(outgoing, Sink::Consume(starts[distances.len()], add)).await?;
            (0..distances.len()).for_each(|nth| has_sum[nearer(nth)] = true);
        }
    }
    Continue(())
}
