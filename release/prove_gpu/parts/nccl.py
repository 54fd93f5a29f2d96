"""Finds the variables with which NCCL runs between two ranks, for the parts that need it."""

import sys

import torch

from harness import device
from harness.rank import join_world

from ..facts import gpu_count, publish
from ..part import settings, skip, write
from ..ranks import RankError, leave, placement_for, require_equal, run_ranks

# NCCL refuses two ranks on one GPU of one host. Newer versions have a switch for that. With any
# version, ranks with different host ids pass the check, and then talk through sockets.
ON_ONE_GPU = [
    [{"NCCL_MULTI_RANK_GPU_ENABLE": "1"}] * 2,
    [{"NCCL_HOSTID": f"host{rank}", "NCCL_NET": "Socket"} for rank in range(2)],
]
SECONDS_PER_ATTEMPT = 18


def as_rank(rank: int, size: int) -> str:
    join_world()
    total = torch.full((1024,), rank + 1.0).to(device.mine())
    device.foreign_all_reduce(total)
    require_equal(total, torch.full((1024,), 3.0), "NCCL's all_reduce")
    leave()
    if settings().is_stand_in:
        return "The fake device's stand-in for NCCL"
    return "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))


def main() -> None:
    shares_gpu = gpu_count() == 1
    lines = []
    for variables in ON_ONE_GPU if shares_gpu else [[{}, {}]]:
        named = " ".join(f"`{name}={value}`" for name, value in variables[0].items())
        named = named or "the default settings"
        placement = placement_for("cuda_ipc", variables)
        try:
            name, _ = run_ranks(as_rank, placement, seconds=SECONDS_PER_ATTEMPT)
        except RankError as error:
            print(error)
            lines.append(f"With {named} it fails: {error.summary}")
            write(*lines)
        else:
            publish("nccl_variables", variables)
            write(*lines, f"{name} works with {named}.")
            return
    if shares_gpu:
        skip(" ".join(["NCCL does not allow two ranks on this one GPU.", *lines]))
    sys.exit("NCCL does not work between two GPUs.")


if __name__ == "__main__":
    main()
