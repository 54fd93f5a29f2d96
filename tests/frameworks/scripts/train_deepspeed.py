"""Trains with DeepSpeed's ZeRO-3, which shards parameters, gradients and optimizer state."""

import deepspeed
import torch
import workload

flags = workload.flag_parser().parse_args()
clock = workload.Clock()
model = workload.perceptron(flags.width)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.Adam(model.parameters()),
    config={
        "train_micro_batch_size_per_gpu": workload.BATCH_SIZE,
        "zero_optimization": {
            "stage": 3,
            # By default, parameters as small as these would stay whole on every rank.
            "stage3_param_persistence_threshold": 0,
            # The default takes 2 GB on each rank.
            "reduce_bucket_size": 5_000_000,
        },
    },
)
for batch in workload.own_batches(flags):
    engine.backward(workload.loss_of(engine, batch))
    engine.step()
    clock.tick()
assert all(parameter.numel() == 0 for parameter in model.parameters()), "they are not sharded"
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    parameters = workload.flattened(model.parameters())
workload.report({"parameters": parameters}, clock)
