"""Times one collective, and works out its result rows by PARAM's formulas."""

import torch.distributed as dist

from .measure import Bench, Task, checked_task, describe_task, percentile
from .prepared_case import PreparedCase, WorkList
from .sweep import COLLECTIVES, Case, Payload
from .table import Row

_PERCENTILES = {"p50_us": 50, "p75_us": 75, "p95_us": 95, "min_us": 0, "max_us": 100}


def time_collective(bench: Bench, case: Case) -> list[Row]:
    prepared = [
        PreparedCase(case, bench.members, bench.tensors.zeros, phase)
        for phase in range(bench.sweep.burst(case))
    ]
    tasks = [_task(bench, describe_task(case, name), prepared, each) for name, each in bench.groups]
    ranks, rows = len(bench.members), []
    for (backend, _), times in zip(bench.groups, bench.measure(tasks, case.size), strict=True):
        stats = {key: percentile(times.means, percent) for key, percent in _PERCENTILES.items()}
        bandwidth = case.size / stats["p50_us"] / 1e3
        figures = {
            "bytes": case.size,
            "elements_per_rank": _elements_per_rank(case, ranks),
            **stats,
            "algbw_gb_s": bandwidth,
            "busbw_gb_s": bandwidth * _bus_factor(case.collective, ranks),
            "slowest_p50_us": times.slowest,
        }
        plotted = {"time (µs)": times.quartiles}
        if bus_bytes := case.size * _bus_factor(case.collective, ranks):
            plotted["bus bandwidth (GB/s)"] = times.quartiles.bandwidth(bus_bytes)
        rows.append(Row(backend, case.collective, case.dtype, figures, plotted))
    return rows


def _task(bench: Bench, what: str, prepared: list[PreparedCase], group: dist.ProcessGroup) -> Task:
    if bench.sweep.blocking:
        return checked_task(what, prepared[0].call_on(group), prepared)
    posts = [each.post_on(group) for each in prepared]
    return checked_task(what, lambda: WorkList([p() for p in posts]).wait(), prepared, len(posts))


def _elements_per_rank(case: Case, ranks: int) -> int:
    payload = COLLECTIVES[case.collective]
    if payload is Payload.MESSAGES:
        return case.elements // (ranks - 1)
    # PARAM gives the whole buffer's count for these two.
    if payload is Payload.PARTS and case.collective not in ("gather", "scatter"):
        return case.elements // ranks
    return case.elements


def _bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth: the least share of the size that a link carries."""
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if COLLECTIVES[collective] is Payload.PARTS else 1
