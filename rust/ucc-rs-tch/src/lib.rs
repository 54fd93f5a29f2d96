//! The collectives of [`ucc_rs`] on [`tch::Tensor`].
//!
//! A tensor may have any strides, and hold integers or floats. One on a GPU is copied through the
//! CPU. Autograd does not see the calls. `examples/data_parallel.rs` trains a model with them.

mod dense;

use dense::{Dense, with_element};
use tch::{TchError, Tensor};
pub use ucc_rs;
use ucc_rs::{Group, ReduceOp};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The group has failed, or has refused an argument.
    #[error(transparent)]
    Group(#[from] ucc_rs::Error),
    /// PyTorch could not make or store a tensor.
    #[error(transparent)]
    Torch(#[from] TchError),
}

/// A [`Group`] whose calls take tensors. Each does what the group's call of that name does.
#[derive(Debug)]
pub struct TensorGroup(Group);

impl From<Group> for TensorGroup {
    fn from(group: Group) -> Self {
        Self(group)
    }
}

impl TensorGroup {
    /// The group itself, for its rank, its size and its barrier.
    pub fn group(&self) -> &Group {
        &self.0
    }

    /// Replaces every rank's `tensor` with the reduction of all.
    pub fn all_reduce(&self, tensor: &mut Tensor, op: ReduceOp) -> Result<(), Error> {
        let mut data = self.check("all_reduce", Dense::of_output(tensor))?;
        with_element!(data, T => self.0.all_reduce(data.values_mut::<T>(), op))?;
        data.store(tensor)
    }

    /// Replaces the `tensor` of rank `root` with the reduction of all.
    pub fn reduce(&self, tensor: &mut Tensor, op: ReduceOp, root: usize) -> Result<(), Error> {
        let mut data = self.check("reduce", Dense::of_output(tensor))?;
        with_element!(data, T => self.0.reduce(data.values_mut::<T>(), op, root))?;
        data.store(tensor)
    }

    /// Copies the `tensor` of rank `root` into every other rank's.
    pub fn broadcast(&self, tensor: &mut Tensor, root: usize) -> Result<(), Error> {
        let mut data = self.check("broadcast", Dense::of_output(tensor))?;
        with_element!(data, T => self.0.broadcast(data.values_mut::<T>(), root))?;
        data.store(tensor)
    }

    /// All ranks' tensors, stacked along a new first dimension.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor, Error> {
        let input = self.check("all_gather", Dense::of(tensor))?;
        let mut output = self.check("all_gather", input.with_shape(&self.stacked(tensor)))?;
        with_element!(input, T => self.0.all_gather(input.values::<T>(), output.values_mut()))?;
        output.on_device_of(tensor)
    }

    /// On rank `root`, all ranks' tensors, stacked along a new first dimension.
    pub fn gather(&self, tensor: &Tensor, root: usize) -> Result<Option<Tensor>, Error> {
        let (input, is_root) = (self.check("gather", Dense::of(tensor))?, self.0.rank() == root);
        let shape = if is_root { self.stacked(tensor) } else { vec![0] };
        let mut output = self.check("gather", input.with_shape(&shape))?;
        with_element!(input, T => self.0.gather(input.values::<T>(), output.values_mut(), root))?;
        is_root.then(|| output.on_device_of(tensor)).transpose()
    }

    /// This rank's rows of the `tensor` of rank `root`. Elsewhere only its shape and kind count.
    pub fn scatter(&self, tensor: &Tensor, root: usize) -> Result<Tensor, Error> {
        let input = self.check("scatter", Dense::of(tensor))?;
        let mut output = self.check("scatter", input.part(self.0.size()))?;
        with_element!(input, T => self.0.scatter(input.values::<T>(), output.values_mut(), root))?;
        output.on_device_of(tensor)
    }

    /// This rank's rows of the reduction of all tensors, whose rows divide evenly among the ranks.
    pub fn reduce_scatter(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor, Error> {
        let input = self.check("reduce_scatter", Dense::of(tensor))?;
        let mut output = self.check("reduce_scatter", input.part(self.0.size()))?;
        let group = &self.0;
        with_element!(input, T => group.reduce_scatter(input.values::<T>(), output.values_mut(), op))?;
        output.on_device_of(tensor)
    }

    /// This rank's rows of each rank's tensor, joined in rank order.
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Tensor, Error> {
        let input = self.check("all_to_all", Dense::of(tensor))?;
        let output = input.rows_each(self.0.size()).and_then(|_| input.with_shape(&tensor.size()));
        let mut output = self.check("all_to_all", output)?;
        with_element!(input, T => self.0.all_to_all(input.values::<T>(), output.values_mut()))?;
        output.on_device_of(tensor)
    }

    /// Sends `tensor` to `peer`.
    pub fn send(&self, tensor: &Tensor, peer: usize, tag: u32) -> Result<(), Error> {
        let data = Dense::of(tensor)?;
        Ok(with_element!(data, T => self.0.send(data.values::<T>(), peer, tag))?)
    }

    /// Fills `tensor` with a message of its size from `peer`.
    pub fn recv(&self, tensor: &mut Tensor, peer: usize, tag: u32) -> Result<(), Error> {
        let mut data = Dense::of_output(tensor)?;
        with_element!(data, T => self.0.recv(data.values_mut::<T>(), peer, tag))?;
        data.store(tensor)
    }

    fn stacked(&self, tensor: &Tensor) -> Vec<i64> {
        [vec![self.0.size() as i64], tensor.size()].concat()
    }

    /// Reports a bad argument through the group, so that the other ranks do not wait for this call.
    fn check(&self, name: &'static str, made: Result<Dense, TchError>) -> Result<Dense, Error> {
        made.map_err(|error| self.0.refuse(name, &error.to_string()).into())
    }
}
