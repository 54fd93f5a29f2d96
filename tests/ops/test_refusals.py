"""Calls that have no right answer raise before any data is sent, and name the argument."""

import pytest
import torch
import torch.distributed as dist
from torch import ones

import ucc_rs
from harness.calls import check_usable, reduce_op
from harness.errors import blames, raises_naming
from harness.model import OPS_OF, REDUCE_OPS, dtype_name
from harness.rank import meet

SIZE = 3


def parts(length=SIZE, count=4):
    return [ones(count) for _ in range(length)]


def expanded(count=4):
    return ones(1).expand(count)


def cpu_backend():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


# Each mistake, for a group of SIZE ranks, and what its error must name.
MISTAKES = {
    "expanded_tensor": (lambda: dist.all_reduce(expanded()), "tensor"),
    "overlapping_windows": (lambda: dist.all_reduce(ones(6).unfold(0, 3, 1)), "tensor"),
    "expanded_output": (lambda: dist.all_gather_into_tensor(expanded(12), ones(4)), "output"),
    "expanded_list_entry": (
        lambda: dist.all_gather([*parts(2), expanded()], ones(4)),
        "tensor_list",
    ),
    "short_tensor_list": (lambda: dist.all_gather(parts(2), ones(4)), "tensor_list"),
    "long_input_list": (lambda: dist.reduce_scatter(ones(4), parts(4)), "input_list"),
    "short_exchange_list": (lambda: dist.all_to_all(parts(2), parts()), "output_tensor_list"),
    "own_entry_differs": (lambda: dist.all_gather(parts(count=5), ones(4)), "tensor_list"),
    "small_output": (lambda: dist.all_gather_into_tensor(ones(11), ones(4)), "output"),
    "large_input": (lambda: dist.reduce_scatter_tensor(ones(4), ones(13)), "input"),
    "output_dtype": (lambda: dist.all_gather_into_tensor(ones(12).int(), ones(4)), "output"),
    "indivisible_rows": (lambda: dist.all_to_all_single(ones(4), ones(4)), "input|output"),
    "input_splits": (
        lambda: dist.all_to_all_single(ones(6), ones(6), [2, 2, 2], [2, 2, 1]),
        "input_split_sizes",
    ),
    "output_splits": (
        lambda: dist.all_to_all_single(ones(6), ones(6), [3, 3], [2, 2, 2]),
        "output_split_sizes",
    ),
    "negative_split": (
        lambda: dist.all_to_all_single(ones(6), ones(6), [2, 2, 2], [2, 5, -1]),
        "input_split_sizes",
    ),
    "broadcast_root": (lambda: dist.broadcast(ones(4), group_src=SIZE), "src|root"),
    "reduce_root": (lambda: dist.reduce(ones(4), group_dst=-1), "dst|root"),
    "gather_root": (lambda: dist.gather(ones(4), group_dst=SIZE), "dst|root"),
    "scatter_root": (lambda: dist.scatter(ones(4), group_src=SIZE), "src|root"),
    "band_on_floats": (lambda: dist.all_reduce(ones(4), dist.ReduceOp.BAND), "BAND"),
    "last_of_coalesced": (lambda: dist.all_reduce_coalesced([ones(4), expanded()]), "tensors?"),
    "sparse_max": (lambda: dist.all_reduce(ones(4).to_sparse(), dist.ReduceOp.MAX), "MAX|SUM"),
    "another_device": (lambda: cpu_backend().allreduce([ones(4, device="meta")]), "meta"),
}

POINT_TO_POINT_MISTAKES = {
    "expanded_receive": (lambda: dist.irecv(expanded(), 0), "tensor"),
    "destination": (lambda: dist.isend(ones(4), group_dst=SIZE), "dst|destination"),
    "source": (lambda: dist.irecv(ones(4), group_src=SIZE), "src|source"),
    "negative_tag": (lambda: dist.isend(ones(4), 0, tag=-1), "tag"),
}


def bytes_carried():
    # UCX's count includes signatures, which a refused call still exchanges.
    routes = ucc_rs.describe()["routes"]
    return sum(route["bytes"] for name, route in routes.items() if name != "ucx")


@pytest.mark.ranks(SIZE)
@pytest.mark.parametrize("mistake", [*MISTAKES, *POINT_TO_POINT_MISTAKES])
def test_a_mistake_of_every_rank_leaves_the_group_usable(world, mistake):
    call, argument = (MISTAKES | POINT_TO_POINT_MISTAKES)[mistake]

    @world.run
    def _(rank, size):
        before = bytes_carried()
        for _ in range(3):
            with raises_naming(ValueError, argument):
                call()
        assert bytes_carried() == before
        check_usable()


@pytest.mark.ranks(SIZE)
def test_many_refusals_in_a_row_leave_the_group_usable(world):
    @world.run
    def _(rank, size):
        # Rank 0 runs far ahead of the others.
        if rank != 0:
            meet("ahead")
        for _ in range(300):
            with raises_naming(ValueError, "BAND"):
                dist.all_reduce(ones(4), dist.ReduceOp.BAND)
        if rank == 0:
            meet("ahead")
        check_usable()


@pytest.mark.ranks(SIZE)
@pytest.mark.parametrize("dtype", [*OPS_OF, torch.bits16], ids=dtype_name)
def test_a_reduce_op_that_the_dtype_lacks_is_refused(world, dtype):
    @world.run
    def _(rank, size):
        for op in REDUCE_OPS:
            if op not in OPS_OF.get(dtype, []):
                with raises_naming(ValueError, op, f"(?i:{dtype_name(dtype)})"):
                    dist.reduce(torch.empty(4, dtype=dtype), 0, reduce_op(op, rank))
        check_usable()


@pytest.mark.parametrize("mistake", ["expanded_tensor", "band_on_floats", "short_tensor_list"])
@pytest.mark.parametrize("goes_on", [True, False], ids=["calls_again", "stays_idle"])
def test_a_mistake_of_one_rank_raises_on_the_others(fresh, mistake, goes_on):
    call, argument = MISTAKES[mistake]

    def err_on_rank_1(rank, size):
        tensor = ones(4)
        if rank == 1:
            with raises_naming(ValueError, argument):
                call()
        if rank != 1 or goes_on:
            # On rank 1 this is the next call, which looks just like the others' current one.
            with blames(1):
                dist.all_reduce(tensor)
        meet("raised")

    fresh(SIZE).run(err_on_rank_1, seconds=20)


@pytest.mark.parametrize("operation", ["gather", "scatter"])
def test_a_wrong_list_on_the_root_raises_on_the_others(fresh, operation):
    def err_on_the_root(rank, size):
        call = getattr(dist, operation)
        if rank == 0:
            with raises_naming(ValueError, f"{operation}_list"):
                call(ones(4), parts(2), 0)
        else:
            with blames(0, operation):
                call(ones(4), None, 0)
        meet("raised")

    fresh(SIZE).run(err_on_the_root, seconds=20)


@pytest.mark.ranks(SIZE)
def test_a_refused_batch_leaves_the_group_usable(world):
    @world.run
    def _(rank, size):
        after, before = (rank + 1) % size, (rank - 1) % size
        send = dist.P2POp(dist.isend, torch.full((4,), float(rank)), after)
        with raises_naming(ValueError, "tensor"):
            dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, expanded(), before)])
        check_usable()
        # The send came before the refused receive, and stands.
        received = torch.empty(4)
        dist.recv(received, before)
        assert received.eq(before).all()
