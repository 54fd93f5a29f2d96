"""The promised bits of a reduction: rank order, wide accumulation, one rounding."""

import math
import zlib

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import reduce_op
from harness.model import FLOATS, SIGNED, dtype_name, reduced, rough_inputs

pytestmark = pytest.mark.every_cluster


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def all_reduced(tensor, op, group=None):
    result = tensor.clone()
    dist.all_reduce(result, op, group)
    return result


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
def test_floats_are_reduced_in_rank_order_and_rounded_once(world, dtype):
    is_one_host = world.placement.is_one_host

    @world.run
    def _(rank, size):
        group = None
        if not is_one_host:
            group = dist.new_group(pg_options=ucc_rs.Options(deterministic=True))
        for share in (1, 50, 3001, 40_009):
            inputs = rough_inputs(size, share * size, dtype)
            for name in ("SUM", "AVG", "PRODUCT"):
                op, expected = reduce_op(name, rank), reduced(name, inputs)
                assert_identical(all_reduced(inputs[rank], op, group), expected)

                tensor = inputs[rank].clone()
                dist.reduce(tensor, size - 1, op, group)
                assert_identical(tensor, expected if rank == size - 1 else inputs[rank])

                part = torch.empty(share, dtype=dtype)
                dist.reduce_scatter_tensor(part, inputs[rank], op, group)
                assert_identical(part, expected.view(size, share)[rank])
        if group:
            dist.destroy_process_group(group)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
def test_every_rank_gets_the_same_bits(world, dtype):
    def sums(rank, size):
        inputs = [rough_inputs(size, count, dtype)[rank] for count in (7, 3001, 300_007)]
        results = [all_reduced(mine, dist.ReduceOp.SUM) for mine in inputs]
        return tuple(zlib.crc32(result.view(torch.uint8).numpy()) for result in results)

    assert len(set(world.run(sums))) == 1


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_16_bit_sums_are_rounded_once_per_host_and_once_at_the_end(world, dtype):
    hosts = [config.host for config in world.placement.ranks]

    @world.run
    def _(rank, size):
        for share in (5, 3001, 200_003):
            # Whole numbers of this size add exactly in float32, so only the roundings matter.
            generator = torch.Generator().manual_seed(share)
            inputs = torch.randint(-9000, 9000, (size, size * share), generator=generator).to(dtype)
            per_host = [
                inputs[[each == host for each in hosts]].double().sum(0).to(dtype)
                for host in set(hosts)
            ]
            expected = torch.stack(per_host).double().sum(0).to(dtype)
            assert_identical(all_reduced(inputs[rank], dist.ReduceOp.SUM), expected)
            part = torch.empty(share, dtype=dtype)
            dist.reduce_scatter_tensor(part, inputs[rank])
            assert_identical(part, expected.view(size, share)[rank])


@pytest.mark.one_host
@pytest.mark.ranks(3, 4, 7)
@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
def test_an_elements_bits_do_not_depend_on_the_tensors_size(world, dtype):
    @world.run
    def _(rank, size):
        mine = rough_inputs(size, 200_003, dtype)[rank]
        whole = all_reduced(mine, dist.ReduceOp.SUM)
        for count in (1, 3, 31, 500, 10_000):
            assert_identical(all_reduced(mine[-count:], dist.ReduceOp.SUM), whole[-count:])


@pytest.mark.one_host
@pytest.mark.ranks(3, 7)
@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_small_terms_are_not_lost_beside_a_large_one(world, dtype, large):
    @world.run
    def _(rank, size):
        # In 16 bits, large + 1 rounds back to large.
        tensor = torch.full((100,), large if rank == 0 else 1, dtype=dtype)
        assert all_reduced(tensor, dist.ReduceOp.SUM).eq(large + size - 1).all()


def test_a_float16_average_does_not_overflow_on_the_way(world):
    @world.run
    def _(rank, size):
        tensor = torch.full((100,), 60_000, dtype=torch.float16)
        assert_identical(all_reduced(tensor, dist.ReduceOp.AVG), tensor)


@pytest.mark.one_host
def test_premul_sum_scales_each_rank_before_adding(world):
    @world.run
    def _(rank, size):
        inputs = rough_inputs(size, 1000, torch.float32)
        expected = reduced("PREMUL_SUM", inputs, factor=lambda peer: 0.3 + peer)
        assert_identical(
            all_reduced(inputs[rank], dist._make_nccl_premul_sum(0.3 + rank)), expected
        )


def test_a_premul_factor_need_not_fit_in_float16(world):
    @world.run
    def _(rank, size):
        tensor = torch.full((100,), 2.0**-10, dtype=torch.float16)
        assert all_reduced(tensor, dist._make_nccl_premul_sum(2.0**17)).eq(128 * size).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
def test_nan_and_infinity_from_any_rank_propagate(world, dtype):
    @world.run
    def _(rank, size):
        inputs = torch.ones(size, 50, size, 3, dtype=dtype)
        for peer in range(size):
            inputs[peer, :, peer] = torch.tensor([math.nan, math.inf, -math.inf])
        for name in ("MIN", "MAX", "SUM", "PRODUCT", "AVG"):
            result = all_reduced(inputs[rank], reduce_op(name, rank))
            assert result[..., 0].isnan().all()
            assert_identical(result, reduced(name, list(inputs)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", SIGNED, ids=dtype_name)
def test_integers_wrap_and_their_average_truncates(world, dtype):
    @world.run
    def _(rank, size):
        limits = torch.iinfo(dtype)
        tensor = torch.tensor([[limits.max, -3, 3], [1, 0, 0]][rank], dtype=dtype)
        assert all_reduced(tensor, dist.ReduceOp.SUM).tolist() == [limits.min, -3, 3]
        assert all_reduced(tensor, dist.ReduceOp.AVG).tolist() == [limits.min // 2, -1, 1]


def test_a_sum_of_bools_is_a_valid_bool(world):
    @world.run
    def _(rank, size):
        result = all_reduced(torch.tensor([True, rank == 0, False]), dist.ReduceOp.SUM)
        assert result.view(torch.uint8).tolist() == [1, 1, 0]
