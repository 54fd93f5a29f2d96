"""Starts the ranks of a subcommand on this host, or joins those that a launcher has started."""

import logging
import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib.metadata import entry_points
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from .._registration import NAME
from .build import prepare_shim
from .errors import CommandError, first_line
from .launcher import Launcher

_TIMEOUT = timedelta(minutes=5)

# One group of all ranks for each backend, with the backend's name.
Groups = Sequence[tuple[str, dist.ProcessGroup]]


def run_ranks(
    count: int, backends: Sequence[str], main: Callable[[Groups], None], *, pin: bool = False
) -> None:
    """Run `main` on `count` new processes, and stop them all if one fails.

    Their default group is a separate Gloo group, so that only timed calls use the tested ones.
    """

    def run_rank(rank: int, folder: Path) -> None:
        # With a file as the store, nothing listens beyond the loopback interface.
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_TIMEOUT)
        main([(backend, new_group(backend)) for backend in backends])
        dist.barrier()
        dist.destroy_process_group()

    _prepare(backends)
    fork_ranks(count, run_rank, pin=pin)


def fork_ranks(count: int, main: Callable[[int, Path], None], *, pin: bool = False) -> None:
    """Call `main` with its rank and a scratch folder in each of `count` new processes.

    With `pin`, each rank and its threads get an equal share of the cores.
    """
    # This logger prints a line for each rank that is stopped, which would hide the cause.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="ucc-rs-") as name:
        folder = Path(name)
        # Forking saves each rank the seconds that importing PyTorch takes. It is safe because
        # this process has not computed anything, so PyTorch has started no threads.
        ranks = start_processes(
            _run_child, (count, main, folder, pin), count, join=False, start_method="fork"
        )
        try:
            while not ranks.join():
                pass
        except ProcessException as failure:
            raise CommandError(_first_cause(folder) or str(failure).strip()) from failure
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()


def run_as_rank(
    launcher: Launcher, backends: Sequence[str], main: Callable[[Groups], None]
) -> None:
    """Like `run_ranks`, in a process that a launcher has made one rank of a job."""
    _prepare(backends)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(1)
    os.environ.update(launcher.variables())
    if launcher.hosts == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise CommandError(
            f"Gloo, which keeps the books, cannot start: {first_line(error)}. MASTER_ADDR and "
            "MASTER_PORT say where the ranks meet, and GLOO_SOCKET_IFNAME on which interface."
        ) from error
    try:
        main([(backend, new_group(backend)) for backend in backends])
        dist.barrier()
    except RuntimeError as error:
        # Usually Gloo reports that another rank has stopped, and that rank has printed why.
        raise CommandError(f"rank {launcher.rank} cannot go on: {first_line(error)}") from error
    dist.destroy_process_group()


def _prepare(backends: Sequence[str]) -> None:
    for backend in backends:
        # Older PyTorch does not look for plugins by itself.
        if backend not in dist.Backend.backend_list:
            for plugin in entry_points(group="torch.distributed.backends", name=backend):
                plugin.load()()
        if not dist.is_backend_available(backend):
            raise CommandError(f"this PyTorch has no backend named {backend!r}")
    if NAME in backends:
        prepare_shim()


def _run_child(
    rank: int, count: int, main: Callable[[int, Path], None], folder: Path, pin: bool
) -> None:
    # Ctrl-C and the parent's death both arrive as SIGINT, and must end a rank that is inside C++.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if pin:
        cores = sorted(os.sched_getaffinity(0))
        share = max(len(cores) // count, 1)
        os.sched_setaffinity(0, cores[rank * share % len(cores) :][:share])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        main(rank, folder)
    except CommandError as error:
        with (folder / "causes").open("a", encoding="utf-8") as causes:
            causes.write(f"{error}\0")
        raise


def new_group(backend: str, members: Sequence[int] | None = None) -> dist.ProcessGroup:
    """All ranks call this. Those that are not members must not use the result."""
    try:
        group = dist.new_group(members and list(members), backend=backend, timeout=_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise CommandError(f"backend {backend!r} cannot start: {first_line(error)}") from error
    return cast(dist.ProcessGroup, group)


def _first_cause(folder: Path) -> str | None:
    """The first error that a rank wrote. Later ones only say that a peer has gone."""
    causes = folder / "causes"
    return causes.read_text(encoding="utf-8").partition("\0")[0] if causes.exists() else None
