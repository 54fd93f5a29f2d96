"""Gathers every rank's placement, and finds what is wrong."""

import json
import os
from typing import TYPE_CHECKING, Literal, NamedTuple

from .. import _native

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Placement(NamedTuple):
    """Where one rank runs. `rank` is global, and GPUs go by the machine's index."""

    rank: int
    host: str
    pid: int
    cpus: list[int]
    numa_nodes: list[int]
    gpu: int | None
    suggested_gpu: int | None
    nearest_nic: str | None


class Finding(NamedTuple):
    problem: Literal["crowded", "shared_gpu", "far_from_gpu"]
    ranks: list[int]
    message: str
    cure: str


class Report:
    """Every rank's placement and the problems among them. It prints as a table."""

    def __init__(self, placements: list[str]) -> None:
        self._table, findings = _native.check_placements(placements)
        rows = map(json.loads, placements)
        self.placements = [Placement(*(row[name] for name in Placement._fields)) for row in rows]
        self.findings = [Finding(**finding) for finding in json.loads(findings)]

    def __repr__(self) -> str:
        return self._table


def check(group: "ProcessGroup | None" = None, *, device: int | None = None) -> Report:
    """Compare the placements of all ranks of `group`, by default the world group, on any backend.

    Every rank of the group must call it, and all get the same report. `device` is the index of
    this rank's GPU. By default it is PyTorch's current one, if this rank has used any.

    Raises:
        ValueError: on every rank, if one cannot tell where it is.
    """
    import torch.distributed as dist

    if not dist.is_initialized():
        raise ValueError("ucc_rs.topology.check needs a group. Call init_process_group first.")
    if dist.get_rank(group) < 0:
        raise ValueError("ucc_rs.topology.check: this rank is not a member of the group.")
    rank, host = dist.get_rank(), os.uname().nodename
    # A rank that raised here would leave the others waiting for it.
    try:
        device = _device_in_use() if device is None else device
        view = _native.View(None, None, None)
        mine = (view.placement(rank, host, device), "")
    except Exception as error:
        mine = ("", f"rank {rank} (host {host}) cannot tell where it is: {error}")
    answers = [mine] * dist.get_world_size(group)
    dist.all_gather_object(answers, mine, group=group)
    for _, failure in answers:
        if failure:
            raise ValueError(f"ucc_rs.topology.check: {failure}")
    return Report([placement for placement, _ in answers])


def _device_in_use() -> int | None:
    import torch

    for runtime in (torch.cuda, torch.xpu):
        # Asking a runtime that has not started would start it.
        if runtime.is_initialized():
            return int(runtime.current_device())
    return None
