"""Several ways to train the same model, which must all give the same losses."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

from .model import Batch, loss_of, make_model

# Trains on one whole batch, and returns this rank's share of the loss. The shares add up to it.
Step = Callable[[Batch], float]

_MICROBATCHES = 4


def single_process() -> Step:
    return _step_on_batch_slice(make_model(), rank=0, ranks=1)


def data_parallel(group: dist.ProcessGroup) -> Step:
    model = DistributedDataParallel(make_model(), process_group=group)
    return _step_on_batch_slice(model, group.rank(), group.size())


def data_parallel_shared(group: dist.ProcessGroup) -> Step:
    """DDP allocates its buckets through the backend, if that has an allocator."""
    # Left set, since DDP makes its buckets again after the first step.
    os.environ["DDP_DISABLE_COMM_MEM"] = "0"
    return data_parallel(group)


def fully_sharded_shared(group: dist.ProcessGroup) -> Step:
    model, mesh = make_model(), DeviceMesh.from_group(group, "cpu")
    for module in [*model, model]:
        fully_shard(module, mesh=mesh).set_allocate_memory_from_process_group_for_comm(True)
    return _step_on_batch_slice(model, group.rank(), group.size())


def pipeline(group: dist.ProcessGroup) -> Step:
    half = make_model()[group.rank()]
    stage = PipelineStage(half, group.rank(), group.size(), torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, _MICROBATCHES, loss_fn=loss_of)
    optimizer = _optimizer(half)

    def step(batch: Batch) -> float:
        tokens, targets = batch
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(tokens)
        else:
            schedule.step(target=targets, losses=losses)
        optimizer.step()
        return sum(loss.item() for loss in losses) / _MICROBATCHES

    return step


def _step_on_batch_slice(model: nn.Module, rank: int, ranks: int) -> Step:
    optimizer = _optimizer(model)

    def step(batch: Batch) -> float:
        tokens, targets = (tensor.chunk(ranks)[rank] for tensor in batch)
        optimizer.zero_grad()
        loss = loss_of(model(tokens), targets)
        loss.backward()
        optimizer.step()
        return loss.item() / ranks

    return step


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # Not Adam, which ignores the scale of a gradient and so would hide a wrong average.
    return torch.optim.SGD(model.parameters(), lr=0.1)
