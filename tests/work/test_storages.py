"""A storage cannot lose its memory while a call has its address."""

import pytest
import torch
import torch.distributed as dist

from harness import device
from harness.errors import raises_naming
from harness.rank import reach, wait_for

COUNT = 100_000
CALLS = {
    "all_reduce": (lambda tensor, rank: dist.all_reduce(tensor, async_op=True), 3),
    "irecv": (lambda tensor, rank: (dist.isend if rank else dist.irecv)(tensor, 1 - rank), 2),
}


def filled(value):
    return torch.full((COUNT,), float(value)).to(device.mine())


@pytest.mark.every_device
@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", CALLS)
def test_resizing_under_a_pending_call_raises_and_the_call_goes_on(world, call):
    start, expected = CALLS[call]

    @world.run
    def _(rank, size):
        tensor = filled(rank + 1)
        if rank == 1:
            wait_for("refused")
        work = start(tensor, rank)
        if rank == 0:
            with raises_naming(RuntimeError, "not resizable"):
                tensor.untyped_storage().resize_(0)
            reach("refused")
        work.wait()
        assert tensor.cpu().eq(expected).all()
        tensor.untyped_storage().resize_(0)


@pytest.mark.ranks(2)
def test_a_storage_is_held_until_the_last_of_its_calls_has_ended(world):
    @world.run
    def _(rank, size):
        tensor = filled(rank)
        first, second = tensor.chunk(2)
        if rank == 1:
            dist.send(first, 0)
            wait_for("refused")
            return dist.send(second, 0)
        works = [dist.irecv(half, 1) for half in (first, second)]
        works[0].wait()
        with raises_naming(RuntimeError, "not resizable"):
            tensor.resize_(2 * COUNT)
        reach("refused")
        works[1].wait()
        assert tensor.resize_(2 * COUNT)[:COUNT].eq(1).all()


@pytest.mark.ranks(2)
def test_a_receive_whose_storage_was_given_other_memory_raises(world):
    @world.run
    def _(rank, size):
        tensor = filled(rank)
        if rank == 1:
            wait_for("moved")
            return dist.send(tensor, 0)
        work = dist.irecv(tensor, 1)
        # Writing to a tensor that has a lazy copy moves it, and leaves its memory to the copy.
        copy = torch._lazy_clone(tensor)
        tensor.add_(5)
        reach("moved")
        with raises_naming(dist.DistBackendError, "storage", "other memory"):
            work.wait()
        del copy
