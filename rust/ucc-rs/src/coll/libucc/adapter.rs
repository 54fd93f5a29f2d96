//! One step between hosts: by libucc where it is in use and gets the step right, else by ours.

use std::sync::Arc;

use super::OutOfBand;
use super::communicator::Communicator;
use super::library::Library;
use super::reduction::supports;
use crate::base::counter::TrafficCounter;
use crate::base::error::Error;
use crate::call::{Collective, Step};
use crate::coll::internode::subgroup::Subgroup;
use crate::coll::internode::{Fold, bruck};
use crate::memory::buffer::Buffer;
use crate::reduce::op::ReduceOp;
use crate::transport::ucx::tagged::{Channel, Tagged};

/// libucc for one subgroup of ranks. Its team is made when first needed.
pub(crate) struct Libucc {
    library: Arc<Library>,
    traffic: Arc<TrafficCounter>,
    communicator: Option<Communicator>,
}

impl Libucc {
    pub(crate) fn new(library: Arc<Library>, traffic: Arc<TrafficCounter>) -> Self {
        Self { library, traffic, communicator: None }
    }

    /// Whether libucc gets `step` right, once its average is split into a sum and a division.
    pub(crate) fn supports(step: &Step<'_>) -> bool {
        supports(&without_average(step))
    }

    /// Runs a step whose signatures have matched. `longest` is an all-to-all's longest part.
    pub(crate) async fn run(
        &mut self,
        subgroup: Subgroup<'_, impl Tagged>,
        step: &Step<'_>,
        fold: Option<Fold>,
        longest: usize,
    ) -> Result<(), Error> {
        self.traffic.count(step.collective.bytes());
        self.enter(subgroup, &without_average(step), longest).await?;
        let has_result = step.collective.root().is_none_or(|root| root == subgroup.rank);
        if let (Some(ReduceOp::Avg), Some(fold), true) =
            (step.collective.reduce_op(), fold, has_result)
        {
            let sum = step.collective.buffers().1[0];
            sum.reduce(fold.kernel(true), None, [sum].into_iter());
        }
        Ok(())
    }

    async fn enter(
        &mut self,
        subgroup: Subgroup<'_, impl Tagged>,
        step: &Step<'_>,
        longest: usize,
    ) -> Result<(), Error> {
        let communicator = match &mut self.communicator {
            Some(communicator) => communicator,
            none => none.insert(Communicator::create(self.library.clone(), &subgroup).await?),
        };
        communicator.run(step, longest).await
    }
}

fn without_average<'a>(step: &Step<'a>) -> Step<'a> {
    let mut step = step.clone();
    if let Collective::AllReduce { op, .. }
    | Collective::Reduce { op, .. }
    | Collective::ReduceScatter { op, .. } = &mut step.collective
        && *op == ReduceOp::Avg
    {
        *op = ReduceOp::Sum;
    }
    step
}

impl<W: Tagged> OutOfBand for Subgroup<'_, W> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    async fn all_gather(&self, mine: Buffer<'_>, all: Buffer<'_>) {
        let subgroup = Subgroup { channel: Channel::Signatures, ..*self };
        bruck::all_gather(subgroup, mine, move |rank| all.part(rank * mine.len(), mine.len()))
            .await;
    }
}
