"""Times tasks in interleaved rounds. Every rank must make the same calls to this module."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..errors import CommandError, first_line
from ..launch import Groups, new_group
from ..start_barrier import StartBarrier
from .prepared_case import PreparedCase
from .sizes import format_size
from .sweep import Case, Sweep
from .table import Quartiles
from .tensors import Tensors

# The backends take turns this often, because the speed of a shared machine drifts.
ROUNDS = 5
# These set the automatic counts. They trade steady medians against the length of a sweep.
_ROUND_SECONDS = 0.02
_MAX_RUNS_PER_ROUND = 200
_SMALL_SIZE = 2**20
_MIN_CALLS_IF_SMALL = 5


@dataclass(frozen=True)
class Task:
    """Something to time. `prepare` precedes each run, and `is_correct` follows a round's last."""

    what: str
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None
    is_correct: Callable[[], bool] = lambda: True
    # How many of the calls that --n and --w count are in one run.
    calls: int = 1


def checked_task(
    what: str, run: Callable[[], object], cases: Sequence[PreparedCase], calls: int = 1
) -> Task:
    """A task that rewrites the inputs of `cases` and checks their results."""

    def rewrite_inputs() -> None:
        for case in cases:
            case.rewrite_input()

    return Task(what, run, rewrite_inputs, lambda: all(case.is_correct() for case in cases), calls)


@dataclass(frozen=True)
class Times:
    """Microseconds per call."""

    # Of the slowest rank's time, over the runs.
    quartiles: Quartiles
    # Each rank's mean, which is what PARAM takes its percentiles of.
    means: list[float]
    runs: int

    @property
    def slowest(self) -> float:
        return self.quartiles.median


def slowest_rank(values: Sequence[float]) -> list[float]:
    """For each position, the largest value that any rank has."""
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def percentile(values: Sequence[float], percent: int) -> float:
    """Interpolated between neighbours, as PARAM's is."""
    return torch.tensor(values, dtype=torch.float64).quantile(percent / 100).item()


def quartiles(values: Sequence[float]) -> Quartiles:
    return Quartiles(*(percentile(values, percent) for percent in (25, 50, 75)))


def describe_task(case: Case, backend: str) -> str:
    return f"{case.title} ({format_size(case.size)}) on {backend}"


class Bench:
    """One rank's groups and tensors, and the method that every measurement shares."""

    def __init__(
        self, sweep: Sweep, barrier: StartBarrier, groups: Groups, local_rank: int | None = None
    ) -> None:
        self.sweep, self.rank, self._barrier = sweep, dist.get_rank(), barrier
        self.tensors = Tensors(
            sweep.device, sweep.shared, self.rank if local_rank is None else local_rank
        )
        count = sweep.group_count
        memberships = [range(first, sweep.ranks, count) for first in range(count)]
        self.members = memberships[self.rank % count]
        self.groups = groups
        if count > 1:
            self.groups = [
                (backend, [new_group(backend, each) for each in memberships][self.rank % count])
                for backend, _ in groups
            ]

    def measure(
        self, tasks: Sequence[Task], size: int, after_round: Callable[[], object] = lambda: None
    ) -> list[Times]:
        """`size` is the bytes that a call moves, which must be the same on every rank."""
        min_calls = _MIN_CALLS_IF_SMALL if size <= _SMALL_SIZE else 1
        timed = self.sweep.timed_calls
        warmup = min_calls if self.sweep.warmup_calls is None else self.sweep.warmup_calls
        run_seconds = [self._run(task, _runs(task, warmup))[1] for task in tasks]
        samples: list[list[float]] = [[] for _ in tasks]
        for round_ in range(ROUNDS):
            order = list(enumerate(tasks))
            for index, task in reversed(order) if round_ % 2 else order:
                if timed is None:
                    runs = min(int(_ROUND_SECONDS / run_seconds[index]), _MAX_RUNS_PER_ROUND)
                    runs = max(runs, _runs(task, min_calls))
                else:
                    runs = len(range(round_, _runs(task, timed), ROUNDS))
                times, run_seconds[index] = self._run(task, runs)
                samples[index] += times
            after_round()
        return [self._summarise(times) for times in samples]

    def _run(self, task: Task, runs: int) -> tuple[list[float], float]:
        """This rank's microseconds per call, and the slowest rank's seconds per run with set-up."""
        if runs == 0:
            return [], _ROUND_SECONDS
        prepare, run = self.tensors.synchronized(task.prepare), self.tensors.synchronized(task.run)
        times = []
        start = time.perf_counter()
        try:
            for _ in range(runs):
                prepare()
                times.append(self._barrier.time(self.rank, run)[0] * 1e6 / task.calls)
            seconds = (time.perf_counter() - start) / runs
            is_wrong = self.sweep.checks and not task.is_correct()
        except (RuntimeError, TypeError, ValueError) as error:
            cause = first_line(error)
            raise CommandError(f"{task.what} failed on rank {self.rank}: {cause}") from error
        seconds, wrong_rank = slowest_rank([seconds, self.rank if is_wrong else -1])
        if wrong_rank >= 0:
            raise CommandError(f"{task.what} gave a wrong result on rank {wrong_rank:.0f}")
        return times, seconds

    def _summarise(self, times: Sequence[float]) -> Times:
        means = [0.0] * self.sweep.ranks
        means[self.rank] = statistics.fmean(times)
        merged = slowest_rank([*means, *times])
        return Times(quartiles(merged[len(means) :]), merged[: len(means)], len(times))


def _runs(task: Task, calls: int) -> int:
    return -(-calls // task.calls)
