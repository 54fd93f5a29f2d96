"""Results are right on both sides of every chunk and algorithm boundary."""

import pytest
import torch
import torch.distributed as dist

from harness.calls import Case, check

CACHE_LINE = 64
INLINE_BYTES = 24
POWERS = [2**exponent for exponent in range(4, 23)]
ODD_SIZES = [300_007, 1_234_567, 5_000_011]


def counts(size, width, *, limit=None):
    """Element counts around each power of two in bytes, and its share among `size` ranks."""
    edges = {INLINE_BYTES}
    for power in POWERS:
        edges |= {power, power // size, power // size // CACHE_LINE * CACHE_LINE}
    found = {edge // width + step for edge in edges for step in (-1, 0, 1)}
    found |= {odd // width for odd in ODD_SIZES}
    return sorted(count for count in found if count >= 0 and (not limit or count * width <= limit))


@pytest.mark.parametrize("operation", ["all_reduce", "reduce"])
def test_reductions_of_a_whole_tensor(world, operation):
    @world.run
    def _(rank, size):
        # A chunk may also be one aligned share for each rank.
        whole_shares = [power // size // CACHE_LINE * CACHE_LINE * size // 4 for power in POWERS]
        around = {count + step for count in whole_shares if count for step in (-1, 0, 1)}
        for count in sorted({*counts(size, 4), *around}):
            check(Case(operation, (count,), root=count, seed=count))


@pytest.mark.parametrize("operation", ["broadcast", "send_recv"])
def test_moving_a_whole_tensor(world, operation):
    @world.run
    def _(rank, size):
        for count in counts(size, 1):
            check(Case(operation, (count,), torch.uint8, root=count, seed=count))


@pytest.mark.parametrize(
    ("operation", "dtype"),
    [
        ("all_gather_into_tensor", torch.uint8),
        ("reduce_scatter_tensor", torch.float32),
        ("gather", torch.uint8),
        ("scatter", torch.uint8),
        ("all_to_all_single", torch.uint8),
        ("all_to_all_uneven", torch.uint8),
        ("all_gather_uneven", torch.uint8),
        ("reduce_scatter_uneven", torch.float32),
    ],
)
def test_operations_with_a_part_for_each_rank(world, operation, dtype):
    @world.run
    def _(rank, size):
        # The work grows with the square of the ranks, so parts above 1 MiB stay with few ranks.
        limit = None if size <= 4 else 1_300_000
        for count in counts(size, dtype.itemsize, limit=limit):
            check(Case(operation, (count,), dtype, root=count, seed=count))


@pytest.mark.ranks(2, 3, 7)
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64], ids=str)
def test_reductions_of_other_widths(world, dtype):
    @world.run
    def _(rank, size):
        for count in counts(size, dtype.itemsize, limit=600_000):
            check(Case("all_reduce", (count,), dtype, op="AVG", seed=count))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("layout", ["storage_offset", "unaligned"])
@pytest.mark.parametrize(
    "operation",
    ["all_reduce", "reduce_scatter_tensor", "all_gather", "all_to_all_single", "send_recv"],
)
def test_buffers_need_no_alignment(world, operation, layout):
    @world.run
    def _(rank, size):
        # Ranks differ, so that no algorithm can count on a common offset.
        mine = "dense" if rank == 1 else layout
        for dtype in (torch.float16, torch.float32, torch.int64):
            for count in (1, 3, 17, 1025, 150_001):
                check(Case(operation, (count,), dtype, input_layout=layout, output_layout=mine))


@pytest.mark.slow
def test_a_tensor_above_2_gib_and_2_to_the_31_elements(fresh):
    # A prime period, so that an offset which wrapped at 2^31 lands on other values.
    period, rows = 1_000_003, 2148
    assert period * rows > 2**31

    def transfer(rank, size):
        generator = torch.Generator().manual_seed(0)
        patterns = torch.randint(256, (2, period), dtype=torch.uint8, generator=generator)
        tensor = patterns[rank].repeat(rows, 1)

        def assert_rows_are(pattern):
            expected = pattern.numpy().tobytes()
            assert all(row.tobytes() == expected for row in tensor.numpy())

        dist.all_reduce(tensor)
        assert_rows_are(patterns[0] + patterns[1])

        tensor.copy_(patterns[rank])
        dist.broadcast(tensor, 1)
        assert_rows_are(patterns[1])

        if rank == 0:
            dist.send(tensor.copy_(patterns[0]), 1)
        else:
            dist.recv(tensor, 0)
        assert_rows_are(patterns[0])

    fresh(2).run(transfer, seconds=120)
