"""Finds the route that tensors on this host's accelerator take, by sending one."""

import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..errors import CommandError, first_line
from ..launch import fork_ranks
from .pair import open_pair, require_intact

_TIMEOUT = timedelta(minutes=1)


def examine_devices() -> tuple[str, bool]:
    """The report, and whether the test transfer failed."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "none", False
    # A process that has asked about its GPUs cannot fork ranks that use them.
    probe = subprocess.run([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True)
    outcome = probe.stdout.strip() or f"FAILED: the trial ended with status {probe.returncode}"
    found = f"{torch.accelerator.device_count()} of type {accelerator.type}"
    return f"{found}\nbetween two ranks here: {outcome}", probe.returncode != 0


def device_route(backend: Any, index: int | None) -> str:
    """Both ranks of a pair call this. One that passes no `index` keeps its tensor on the CPU."""
    accelerator = torch.accelerator.current_accelerator()
    device = torch.device("cpu")
    if accelerator is not None and index is not None:
        device = torch.device(accelerator.type, index % torch.accelerator.device_count())
    rank = backend.rank()
    sent = torch.full((1024,), rank + 1.0).to(device)
    received = torch.zeros_like(sent)
    for work in [backend.send([sent], 1 - rank, 0), backend.recv([received], 1 - rank, 0)]:
        work.wait()
    require_intact(bool(received.cpu().eq(2 - rank).all()))
    report = json.loads(backend.describe())["devices"] or {"peers": []}
    return "".join(f"{peer['route']}, as {peer['reason']}" for peer in report["peers"])


def _probe_as_rank(rank: int, folder: Path) -> None:
    try:
        with open_pair(dist.FileStore(str(folder / "store"), 2), [0, 1], rank, _TIMEOUT) as backend:
            route = device_route(backend, rank)
    except (RuntimeError, ValueError) as error:
        raise CommandError(first_line(error)) from error
    if rank == 0:
        print(route, flush=True)


if __name__ == "__main__":
    try:
        fork_ranks(2, _probe_as_rank)
    except CommandError as failure:
        print(f"FAILED: {failure}")
        sys.exit(1)
