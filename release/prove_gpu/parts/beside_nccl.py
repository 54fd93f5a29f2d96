"""Passes activations and gradients between two stages, with NCCL's kernel waiting in between."""

import sys
import time
from functools import partial

import torch
import torch.distributed as dist

from harness import device

from ..facts import need_nccl_variables
from ..part import table, write
from ..ranks import (
    MIB,
    RankError,
    exchange,
    join,
    leave,
    pattern,
    placement_for,
    require_equal,
    route_bytes,
    run_ranks,
)

SIZE = 4 * MIB
# By then the sender's GPU spins in NCCL's kernel, and its host is in a first launch.
LATE_SECONDS = 0.05
TURNS = 6
VARIANTS = [
    ("cuda_ipc", {}),
    ("cuda_ipc", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
    ("staged", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
]
SECONDS_PER_VARIANT = 13


def as_rank(route: str, rank: int, size: int) -> None:
    group = join()
    total = torch.ones(1024).to(device.mine())
    device.foreign_all_reduce(total)
    exchange(group, SIZE)
    before = route_bytes(group, route)
    # Copies from and to the CPU would hold the host, so they come before and after the pipeline.
    tensor = (pattern(SIZE, 0) if rank == 0 else torch.zeros(SIZE // 4)).to(device.mine())
    for turn in range(TURNS):
        if rank == turn % 2:
            work = dist.isend(tensor, 1 - rank, group)
            assert work is not None, "this rank is a member"
            device.foreign_all_reduce(total)
            device.first_launch()
            work.wait()
        else:
            time.sleep(LATE_SECONDS)
            dist.recv(tensor, 1 - rank, group)
            device.foreign_all_reduce(total)
            tensor.add_(1)
    require_equal(tensor, pattern(SIZE, 0) + TURNS - rank, "the pipeline")
    require_equal(total, torch.full((1024,), 2.0 ** (TURNS + 1)), "NCCL's all_reduce")
    if (moved := route_bytes(group, route) - before) != TURNS * SIZE:
        raise AssertionError(f"{route} carried {moved} of {TURNS * SIZE} bytes")
    leave()


def main() -> None:
    method = (
        "The stages take turns. One does `isend`, NCCL's all_reduce, a first launch and `wait`. "
        "The other does a late `recv` and the same all_reduce."
    )
    rows, has_failed = [], False
    for route, own in VARIANTS:
        variables = [{**for_nccl, **own} for for_nccl in need_nccl_variables()]
        placement = placement_for(route, variables)
        try:
            run_ranks(partial(as_rank, route), placement, seconds=SECONDS_PER_VARIANT)
            result = "the data is right"
        except RankError as error:
            print(error)
            result, has_failed = f"**failed**: {error.summary}", True
        rows.append([f"`{route}`", own.get("CUDA_DEVICE_MAX_CONNECTIONS", "default"), result])
        write(method, table(["Route", "Hardware queues", "Result"], rows))
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
