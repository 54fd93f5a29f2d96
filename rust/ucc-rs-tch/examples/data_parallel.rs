//! Trains a small network data-parallel, and checks it against the same training in one process.
//!
//! torchrun --standalone --no-python --nproc-per-node 2 data_parallel FOLDER

use std::error::Error;

use tch::nn::{self, Module, OptimizerConfig};
use tch::{Device, Kind, Reduction, Tensor};
use ucc_rs_tch::TensorGroup;
use ucc_rs_tch::ucc_rs::{FileStore, Group, ReduceOp};

const ROWS_PER_RANK: i64 = 32;
const STEPS: usize = 100;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Trains on `inputs`, with or without a group, and returns the weights.
fn train(inputs: &Tensor, seed: i64, group: Option<&TensorGroup>) -> Result<Tensor> {
    tch::manual_seed(seed);
    let mut store = nn::VarStore::new(Device::Cpu);
    let model = nn::seq()
        .add(nn::linear(store.root() / "in", 4, 16, Default::default()))
        .add_fn(Tensor::tanh)
        .add(nn::linear(store.root() / "out", 16, 1, Default::default()));
    store.double();
    let mut parameters = store.trainable_variables();
    if let Some(group) = group {
        parameters.iter_mut().try_for_each(|parameter| group.broadcast(parameter, 0))?;
    }

    let targets = inputs.sum_dim_intlist(1, true, None).sin();
    let mut optimizer = nn::Sgd::default().build(&store, 0.05)?;
    for _ in 0..STEPS {
        optimizer.zero_grad();
        model.forward(inputs).mse_loss(&targets, Reduction::Mean).backward();
        if let Some(group) = group {
            parameters
                .iter()
                .try_for_each(|each| group.all_reduce(&mut each.grad(), ReduceOp::Avg))?;
        }
        optimizer.step();
    }
    Ok(Tensor::cat(&Vec::from_iter(parameters.iter().map(|each| each.flatten(0, -1))), 0))
}

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).ok_or("name a folder in which the ranks can meet")?;
    let group = TensorGroup::from(Group::builder().join(&FileStore::open(folder)?)?);
    let (rank, size) = (group.group().rank() as i64, group.group().size() as i64);

    tch::manual_seed(0);
    let data = Tensor::randn([size * ROWS_PER_RANK, 4], (Kind::Double, Device::Cpu));
    let mine = data.narrow(0, rank * ROWS_PER_RANK, ROWS_PER_RANK);
    let (together, alone) = (train(&mine, rank, Some(&group))?, train(&data, 0, None)?);

    let gap = (together - alone).abs().max().double_value(&[]);
    println!("rank {rank} of {size}: the weights differ from one process's by at most {gap:.1e}");
    if gap < 1e-12 { Ok(()) } else { Err("the weights do not match".into()) }
}
