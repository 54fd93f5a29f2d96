//! Runs a team's steps between hosts by libucc, in place of our algorithms.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Weak};

use super::OutOfBand;
use super::communicator::Communicator;
use super::library::Library;
use crate::base::counter::TrafficCounter;
use crate::base::error::Result;
use crate::call::lower::Lowered;
use crate::memory::bounce::BounceBuffer;
use crate::reduce::op::ReduceOp;

pub(crate) struct Libucc {
    library: Arc<Library>,
    traffic: Arc<TrafficCounter>,
    /// By their size: one for all ranks, and one for this rank's counterparts on the other hosts.
    /// Each is made when first needed.
    communicators: BTreeMap<usize, Communicator>,
    workspaces: Vec<Weak<BounceBuffer>>,
}

impl Libucc {
    pub(crate) fn new(library: Arc<Library>, traffic: Arc<TrafficCounter>) -> Self {
        Self { library, traffic, communicators: BTreeMap::new(), workspaces: Vec::new() }
    }

    /// A step that lies in this memory of the engine's own will run there, and not on a copy.
    pub(crate) fn add_workspace(&mut self, memory: &Arc<BounceBuffer>) {
        self.workspaces.retain(|earlier| earlier.strong_count() > 0);
        self.workspaces.push(Arc::downgrade(memory));
    }

    /// Runs a step whose signatures have matched. `longest` is an all-to-all's longest part.
    pub(crate) async fn run(
        &mut self,
        group: &impl OutOfBand,
        step: &Lowered<'_>,
        longest: usize,
    ) -> Result<()> {
        self.traffic.count(step.bytes());
        let communicator = match self.communicators.entry(group.size()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Communicator::create(self.library.clone(), group).await?)
            }
        };
        let workspaces = Vec::from_iter(self.workspaces.iter().filter_map(Weak::upgrade));
        communicator.run(step, longest, &workspaces).await?;
        // libucc has only added the terms.
        if step.op == Some(ReduceOp::Avg) {
            step.output().reduce(step.kernel(), None, [step.output()].into_iter());
        }
        Ok(())
    }
}
