"""A tensor in any form gives the result of a dense copy, and nothing beside it changes."""

import pytest
import torch
import torch.distributed as dist

from harness.calls import Case, check
from harness.layouts import LAYOUTS, Watched
from harness.operations import NEED_A_DIMENSION, OPERATIONS
from harness.placement import EACH_MEMORY

WITH_TENSORS = [name for name in OPERATIONS if name != "barrier"]

pytestmark = pytest.mark.ranks(1, 3)


@pytest.mark.parametrize("operation", WITH_TENSORS)
def test_every_layout(world, operation):
    @world.run
    def _(rank, size):
        for layout in LAYOUTS:
            for style in ("blocking", "future"):
                case = Case(operation, (4, 3, 2, 5), input_layout=layout, output_layout=layout)
                check(case, style=style)


@pytest.mark.every_device
@pytest.mark.only("1ranks", *EACH_MEMORY)
@pytest.mark.parametrize("operation", WITH_TENSORS)
def test_ranks_and_arguments_may_differ_in_layout(world, operation):
    @world.run
    def _(rank, size):
        for shift in range(len(LAYOUTS)):
            layouts = {
                "input_layout": LAYOUTS[(shift + rank) % len(LAYOUTS)],
                "output_layout": LAYOUTS[(shift + 2 * rank + 3) % len(LAYOUTS)],
            }
            check(Case(operation, (40, 3, 20, 5), root=shift, **layouts), style="wait")


@pytest.mark.every_device
@pytest.mark.parametrize("operation", WITH_TENSORS)
def test_empty_tensors(world, operation):
    @world.run
    def _(rank, size):
        for shape in [(0,), (0, 3), (3, 0)]:
            for style in ("blocking", "future"):
                check(Case(operation, shape), style=style)


@pytest.mark.parametrize(
    "operation", [name for name in WITH_TENSORS if name not in NEED_A_DIMENSION]
)
def test_zero_dimensional_tensors(world, operation):
    world.run(lambda rank, size: check(Case(operation, ())))


def test_calls_work_inside_inference_mode(world):
    @world.run
    def _(rank, size):
        with torch.inference_mode():
            tensor = torch.full((300, 200), rank + 1.0).t()[::2]
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert tensor.eq(sum(range(1, size + 1))).all()


def test_a_strided_parameter_stays_a_leaf(world):
    @world.run
    def _(rank, size):
        parameter = torch.nn.Parameter(torch.full((3, 4), rank + 1.0).t())
        dist.all_reduce(parameter)
        assert parameter.eq(sum(range(1, size + 1))).all()
        assert parameter.is_leaf
        assert parameter.requires_grad


def test_an_expanded_view_is_a_valid_input(world):
    @world.run
    def _(rank, size):
        gathered = torch.empty(size, 4, 3)
        dist.all_gather_into_tensor(gathered, torch.tensor(float(rank)).expand(4, 3))
        assert torch.equal(gathered, torch.arange(float(size)).view(-1, 1, 1).expand(-1, 4, 3))


def test_lazily_conjugated_and_negated_views_give_their_values(world):
    @world.run
    def _(rank, size):
        total = sum(range(1, size + 1))
        conjugated = torch.full((5,), (rank + 1) * (1 + 2j))
        conjugated = conjugated.conj().resolve_conj() if rank == 1 else conjugated.conj()
        dist.reduce(conjugated, 0)
        assert conjugated.eq((total if rank == 0 else rank + 1) * (1 - 2j)).all()

        negated = torch.full((1,), (rank + 1) * 1j).conj().imag
        assert negated.is_neg()
        gathered = torch.empty(size)
        dist.all_gather_into_tensor(gathered, negated)
        assert gathered.tolist() == [-1.0 - peer for peer in range(size)]
        dist.all_reduce(negated)
        assert negated.item() == -total


@pytest.mark.parametrize("layout", ["dense", "transposed", "every_other"])
def test_chained_async_calls_on_one_tensor_see_each_others_results(world, layout):
    @world.run
    def _(rank, size):
        base = torch.arange(60_000.0).view(300, 200) % 100
        watched = Watched(base + rank, layout)
        gathered = Watched(torch.zeros(size, 300, 200), layout)
        works = [
            dist.all_reduce(watched.tensor, async_op=True),
            dist.all_reduce(watched.tensor, dist._make_nccl_premul_sum(2.0), async_op=True),
            dist.reduce(watched.tensor, size - 1, async_op=True),
            dist.broadcast(watched.tensor, size - 1, async_op=True),
            dist.all_gather_into_tensor(gathered.tensor, watched.tensor, async_op=True),
        ]
        works[-1].wait()
        expected = (base * size + sum(range(size))) * 2 * size * size
        watched.assert_holds(expected)
        gathered.assert_holds(expected.expand(size, -1, -1))
        assert all(work.is_completed() for work in works)
