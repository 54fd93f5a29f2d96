"""What an 8-byte all_reduce from Python costs on ucc_rs, beyond a C++ backend that does nothing.

The idle backend runs twice: handing back a finished Work, and handing back none, which is the
least that a blocking call can cost. A call's time is the slowest rank's. "Lined up" times single
calls that all ranks start together; "back to back" times a loop of calls.
"""

import hashlib
import importlib.util
import os
import shlex
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

import comparison
from ucc_rs._cli.bench.measure import slowest_rank
from ucc_rs._cli.errors import CommandError
from ucc_rs._cli.launch import Groups
from ucc_rs._cli.start_barrier import StartBarrier

_SOURCE = Path(__file__).absolute().with_name("idle_backend.cpp")
_BUILDS = _SOURCE.parent.parent / "target" / "benchmarks"
# Whether each returns a Work.
_IDLE_BACKENDS = {"idle": True, "idle_no_work": False}
_CALLS_PER_ROUND = 200


def main() -> None:
    flags = comparison.read_flags(__doc__, rounds=200)
    module = _load_idle_backend()
    for name, returns_work in _IDLE_BACKENDS.items():
        create: Any = partial(_create_idle, module, returns_work)
        dist.Backend.register_backend(name, create, devices=["cpu"])
    comparison.start(flags.np, ["ucc_rs", *_IDLE_BACKENDS], partial(_compare, flags.rounds))


def _compare(rounds: int, barrier: StartBarrier, groups: Groups) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tensor = torch.zeros(2)
    ours, idle, idle_no_work = (partial(dist.all_reduce, tensor, group=g) for _, g in groups)
    post: Any = partial(ours, async_op=True)
    # Each with the index of the call that it is held against, and the most that it should cost.
    calls: list[tuple[str, Callable[[], object], int, str]] = [
        ("A backend that does nothing", idle, 0, ""),
        ("The same, returning no `Work`", idle_no_work, 0, ""),
        ("ucc_rs", ours, 0, "1.15"),
        ("`async_op=True`, then `wait()`", lambda: post().wait(), 0, ""),
        (
            "`get_future().wait()`, against the row above",
            lambda: post().get_future().wait(),
            3,
            "2",
        ),
    ]
    singles: list[list[float]] = [[] for _ in calls]
    loops: list[list[float]] = [[] for _ in calls]
    for index in comparison.interleave(len(calls), rounds):
        call = calls[index][1]
        # The loop also warms the caches for the single calls. Zeros stay zeros.
        tensor.zero_()
        loops[index].append(barrier.time(rank, partial(_repeat, call))[0] / _CALLS_PER_ROUND)
        for value in range(1, _CALLS_PER_ROUND + 1):
            tensor.fill_(value)
            singles[index].append(barrier.time(rank, call)[0])
        if call not in (idle, idle_no_work) and tensor.tolist() != [_CALLS_PER_ROUND * ranks] * 2:
            raise CommandError(f"ucc_rs gave a wrong sum on rank {rank}")

    singles, loops = ([slowest_rank(each) for each in samples] for samples in (singles, loops))
    single, loop = ([statistics.median(each) for each in samples] for samples in (singles, loops))
    rows = [
        [
            title,
            *comparison.median_and_tail(singles[index]),
            f"{single[index] / single[base]:.2f}",
            comparison.median_and_tail(loops[index])[0],
            f"{loop[index] / loop[base]:.2f}",
            target,
        ]
        for index, (title, _, base, target) in enumerate(calls)
    ]
    comparison.report_table(
        f"An 8-byte dist.all_reduce on {ranks} pinned ranks, in µs. PyTorch {torch.__version__}.",
        ["", "Lined up, median", "99%", "Ratio", "Back to back", "Ratio", "Target"],
        rows,
    )


def _repeat(call: Callable[[], object]) -> None:
    for _ in range(_CALLS_PER_ROUND):
        call()


def _create_idle(
    module: ModuleType, returns_work: bool, store: dist.Store, rank: int, size: int, timeout: object
) -> object:
    return module.Backend(rank, size, returns_work)


def _load_idle_backend() -> ModuleType:
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]
    library = _BUILDS / f"idle-{torch.__version__}-{sys.implementation.cache_tag}-{digest}.so"
    if not library.exists():
        _compile(library)
    spec = importlib.util.spec_from_file_location(_SOURCE.stem, library)
    assert spec and spec.loader, "Python knows the suffix .so"
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compile(library: Path) -> None:
    print("Compiling the idle backend...", file=sys.stderr, flush=True)
    root = Path(torch.__file__).parent
    library.parent.mkdir(parents=True, exist_ok=True)
    unfinished = library.with_suffix(f".{os.getpid()}")
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-Wall", "-Wextra", "-Werror"),
        *("-isystem", str(root / "include"), "-isystem", sysconfig.get_path("include")),
        *(str(_SOURCE), "-o", str(unfinished)),
        *(f"-L{root / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"),
    ]
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: the idle backend needs a C++20 compiler, which CXX selects: {error}")
    unfinished.replace(library)


if __name__ == "__main__":
    main()
