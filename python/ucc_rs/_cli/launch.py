"""Starts the ranks of a subcommand on this host, or joins those that a launcher has started."""

import logging
import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from .._registration import NAME
from .build import prepare_shim
from .errors import CommandError

_TIMEOUT = timedelta(minutes=5)

# One group of all ranks for each backend, with the backend's name.
Groups = Sequence[tuple[str, dist.ProcessGroup]]


def run_ranks(count: int, backends: Sequence[str], main: Callable[[Groups], None]) -> None:
    """Run `main` on `count` new processes, and stop them all if one fails.

    Their default group is a separate Gloo group, which keeps bookkeeping off the groups under test.
    """
    _prepare(backends)

    # It would log each rank that it stops, and bury the cause.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="ucc-rs-") as name:
        folder = Path(name)
        # Forking saves each rank the seconds that importing PyTorch takes. It is safe because
        # this process has not computed anything, so PyTorch has started no threads.
        ranks = start_processes(
            _run_rank, (count, backends, main, folder), count, join=False, start_method="fork"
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


def run_as_rank(backends: Sequence[str], main: Callable[[Groups], None]) -> None:
    """Like `run_ranks`, in a process that a launcher has made one rank of a job."""
    _prepare(backends)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise CommandError(
            f"Gloo, which keeps the books, cannot start: {error}. "
            "GLOO_SOCKET_IFNAME names the interface that it should use."
        ) from error
    main([(backend, _new_group(backend)) for backend in backends])
    dist.barrier()
    dist.destroy_process_group()


def _prepare(backends: Sequence[str]) -> None:
    for backend in backends:
        if not dist.is_backend_available(backend):
            raise CommandError(f"this PyTorch has no backend named {backend!r}")
    if NAME in backends:
        prepare_shim()


def _run_rank(
    rank: int, count: int, backends: Sequence[str], main: Callable[[Groups], None], folder: Path
) -> None:
    # Ctrl-C and the parent's death both arrive as SIGINT, and must end a rank that is inside C++.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With a file as the store, nothing listens beyond the loopback interface.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), count)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_TIMEOUT)
    try:
        main([(backend, _new_group(backend)) for backend in backends])
    except CommandError as error:
        with (folder / "causes").open("a", encoding="utf-8") as causes:
            causes.write(f"{error}\0")
        raise
    dist.barrier()
    dist.destroy_process_group()


def _new_group(backend: str) -> dist.ProcessGroup:
    try:
        group = dist.new_group(backend=backend, timeout=_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise CommandError(f"backend {backend!r} cannot start: {error}") from error
    assert isinstance(group, dist.ProcessGroup), "every rank is a member"
    return group


def _first_cause(folder: Path) -> str | None:
    """The earliest complaint. Later ones only say that a peer has gone."""
    causes = folder / "causes"
    return causes.read_text(encoding="utf-8").partition("\0")[0] if causes.exists() else None
