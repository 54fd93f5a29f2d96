"""Times short calls as jobs really run: unpinned, beside OpenMP, and after a long wait."""

import ctypes
import mmap
import os
import platform
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import comparison
import ucc_rs
from ucc_rs._cli.bench.measure import slowest_rank
from ucc_rs._cli.launch import Groups, new_group
from ucc_rs._cli.start_barrier import StartBarrier

_BACKENDS = ("ucc_rs", "gloo")
_CALLS_PER_ROUND = 50
_LATE_MS = (0, 2, 20)
_LONG_WAIT_SECONDS = 5
# From the kernel's headers.
_SYS_FUTEX = {"x86_64": 202, "aarch64": 98}[platform.machine()]
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1

Call = Callable[[], object]


def main() -> None:
    flags = comparison.read_flags(__doc__, rounds=10)
    cores = sorted(os.sched_getaffinity(0))[:2]
    if flags.np != 2 or len(cores) != 2:
        raise SystemExit("error: this benchmark takes 2 ranks and 2 cores")
    futex = mmap.mmap(-1, mmap.PAGESIZE)

    def run(barrier: StartBarrier, groups: Groups) -> None:
        _placements(cores, flags.rounds)
        _late_peer(cores, flags.rounds, barrier, futex)

    comparison.start(2, _BACKENDS, run)
    # ucc_rs changes how OpenMP waits in its process, so each backend gets processes of its own.
    for backend in _BACKENDS:
        comparison.start(2, [backend], partial(_beside_openmp, cores, flags.rounds))


def _headings(*names: str) -> list[str]:
    return [heading for name in names for heading in (f"{name}, median", "99%")]


def _move_to(cores: list[int]) -> None:
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), cores)


def _groups_on(cores: list[int]) -> list[dist.ProcessGroup]:
    _move_to(cores)
    return [new_group(name) for name in _BACKENDS]


def _compare(rounds: int, calls: list[Call], before_round: Call, before_call: Call) -> list[str]:
    seconds: list[list[float]] = [[] for _ in calls]
    for index in comparison.interleave(len(calls), rounds):
        before_round()
        for _ in range(_CALLS_PER_ROUND):
            before_call()
            seconds[index].append(comparison.time_call(calls[index]))
    return [cell for each in seconds for cell in comparison.median_and_tail(slowest_rank(each))]


def _placements(cores: list[int], rounds: int) -> None:
    own, first, tensor = [cores[dist.get_rank()]], cores[:1], torch.zeros(1024)

    def land_on_one_core() -> None:
        _move_to(first)
        dist.barrier()
        _move_to(cores)

    # Each with the cores that a rank has as its group forms, and what happens before each round.
    placements: list[tuple[str, list[int], Call]] = [
        ("Pinned to a core each", own, lambda: None),
        ("Pinned to one core", first, lambda: None),
        ("Unpinned, but kept on one core", cores, partial(_move_to, first)),
        ("Unpinned, and landed on one core", cores, land_on_one_core),
    ]
    rows = []
    for title, when_formed, move in placements:
        calls: list[Call] = [partial(dist.broadcast, tensor, 0, g) for g in _groups_on(when_formed)]
        rows.append([title, *_compare(rounds, calls, move, lambda: None)])
    comparison.report_table(
        "A 4 KiB broadcast in a loop, in µs.", ["Ranks", *_headings(*_BACKENDS)], rows
    )


def _beside_openmp(cores: list[int], rounds: int, _: StartBarrier, groups: Groups) -> None:
    backend, tensor, work = groups[0][0], torch.zeros(1024), torch.zeros(1 << 18)
    _move_to(cores)
    torch.set_num_threads(2)
    call, compute = (
        partial(dist.all_reduce, tensor, group=new_group(backend)),
        partial(work.add_, 1),
    )
    cells = _compare(4 * rounds, [call], lambda: None, compute)
    step = partial(_one_after_another, compute, call)
    cells += _compare(4 * rounds, [step], lambda: None, lambda: None)
    comparison.report_table(
        "Two unpinned ranks of two OpenMP threads each on two cores add to a 1 MiB tensor, and "
        "then sum 4 KiB, in µs.",
        ["Backend", *_headings("The all_reduce", "Both together")],
        [[backend, *cells]],
    )


def _one_after_another(*calls: Call) -> None:
    for call in calls:
        call()


def _late_peer(cores: list[int], rounds: int, barrier: StartBarrier, futex: mmap.mmap) -> None:
    rank, tensor = dist.get_rank(), torch.zeros(2)
    groups = _groups_on([cores[rank]])
    calls: list[Call] = [partial(dist.all_reduce, tensor, group=group) for group in groups]
    calls.append(partial(ucc_rs.Communicator(groups[0]).all_reduce, tensor))
    calls.append(partial(_meet_on_futex, ctypes.CDLL(None), ctypes.c_int.from_buffer(futex), rank))

    def arrive(call: Call, late_seconds: float) -> float:
        """When rank 1 made its call, or when rank 0's returned."""
        due = time.perf_counter() + late_seconds * rank
        while (arrived := time.perf_counter()) < due:
            pass
        call()
        return -arrived if rank else time.perf_counter()

    rows = []
    for late_ms in _LATE_MS:
        moments: list[list[float]] = [[] for _ in calls]
        for index in comparison.interleave(len(calls), rounds):
            timed = partial(arrive, calls[index], late_ms / 1e3)
            moments[index] += [barrier.time(rank, timed)[1] for _ in range(20)]
        delays = torch.tensor(moments, dtype=torch.float64)
        dist.all_reduce(delays)
        cells = (cell for each in delays.tolist() for cell in comparison.median_and_tail(each))
        rows.append([f"{late_ms} ms", *cells])
    comparison.report_table(
        "From a late peer's 8-byte all_reduce until the waiting rank's returns, in µs. Ranks are "
        "pinned.",
        ["Late by", *_headings(*_BACKENDS, "`Communicator`", "A bare futex")],
        rows,
    )

    shares = []
    for call in calls[: len(groups)]:
        before = time.process_time()
        time.sleep(_LONG_WAIT_SECONDS * rank)
        call()
        shares.append(f"{(time.process_time() - before) / _LONG_WAIT_SECONDS:.2%}")
    comparison.report_table(
        "The share of a core that a waiting rank's process takes (target: under 2%).",
        ["Wait", *_BACKENDS],
        [[f"{_LONG_WAIT_SECONDS} s", *shares]],
    )


def _meet_on_futex(libc: ctypes.CDLL, word: ctypes.c_int, rank: int) -> None:
    """Rank 1 wakes rank 0."""
    if rank == 1:
        word.value = 1
        libc.syscall(_SYS_FUTEX, ctypes.byref(word), _FUTEX_WAKE, 1)
        return
    while not word.value:
        libc.syscall(_SYS_FUTEX, ctypes.byref(word), _FUTEX_WAIT, 0, None)
    word.value = 0


if __name__ == "__main__":
    main()
