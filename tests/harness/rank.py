"""The inside of a rank: its command loop, and what test code can ask of it."""

import ctypes
import faulthandler
import functools
import gc
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from harness import device
from harness.placement import Placement

GROUP_TIMEOUT = timedelta(seconds=60)


@dataclass
class _Identity:
    rank: int
    size: int
    backend: str
    folder: Path
    placement: Placement
    command: int = 0


_me = None


def serve(connection, placement, hosts, rank, backend, folder):
    """Runs each function that arrives, and answers (succeeded, result or traceback)."""
    global _me
    # A collection would otherwise walk all of PyTorch's objects, and so copy their pages.
    gc.freeze()
    size = placement.size
    _me = _Identity(rank, size, backend, folder, placement)
    placement.ranks[rank].apply(hosts)
    with (folder / f"stack-{rank}").open("w") as stack:
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR1, stack)
        device.select(rank)
        while True:
            try:
                command = connection.recv_bytes()
            except EOFError:
                return
            _me.command += 1
            try:
                answer = pickle.dumps((True, pickle.loads(command)(rank, size)))
            except BaseException:  # pytest's own failures are not Exceptions.
                answer = pickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(answer)


def my_placement():
    return _me.placement


def open_store():
    return dist.FileStore(str(_me.folder / "store"), -1)


def join_world(**overrides):
    """Calls init_process_group for this job."""
    arguments = {"backend": _me.backend, "timeout": GROUP_TIMEOUT, **overrides}
    if "store" not in arguments and "init_method" not in arguments:
        arguments["store"] = open_store()
    dist.init_process_group(rank=_me.rank, world_size=_me.size, **arguments)


@functools.cache
def subgroup(*members):
    """A group that lives as long as the ranks do. Every rank must ask; outsiders get None."""
    group = dist.new_group(list(members), timeout=GROUP_TIMEOUT)
    return group if _me.rank in members else None


def _milestone(name):
    return _me.folder / f"milestone-{_me.command}-{name}"


def reach(name):
    """Tells the other ranks that this point was reached, without using the backend."""
    _milestone(name).touch()


def has_reached(name):
    return _milestone(name).exists()


def wait_for(*names):
    while not all(map(has_reached, names)):
        time.sleep(0.002)


def meet(name):
    """A barrier that does not use the backend."""
    reach(f"{name}-{_me.rank}")
    wait_for(*(f"{name}-{rank}" for rank in range(_me.size)))


@contextmanager
def standard_error():
    """Yields a list that afterwards holds the lines written to descriptor 2."""
    lines, original = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
        file.seek(0)
        lines += file.read().splitlines()


def hold_gil_until(name):
    """Waits for a milestone while no other thread of this process can run Python."""
    libc = ctypes.PyDLL(None)  # Unlike CDLL, its calls keep the GIL.
    path = os.fsencode(_milestone(name))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    while libc.access(path, os.F_OK):
        libc.usleep(1000)
    sys.setswitchinterval(interval)
