"""Training with a sharded or pipelined model equals a single process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

from harness.training import (
    ROWS_PER_RANK,
    STEPS,
    WIDTH,
    assert_same_parameters,
    batch,
    loss_of,
    new_model,
    sgd,
    train,
)


def sharded(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


@pytest.mark.ranks(2, 3)
def test_fsdp2(world):
    @world.run
    def _(rank, size):
        model = train(sharded(new_model()), rank)
        assert_same_parameters(model, train(new_model(), *range(size)))


@pytest.mark.ranks(3)
def test_fsdp2_with_a_gradient_divide_factor(world):
    def summed_loss(model, step, *ranks):
        return loss_of(model, step, *ranks) * len(ranks) / 8

    @world.run
    def _(rank, size):
        # In float32, FSDP2 applies the factor through PREMUL_SUM.
        model = sharded(new_model(dtype=torch.float32))
        for module in [*model, model]:
            module.set_gradient_divide_factor(8)
        reference = train(new_model(dtype=torch.float32), *range(size), loss=summed_loss)
        assert_same_parameters(train(model, rank), reference, 1e-6)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("reduce_dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-3)], ids=str
)
def test_fsdp2_with_mixed_precision(world, reduce_dtype, tolerance):
    def half_loss(model, step, rank):
        inputs, targets = batch(step, rank, dtype=torch.bfloat16)
        return mse_loss(model(inputs), targets)

    @world.run
    def _(rank, size):
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=reduce_dtype)
        model = train(
            sharded(new_model(dtype=torch.float32), mp_policy=policy), rank, loss=half_loss
        )

        reference = new_model(dtype=torch.float32)
        optimizer = sgd(reference)
        for step in range(STEPS):
            half = copy.deepcopy(reference).bfloat16()
            weights = list(half.parameters())
            of_ranks = [torch.autograd.grad(half_loss(half, step, r), weights) for r in range(size)]
            for parameter, *gradients in zip(reference.parameters(), *of_ranks, strict=True):
                mean = sum(gradient.float() for gradient in gradients) / size
                parameter.grad = mean.to(reduce_dtype).float()
            optimizer.step()
        assert_same_parameters(model, reference, tolerance)


@pytest.mark.ranks(4)
def test_tensor_parallelism_on_a_2_by_2_mesh(world):
    @world.run
    def _(rank, size):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {f"{i}.0": RowwiseParallel() if i % 2 else ColwiseParallel() for i in range(4)}
        model = parallelize_module(new_model(), mesh["tp"], plan)
        fully_shard(model, mesh=mesh["dp"])
        train(model, mesh["dp"].get_local_rank())
        assert_same_parameters(model, train(new_model(), 0, 1))


@pytest.mark.ranks(4)
def test_dtensor_redistributes_between_any_placements(world):
    @world.run
    def _(rank, size):
        mesh = init_device_mesh("cpu", (2, 2))
        whole = torch.arange(35.0).view(7, 5)
        placements = [Shard(0), Shard(1), Replicate()]
        tensor = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        for target in [(first, second) for first in placements for second in placements]:
            tensor = tensor.redistribute(mesh, target)
            assert torch.equal(tensor.full_tensor(), whole)
        partial = tensor.from_local(whole * (rank + 1), mesh, [Partial(), Partial()])
        assert torch.equal(partial.redistribute(mesh, placements[:2]).full_tensor(), whole * 10)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("schedule_name", "stages_per_rank"),
    [("ScheduleGPipe", 1), ("Schedule1F1B", 1), ("ScheduleInterleaved1F1B", 2)],
)
def test_pipelining(world, schedule_name, stages_per_rank):
    @world.run
    def _(rank, size):
        depth, microbatches = size * stages_per_rank, range(8)
        model, mine = new_model(depth), range(rank, depth, size)
        stages = [pipelining.PipelineStage(model[i], i, depth, torch.device("cpu")) for i in mine]
        schedule = getattr(pipelining, schedule_name)(
            stages if stages_per_rank > 1 else stages[0], len(microbatches), loss_fn=mse_loss
        )
        optimizer = sgd(model)
        for step in range(STEPS):
            optimizer.zero_grad()
            inputs, targets = batch(step, *microbatches)
            schedule.step(*[inputs][: rank == 0], target=targets if rank == size - 1 else None)
            optimizer.step()
        reference = train(new_model(depth), *microbatches)
        for index in mine:
            assert_same_parameters(model[index], reference[index])


@pytest.mark.ranks(3)
def test_dlrm_style_uneven_all_to_all(world):
    """Each rank holds one table of its own width, and scores a batch of its own length."""
    widths, rows = [2, 5, 1], [ROWS_PER_RANK, 1, 7]

    def new_parts():
        top = new_model(layers=1)
        return nn.ModuleList(nn.Embedding(11, width).double() for width in widths), top

    def keys(step, table):
        return (torch.arange(sum(rows)) * (table + 2) + step) % 11

    def score(top, features):
        assert features.shape[1] == WIDTH
        return (top(features) - 1).square().sum() / sum(rows)

    @world.run
    def _(rank, size):
        tables, top = new_parts()
        optimizer = sgd(nn.ModuleList([tables, top]))
        sent = [count * widths[rank] for count in rows]
        received = [rows[rank] * width for width in widths]
        for step in range(STEPS):
            optimizer.zero_grad()
            looked_up = tables[rank](keys(step, rank)).flatten()
            exchanged = torch.empty(sum(received), dtype=torch.float64)
            dist.all_to_all_single(exchanged, looked_up, received, sent)
            parts = exchanged.requires_grad_().split(received)
            score(top, torch.cat([part.view(rows[rank], -1) for part in parts], 1)).backward()
            gradient = torch.empty_like(looked_up)
            work = dist.all_to_all_single(gradient, exchanged.grad, sent, received, async_op=True)
            for parameter in top.parameters():
                dist.all_reduce(parameter.grad)
            work.wait()
            looked_up.backward(gradient)
            optimizer.step()

        def whole_loss(model, step):
            return score(model[1], torch.cat([t(keys(step, i)) for i, t in enumerate(model[0])], 1))

        whole_tables, whole_top = train(nn.ModuleList(new_parts()), loss=whole_loss)
        assert_same_parameters(tables[rank], whole_tables[rank])
        assert_same_parameters(top, whole_top)


@pytest.mark.slow
@pytest.mark.parametrize("save", ["save", "async_save"])
def test_training_resumes_from_a_distributed_checkpoint_on_fewer_ranks(fresh, tmp_path, save):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    @fresh(3).run
    def _(rank, size):
        model = sharded(new_model())
        optimizer = sgd(model)
        train(model, rank, optimizer=optimizer)
        saved = getattr(checkpoint, save)(state_of(model, optimizer), checkpoint_id=tmp_path)
        if save == "async_save":
            saved.result()

    @fresh(2).run
    def _(rank, size):
        model = sharded(new_model())
        optimizer = sgd(model)
        state = state_of(model, optimizer)
        checkpoint.load(state, checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, rank, optimizer=optimizer, steps=[STEPS])

        reference = new_model()
        whole = sgd(reference)
        train(reference, 0, 1, 2, optimizer=whole)
        assert_same_parameters(model, train(reference, 0, 1, optimizer=whole, steps=[STEPS]))


@pytest.mark.slow
def test_functional_collectives_under_torch_compile(fresh):
    def compiled_training(rank, size):
        group = dist.group.WORLD

        @torch.compile(fullgraph=True)
        def step(shard, inputs, targets):
            weight = functional.all_gather_tensor(shard, 0, group)
            error = inputs @ weight - targets
            gradient = functional.reduce_scatter_tensor(inputs.t() @ error, "avg", 0, group)
            loss = functional.all_reduce(error.square().sum(), "sum", group)
            swapped = functional.all_to_all_single(inputs, None, None, group)
            return shard - 0.01 * gradient, loss, swapped + 0

        weight = torch.eye(WIDTH, dtype=torch.float64)
        shard = weight.chunk(size)[rank].clone()
        for index in range(STEPS):
            mine = [tensor.clone() for tensor in batch(index, rank)]
            shard, loss, swapped = step(shard, *mine)
            inputs, targets = batch(index, *range(size))
            error = inputs @ weight - targets
            weight = weight - 0.01 * inputs.t() @ error / size
            torch.testing.assert_close(loss, error.square().sum())
            torch.testing.assert_close(shard, weight.chunk(size)[rank])
            assert torch.equal(swapped, inputs.view(size, size, -1, WIDTH)[:, rank].flatten(0, 1))

    fresh(2).run(compiled_training, seconds=240)
