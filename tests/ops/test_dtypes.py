"""Every reduce op on every dtype that has it, and moving data of any dtype."""

import pytest
import torch
import torch.distributed as dist

from harness.calls import Case, check
from harness.model import OPS_OF, dtype_name
from harness.operations import REDUCTIONS
from harness.placement import EACH_MEMORY

# A quantized tensor is more than its bytes, and cannot be made as a view of them.
EVERY_DTYPE = sorted(
    {
        value
        for value in vars(torch).values()
        if isinstance(value, torch.dtype) and not dtype_name(value).startswith("q")
    },
    key=str,
)


@pytest.mark.every_device
@pytest.mark.every_cluster
@pytest.mark.only("1ranks", "2ranks", "2+2-native", "3+1-ucc", "1+1+1-ucc", *EACH_MEMORY)
@pytest.mark.parametrize("dtype", OPS_OF, ids=dtype_name)
def test_every_reduce_op(world, dtype):
    @world.run
    def _(rank, size):
        for op in OPS_OF[dtype]:
            for operation in ("all_reduce", "reduce", "reduce_scatter_tensor"):
                for count in (1, 131, 20_011):
                    check(Case(operation, (count,), dtype, op, root=count))


@pytest.mark.every_device
@pytest.mark.only(*EACH_MEMORY)
@pytest.mark.parametrize("operation", REDUCTIONS)
def test_every_reduction_honours_its_op(world, operation):
    @world.run
    def _(rank, size):
        for dtype in (torch.bfloat16, torch.int32, torch.bool, torch.complex64):
            for op in OPS_OF[dtype]:
                check(Case(operation, (67,), dtype, op, root=1))


@pytest.mark.every_device
@pytest.mark.only(*EACH_MEMORY)
@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=dtype_name)
def test_moving_data_keeps_every_bit(world, dtype):
    @world.run
    def _(rank, size):
        for operation in [
            "broadcast",
            "all_gather",
            "all_gather_into_tensor",
            "gather",
            "scatter",
            "all_to_all",
            "all_to_all_single_uneven",
            "send_recv",
        ]:
            for layout in ("dense", "transposed"):
                check(Case(operation, (13, 7), dtype, input_layout=layout, output_layout=layout))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=dtype_name)
def test_premul_sum_takes_a_tensor_factor(world, dtype):
    @world.run
    def _(rank, size):
        factor = torch.tensor([rank + 0.5], dtype=dtype)
        op = dist._make_nccl_premul_sum(factor)
        expected = sum(2 * (peer + 0.5) for peer in range(size))

        tensor = torch.full((100,), 2.0, dtype=dtype)
        dist.all_reduce(tensor, op)
        assert tensor.eq(expected).all()

        parts = torch.full((size, 100), 2.0, dtype=dtype)
        dist.reduce_scatter_tensor(tensor.zero_(), parts, op)
        assert tensor.eq(expected).all()
        assert parts.eq(2).all()
        assert factor.item() == rank + 0.5
