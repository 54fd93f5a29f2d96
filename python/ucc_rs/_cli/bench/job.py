"""Checks the flags against each other and against this machine, before any rank starts."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from ..errors import CommandError
from ..launcher import Launcher, count_ranks
from .machine import available_memory
from .schedule import Schedule, make_schedule
from .sizes import format_size
from .sweep import Case, Sweep, list_cases
from .trace_reader import read_trace

# An input, an output, and as much again for the backend's own copies.
_BUFFERS_PER_CALL = 4
# The least memory that a forked rank takes, with no tensors.
_BYTES_PER_RANK = 16 << 20
# The handles and queue entries of a send and a receive in flight.
_BYTES_PER_MESSAGE_IN_FLIGHT = 4 << 10
_SIZE_FLAGS = ("data_types", "b", "e", "f", "ss")
# The flags that each mode has no use for. The first mode that is asked for counts.
_UNUSED_FLAGS = {
    "replay": ("pt2pt", "window", "overlap", "collective", "root", "multi_comms", *_SIZE_FLAGS),
    "pt2pt": ("overlap", "collective", "root", "multi_comms"),
    "overlap": ("z",),
}
_NEED_TWO_RANKS = ("send_recv", "incast", "multicast")


@dataclass(frozen=True)
class Job:
    # "collective", or the flag that chose another measurement.
    mode: str
    sweep: Sweep
    schedule: Schedule | None
    # The output files, by flag.
    files: dict[str, Path]
    # None where the command starts the ranks, which are then all local.
    local_rank: int | None


def plan_job(flags: argparse.Namespace, launcher: Launcher | None) -> Job:
    ranks, local_ranks = count_ranks(launcher, flags.np)
    mode = _choose_mode(flags)
    if flags.shared and flags.device != "cpu":
        raise CommandError(f"--shared gives CPU tensors. Leave out --device {flags.device}.")
    if launcher is not None and launcher.local_rank is None and flags.device != "cpu":
        raise CommandError(f"{launcher.name} does not say which GPU to take. Set LOCAL_RANK.")
    memory = _memory_for(local_ranks, "--np")
    trace = (
        read_trace(flags.replay, ranks if launcher or flags.np else None) if flags.replay else None
    )
    if trace is not None and len(trace.actions) != ranks:
        ranks = local_ranks = len(trace.actions)
        memory = _memory_for(ranks, "--replay")
    # A recording does not say when its calls were waited for, and the point is each call's time.
    blocks_by_default = trace is None or bool(trace.notes)
    sweep = Sweep(
        ranks,
        [] if mode == "replay" else _list_cases(flags, ranks),
        timed_calls=flags.n,
        warmup_calls=flags.w,
        blocking=blocks_by_default if flags.z is None else flags.z == 1,
        checks=flags.c == 1,
        # PyTorch calls AMD's GPUs "cuda" too.
        device="cuda" if flags.device == "rocm" else flags.device,
        shared=flags.shared,
        group_count=flags.multi_comms or 1,
        pt2pt=flags.pt2pt,
        window=flags.window or Sweep.window,
    )

    if trace is not None:
        schedule = make_schedule(trace, sweep.blocking)
        needed = max(program.memory for program in schedule.programs)
        advice = "" if sweep.blocking else " (--z 1 keeps fewer calls in flight)"
        culprit = f"--replay is too large{advice}: the trace"
    else:
        schedule = None
        largest = max(sweep.cases, key=lambda case: case.size * sweep.burst(case))
        needed = largest.size * sweep.burst(largest) * _BUFFERS_PER_CALL
        flag = "--ss" if flags.ss else "--e" if flags.e else "--b or --e"
        culprit = f"{flag} is too large: {format_size(largest.size)}"
        if mode == "pt2pt" and (handles := sweep.window * _BYTES_PER_MESSAGE_IN_FLIGHT) > needed:
            needed, culprit = handles, f"--window is too large: {sweep.window} messages"
    # A GPU's allocator raises when it is full. On the host, the OOM killer would end a process.
    if sweep.device == "cpu" and needed * local_ranks > memory:
        raise CommandError(
            f"{culprit} on {local_ranks} ranks can take {_mib(needed * local_ranks)} of memory, "
            f"and this machine has {_mib(memory)} to give"
        )

    read = [trace.path, *trace.files] if trace else []
    files = _check_files(flags, read) if launcher is None or launcher.rank == 0 else {}
    return Job(mode, sweep, schedule, files, launcher.local_rank if launcher else None)


def _memory_for(ranks: int, flag: str) -> int:
    if ranks * _BYTES_PER_RANK > (memory := available_memory(ranks)):
        raise CommandError(f"{flag} is too large: {ranks} ranks need more than {_mib(memory)}")
    return memory


def _choose_mode(flags: argparse.Namespace) -> str:
    mode = next((mode for mode in _UNUSED_FLAGS if getattr(flags, mode) is not None), "collective")
    for name in _UNUSED_FLAGS.get(mode, ()):
        if getattr(flags, name) is not None:
            raise CommandError(f"--{name.replace('_', '-')} does not go with --{mode}")
    if flags.window is not None and mode != "pt2pt":
        raise CommandError("--window needs --pt2pt")
    return mode


def _list_sizes(flags: argparse.Namespace) -> list[int]:
    if flags.ss:
        if flags.b or flags.e or flags.f:
            raise CommandError("--ss lists every size. Leave out --b, --e and --f.")
        return list(flags.ss)
    first, factor = flags.b or 8, flags.f or 2
    # Each of --pt2pt's runs sends a whole window of messages.
    last = flags.e or max(first, 4 << 20 if flags.pt2pt else 128 << 20)
    if first > last:
        raise CommandError(f"--b ({format_size(first)}) is larger than --e ({format_size(last)})")
    sizes = [first]
    while sizes[-1] * factor <= last:
        sizes.append(sizes[-1] * factor)
    return sizes


def _list_cases(flags: argparse.Namespace, ranks: int) -> list[Case]:
    sizes, dtypes = _list_sizes(flags), flags.data_types or ["float32"]
    if flags.pt2pt:
        if ranks == 1:
            raise CommandError("--pt2pt needs --np 2 or more")
        cases = list_cases(["send_recv"], dtypes, sizes, ranks)
        return [replace(case, collective="pt2pt") for case in cases]

    members, left_over = divmod(ranks, flags.multi_comms or 1)
    if left_over:
        raise CommandError(f"--multi-comms {flags.multi_comms} does not divide the {ranks} ranks")
    root, collectives = flags.root or 0, flags.collective or ["all_reduce"]
    if root >= members:
        raise CommandError(f"--root {root} is not in a group, whose ranks are 0 to {members - 1}")
    for name in collectives:
        if members == 1 and name in _NEED_TWO_RANKS:
            raise CommandError(f"--collective {name} needs --np {2 * ranks} or more")
    return list_cases(collectives, dtypes, sizes, members, root)


def _check_files(flags: argparse.Namespace, read: Sequence[Path]) -> dict[str, Path]:
    """Checks the output paths first, so that a long run does not end unable to save."""
    files = {name: path for name in ("json", "csv", "plot") if (path := getattr(flags, name))}
    taken = {path.resolve(): "replay" for path in read}
    for name, path in files.items():
        try:
            target = path if path.exists() else path.parent
            is_usable = not path.is_dir() and path.parent.is_dir() and os.access(target, os.W_OK)
        except OSError:
            is_usable = False
        if not is_usable:
            raise CommandError(f"--{name}: {str(path)!r} is not a file that can be written")
        if (other := taken.setdefault(path.resolve(), name)) != name:
            raise CommandError(f"--{name} would overwrite the file of --{other}")
    if "plot" in files and find_spec("matplotlib") is None:
        raise CommandError('--plot needs matplotlib: pip install "ucc-rs[plot]"')
    return files


def _mib(size: int) -> str:
    return f"{size >> 20} MiB"
