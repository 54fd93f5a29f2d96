"""Moves a running process to its own cores."""

import os
import warnings

from .. import _native
from ._machine import Share

# The affinity that the last call started from, and the one that it left.
_last_move: tuple[list[int], list[int]] = ([], [])


def bind() -> Share:
    """Move every thread to this local rank's cores, beside its GPU and inside the job's cpuset.

    It gives what `ucc-rs exec --bind` does. Memory that is already in use stays where it is, and
    thread pools keep their size, so call it before importing PyTorch if you can.

    Raises:
        ValueError: if the launcher's variables do not tell the local rank and the local size.
    """
    share, doubt = move()
    if doubt:
        warnings.warn(doubt, stacklevel=2)
    return share


def move() -> tuple[Share, str | None]:
    """Bind, and also return why the GPU is only a guess."""
    global _last_move
    inherited = sorted(os.sched_getaffinity(0))
    if inherited == _last_move[1]:
        inherited = _last_move[0]
    rank, cpus, gpu, doubt = _native.bind(inherited)
    _last_move = (inherited, cpus)
    return Share(rank, cpus, gpu), doubt and f"the cores may be far from the GPU, as {doubt}"
