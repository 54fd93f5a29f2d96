"""Data-parallel training equals a single process that sees every rank's data."""

import os
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import ucc_rs
from harness.training import (
    STEPS,
    WIDTH,
    assert_same_parameters,
    batch,
    loss_of,
    new_model,
    sgd,
    train,
)

pytestmark = pytest.mark.ranks(3)

# Small enough that each layer gets a bucket of its own.
TINY_BUCKETS = {"bucket_cap_mb": 1e-4}


def mean_over_ranks(loss):
    return lambda model, step, *ranks: sum(loss(model, step, rank) for rank in ranks) / len(ranks)


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True, **TINY_BUCKETS}, {"static_graph": True}],
    ids=["plain", "bucket_views", "static_graph"],
)
def test_ddp(world, options):
    @world.run
    def _(rank, size):
        model = new_model()
        with torch.no_grad():
            # DDP must replace these with rank 0's.
            model[0][0].weight += rank
        trained = train(DistributedDataParallel(model, **options), rank)
        assert_same_parameters(trained, train(new_model(), *range(size)))


def test_buffers_follow_rank_0(world):
    def with_batch_norm():
        return new_model().insert(0, nn.BatchNorm1d(WIDTH, dtype=torch.float64))

    @world.run
    def _(rank, size):
        model = train(DistributedDataParallel(with_batch_norm()), rank)
        reference = train(with_batch_norm(), *range(size), loss=mean_over_ranks(loss_of))
        assert_same_parameters(model, reference)
        # The next forward pass broadcasts the statistics that rank 0 gathered from its inputs.
        loss_of(model.eval(), 0, rank).backward()
        of_rank_0 = train(with_batch_norm(), 0)
        for mine, expected in zip(model.buffers(), of_rank_0.buffers(), strict=True):
            torch.testing.assert_close(mine, expected, rtol=0, atol=1e-12)


def test_no_sync_accumulates_gradients(world):
    def accumulate(model, step, *ranks):
        with getattr(model, "no_sync", nullcontext)():
            loss_of(model, step + 100, *ranks).backward()
        return loss_of(model, step, *ranks)

    @world.run
    def _(rank, size):
        model = train(DistributedDataParallel(new_model()), rank, loss=accumulate)
        assert_same_parameters(model, train(new_model(), *range(size), loss=accumulate))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = new_model(layers=5)

    def forward(self, inputs, branch):
        return self.branches[branch](inputs)


def test_unused_parameters(world):
    def branch_loss(model, step, rank):
        inputs, targets = batch(step, rank)
        return (model(inputs, (step + rank) % 4) - targets).square().mean()

    @world.run
    def _(rank, size):
        model = DistributedDataParallel(Branches(), find_unused_parameters=True)
        reference = train(Branches(), *range(size), loss=mean_over_ranks(branch_loss))
        assert_same_parameters(train(model, rank, loss=branch_loss), reference)


def test_join_with_uneven_inputs(world):
    def of_active_ranks(model, step, *ranks):
        return sum(loss_of(model, step, rank) for rank in ranks if step < 2 + rank) / len(ranks)

    @world.run
    def _(rank, size):
        model = DistributedDataParallel(new_model())
        with Join([model]):
            train(model, rank, steps=range(2 + rank))
        reference = train(new_model(), *range(size), steps=range(size + 1), loss=of_active_ranks)
        assert_same_parameters(model, reference)


@pytest.mark.parametrize(
    ("hook", "tolerance"),
    [("allreduce_hook", 1e-12), ("fp16_compress_hook", 2e-4), ("bf16_compress_hook", 2e-3)],
)
def test_communication_hooks(world, hook, tolerance):
    @world.run
    def _(rank, size):
        model = DistributedDataParallel(new_model(), **TINY_BUCKETS)
        function = getattr(default_hooks, hook)
        # DDP refuses PyTorch's bfloat16 hook by its name on a machine with no NCCL device.
        model.register_comm_hook(None, lambda state, bucket: function(state, bucket))
        assert_same_parameters(train(model, rank), train(new_model(), *range(size)), tolerance)


def test_power_sgd_with_several_buckets(world):
    # Each layer's gradient is an outer product with one vector that all ranks share. The mean has
    # rank 1, so PowerSGD's approximation of it is exact.
    class Parallel(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.ModuleList(nn.Linear(WIDTH, 64, bias=False) for _ in range(4))

        def forward(self, inputs):
            return sum((index + 1) * layer(inputs) for index, layer in enumerate(self.layers))

    def rank_one_loss(model, step, *ranks):
        return (model(batch(step, *ranks)[0]) * torch.linspace(-1, 2, 64)).mean()

    @world.run
    def _(rank, size):
        model = DistributedDataParallel(Parallel().double(), **TINY_BUCKETS)
        state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, rank, steps=range(6), loss=rank_one_loss)
        assert len(state.p_memory_dict) > 1
        reference = train(Parallel().double(), *range(size), steps=range(6), loss=rank_one_loss)
        assert_same_parameters(model, reference, 1e-9)


def test_sparse_embeddings(world):
    def with_embedding(sparse):
        model = new_model()
        return model.insert(0, nn.Embedding(20, WIDTH, sparse=sparse, dtype=torch.float64))

    def lookup_loss(model, step, *ranks):
        inputs, targets = batch(step, *ranks)
        return (model((inputs[:, 0].abs() * 9).long() % 20) - targets).square().mean()

    @world.run
    def _(rank, size):
        model = train(DistributedDataParallel(with_embedding(True)), rank, loss=lookup_loss)
        assert model.module[0].weight.grad.is_sparse
        assert_same_parameters(model, train(with_embedding(False), *range(size), loss=lookup_loss))


@pytest.mark.parametrize("bucket_views", [False, True])
def test_zero_redundancy_optimizer(world, bucket_views):
    @world.run
    def _(rank, size):
        model, reference = DistributedDataParallel(new_model()), new_model()
        sharded = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.Adam, parameters_as_bucket_view=bucket_views, lr=0.01
        )
        whole = torch.optim.Adam(reference.parameters(), lr=0.01)
        train(model, rank, optimizer=sharded)
        assert_same_parameters(model, train(reference, *range(size), optimizer=whole))
        sharded.consolidate_state_dict(to=1)
        if rank == 1:
            torch.testing.assert_close(sharded.state_dict()["state"], whole.state_dict()["state"])


def test_hugging_face_accelerate(fresh):
    def accelerated(rank, size):
        from accelerate import Accelerator

        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(size),
            LOCAL_WORLD_SIZE=str(size),
            MASTER_ADDR="127.0.0.1",
        )
        accelerator = Accelerator(cpu=True)
        assert accelerator.num_processes == size
        model = new_model()
        model, optimizer = accelerator.prepare(model, sgd(model))
        for step in range(STEPS):
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, step, rank))
            optimizer.step()
        accelerator.wait_for_everyone()
        assert_same_parameters(model, train(new_model(), *range(size)))
        assert accelerator.gather(torch.tensor([rank])).tolist() == list(range(size))
        assert ucc_rs.describe()["routes"]["shm"]["calls"] > STEPS

    fresh(2).run(accelerated)
