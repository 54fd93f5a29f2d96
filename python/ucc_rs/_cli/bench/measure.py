"""Times one case on every backend. All ranks run this in step."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..errors import CommandError
from ..launch import Groups
from ..lineup import Lineup
from .sizes import format_size
from .sweep import Case, Sweep
from .trial import Trial

# The backends take turns this often, because the speed of a shared machine drifts.
_ROUNDS = 5
# These set the automatic counts. They trade steady medians against the length of a sweep.
_ROUND_SECONDS = 0.02
_MOST_CALLS_PER_ROUND = 200
_SMALL_SIZE = 2**20
_SMALL_CALLS = 5
_LARGE_CALLS = 1


def slowest_rank(values: Sequence[float]) -> list[float]:
    """For each position, the largest value that any rank has."""
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def measure(case: Case, sweep: Sweep, lineup: Lineup, groups: Groups) -> list[float]:
    """Each backend's median seconds per call."""
    trial = Trial(case)
    timers = [_Timer(case, trial, lineup, backend, group) for backend, group in groups]
    fewest = _SMALL_CALLS if case.size <= _SMALL_SIZE else _LARGE_CALLS
    for timer in timers:
        timer.run(fewest if sweep.warmup_calls is None else sweep.warmup_calls)

    samples: list[list[float]] = [[] for _ in timers]
    for round_ in range(_ROUNDS):
        turns = list(zip(timers, samples, strict=True))
        for timer, seconds in reversed(turns) if round_ % 2 else turns:
            if sweep.timed_calls is None:
                calls = max(timer.calls_that_fill_a_round(), fewest)
            else:
                calls = len(range(round_, sweep.timed_calls, _ROUNDS))
            seconds += timer.run(calls)
    return [statistics.median(slowest_rank(seconds)) for seconds in samples]


@dataclass
class _Timer:
    """One backend's calls for one case."""

    case: Case
    trial: Trial
    lineup: Lineup
    backend: str
    group: dist.ProcessGroup
    # Seconds from one call to the next in the last run, with the work between them.
    pace: float = _ROUND_SECONDS

    def calls_that_fill_a_round(self) -> int:
        """The same number on every rank."""
        [pace] = slowest_rank([self.pace])
        return min(int(_ROUND_SECONDS / pace), _MOST_CALLS_PER_ROUND)

    def run(self, calls: int) -> list[float]:
        """Make the calls, check the last result, and return this rank's times."""
        if calls == 0:
            return []
        rank, call = dist.get_rank(), self.trial.call_on(self.group)
        what = f"{self.case.title} ({format_size(self.case.size)}) on {self.backend}"
        seconds = []
        start = time.perf_counter()
        for _ in range(calls):
            self.trial.rewrite_input()
            try:
                seconds.append(self.lineup.time(rank, call)[0])
            except (RuntimeError, TypeError, ValueError) as error:
                raise CommandError(f"{what} failed on rank {rank}: {error}") from error
        self.pace = (time.perf_counter() - start) / calls
        if not self.trial.result_is_right():
            raise CommandError(f"{what} gave a wrong result on rank {rank}")
        return seconds
