//! One step between hosts: by libucc where it is in use and gets the step right, else by ours.

use std::sync::Arc;

use crate::across::{self, Channel, Circle, Fold, Wire};
use crate::libucc::{self, Communicator, Library, OutOfBand};

use crate::team::Meter;
use crate::{Buffer, Collective, Error, ReduceOp, Step};

/// libucc for one circle of ranks. Its team is made when first needed.
pub(crate) struct Libucc {
    library: Arc<Library>,
    meter: Arc<Meter>,
    communicator: Option<Communicator>,
}

impl Libucc {
    pub(crate) fn new(library: Arc<Library>, meter: Arc<Meter>) -> Self {
        Self { library, meter, communicator: None }
    }

    /// Whether libucc gets `step` right, once its average is split into a sum and a division.
    pub(super) fn supports(step: &Step) -> bool {
        libucc::supports(&without_average(step))
    }

    /// Runs a step whose signatures have matched. `longest` is an all-to-all's longest part.
    pub(super) async fn run(
        &mut self,
        circle: Circle<'_, impl Wire>,
        step: &Step,
        fold: Option<Fold>,
        longest: usize,
    ) -> Result<(), Error> {
        self.meter.count(step.collective.bytes());
        self.enter(circle, &without_average(step), longest).await?;
        let has_result = step.collective.root().is_none_or(|root| root == circle.rank);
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
        circle: Circle<'_, impl Wire>,
        step: &Step,
        longest: usize,
    ) -> Result<(), Error> {
        let communicator = match &mut self.communicator {
            Some(communicator) => communicator,
            none => none.insert(Communicator::create(self.library.clone(), &circle).await?),
        };
        communicator.run(step, longest).await
    }
}

fn without_average(step: &Step) -> Step {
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

impl<W: Wire> OutOfBand for Circle<'_, W> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    async fn all_gather(&self, mine: Buffer, all: Buffer) {
        let circle = Circle { channel: Channel::Signatures, ..*self };
        across::all_gather_short(circle, mine, move |rank| all.part(rank * mine.len(), mine.len()))
            .await;
    }
}
