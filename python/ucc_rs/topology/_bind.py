"""Moves a running process to its own cores."""

import os
import warnings

from .. import _native
from ._machine import Share

# The affinity that the last call started from, and the one that it left.
_last_binding: tuple[list[int], list[int]] = ([], [])


def bind() -> Share:
    """Move every thread to this local rank's cores, beside its GPU and inside the job's cpuset.

    It gives what `ucc-rs exec --bind` does. Memory that is already in use stays where it is, and
    thread pools keep their size, so call it before importing PyTorch if you can.

    Raises:
        ValueError: if the launcher's variables do not tell the local rank and the local size.
    """
    share, plan_warnings = bind_process()
    for warning in plan_warnings:
        warnings.warn(warning, stacklevel=2)
    return share


def bind_process() -> tuple[Share, list[str]]:
    """Bind. Also returns the plan's warnings."""
    global _last_binding
    inherited = sorted(os.sched_getaffinity(0))
    if inherited == _last_binding[1]:
        inherited = _last_binding[0]
    rank, cpus, gpu, plan_warnings = _native.bind(inherited)
    _last_binding = (inherited, cpus)
    return Share(rank, cpus, gpu), plan_warnings
