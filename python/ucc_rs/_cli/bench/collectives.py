"""The rows of a collective, by PARAM's formulas."""

from collections.abc import Sequence

import torch.distributed as dist

from .measure import Bench, Task, describe_task, percentile
from .sweep import COLLECTIVES, Case, Payload
from .table import Row
from .trial import AllOf, Trial, rewrite_inputs

_PERCENTILES = {"p50_us": 50, "p75_us": 75, "p95_us": 95, "min_us": 0, "max_us": 100}


def time_collective(bench: Bench, case: Case) -> list[Row]:
    trials = [
        Trial(case, bench.members, bench.tensors.zeros, phase)
        for phase in range(bench.sweep.burst(case))
    ]
    make_task = _blocking if bench.sweep.blocking else _burst
    tasks = [make_task(describe_task(case, name), trials, group) for name, group in bench.groups]
    ranks, rows = len(bench.members), []
    for (backend, _), times in zip(bench.groups, bench.measure(tasks, case.size), strict=True):
        spread = {key: percentile(times.means, percent) for key, percent in _PERCENTILES.items()}
        bandwidth = case.size / spread["p50_us"] / 1e3
        figures = {
            "bytes": case.size,
            "elements_per_rank": _elements_per_rank(case, ranks),
            **spread,
            "algbw_gb_s": bandwidth,
            "busbw_gb_s": bandwidth * _bus_factor(case.collective, ranks),
            "slowest_p50_us": times.slowest,
        }
        rows.append(Row(backend, case.collective, case.dtype, figures))
    return rows


def _blocking(what: str, trials: Sequence[Trial], group: dist.ProcessGroup) -> Task:
    [trial] = trials
    return Task(what, trial.call_on(group), trial.rewrite_input, trial.result_is_right)


def _burst(what: str, trials: Sequence[Trial], group: dist.ProcessGroup) -> Task:
    posts = [trial.post_on(group) for trial in trials]
    return Task(
        what,
        run=lambda: AllOf([post() for post in posts]).wait(),
        prepare=lambda: rewrite_inputs(trials),
        is_right=lambda: all(trial.result_is_right() for trial in trials),
        calls=len(trials),
    )


def _elements_per_rank(case: Case, ranks: int) -> int:
    payload = COLLECTIVES[case.collective]
    if payload is Payload.MESSAGES:
        return case.elements // (ranks - 1)
    # PARAM gives the whole buffer's count for these two.
    if payload is Payload.PARTS and case.collective not in ("gather", "scatter"):
        return case.elements // ranks
    return case.elements


def _bus_factor(collective: str, ranks: int) -> float:
    """How much of the size a rank's link must carry, at the least."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if COLLECTIVES[collective] is Payload.PARTS else 1
